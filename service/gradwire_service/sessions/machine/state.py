"""A session at one commit."""

from typing import NamedTuple

from gradwire_service.optim import Search
from gradwire_service.sessions.machine.goal import Goal
from gradwire_service.sessions.machine.setup import Setup
from gradwire_service.sessions.machine.shards import setups
from gradwire_service.sessions.machine.tensors import Tensors
from gradwire_service.sessions.records import formats
from gradwire_service.sessions.records.base import Image
from gradwire_service.sessions.records.ledger import Ledger

LARGE = 4 << 20
"""Work on this many bytes takes longer than a trip to another thread."""
_SORTING_PASSES = 16  # An aggregator that takes each gradient may well sort them.


class State(NamedTuple):
    """Settings, counters and arrays. `apply` makes the next state, and leaves this one as it is.

    Only the tensors are shared with the next state, and change in place once that is committed.
    """

    setup: Setup
    ledger: Ledger
    loaded: Tensors | None = None
    """None where the session is only watched. All but the arrays can be followed without them."""
    commit: str = ""

    @classmethod
    def of(cls, image: Image, commit: str = "") -> "State":
        return cls(setups.stored_in(image), formats.read_ledger(image.ledger), None, commit)

    def image(self) -> Image:
        """All but the arrays."""
        return self.setup.image(formats.write_ledger(self.ledger))

    @property
    def tensors(self) -> Tensors:
        assert self.loaded, "only a transaction that asks for the tensors may use them"
        return self.loaded

    @property
    def goal(self) -> Goal:
        assert self.setup.goal
        return self.setup.goal

    @property
    def search(self) -> Search | None:
        """The session's search, while that is active."""
        search = self.setup.search
        return search if search and search.is_active(self.ledger.progress) else None

    @property
    def lr(self) -> float | None:
        """The learning rate of the next update, for show. None if a plug-in fails to give it."""
        settings, ledger = self.setup.settings, self.ledger
        return settings.schedule.shown_rate(settings.optimizer.lr, ledger.updates, ledger.progress)

    def effort(self, gradient_bytes: int) -> int:
        """About how many bytes an update goes through, with a new gradient of this size."""
        if not (self.setup.elementwise and self.setup.wiring.is_divisible):
            return LARGE  # Work on whole tensors can take far longer than their bytes suggest.
        if self.setup.plugins.has_aggregator:
            return LARGE  # If it is slow, other sessions must not wait for it.
        passes = _SORTING_PASSES if self.setup.keeps_each_gradient else 1
        if passes * self.setup.nbytes < LARGE or self.search or self.setup.goal or not self.loaded:
            return passes * self.setup.nbytes
        pending = [*self.loaded.round.values(), *self.loaded.window]
        return passes * (gradient_bytes + sum(vector.nbytes for vector in pending))

"""A session as of some commit. Serving, recovering and catching up all go through `apply`."""

import time
from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

import msgspec

from gradwire.protocol.layout import Layout
from gradwire_service.sessions import events, membership
from gradwire_service.sessions.events import Event, Image
from gradwire_service.sessions.ledger import Ledger
from gradwire_service.sessions.payloads import Payload
from gradwire_service.sessions.settings import Settings
from gradwire_service.sessions.setup import Setup
from gradwire_service.sessions.tensors import Cargo, Moment, Tensors
from gradwire_service.sessions.threads import LARGE
from gradwire_service.sessions.update import Update

Work = Callable[[], None]


class State:
    def __init__(self, setup: Setup, ledger: Ledger, tensors: Tensors | None = None) -> None:
        self.setup = setup
        self.ledger = ledger
        self.loaded = tensors
        """None where the session is only watched."""
        self.previews: WeakKeyDictionary[Payload, Update] = WeakKeyDictionary()
        """Updates begun for gradients that are still arriving. They hold for these tensors only."""
        self._changed_at = time.monotonic()

    @classmethod
    def of(cls, image: Image) -> "State":
        layout = Layout(dict(image.shapes), image.dtype)
        setup = Setup(layout, image.ordered, Settings.read(image.settings))
        return cls(setup, msgspec.json.decode(image.ledger, type=Ledger))

    def image(self) -> Image:
        """All but the arrays."""
        setup, layout = self.setup, self.setup.layout
        shapes = list(zip(layout.names, layout.shapes, strict=True))
        ledger = msgspec.Raw(self.ledger.stored())
        return Image(shapes, layout.dtype.name, setup.ordered, setup.stored_settings, ledger)

    def copy(self) -> "State":
        """Without the open round, or the annex apart from the history's numbering."""
        ledger = msgspec.json.decode(msgspec.json.encode(self.ledger), type=Ledger)
        ledger.forget_round()
        ledger.annex.history_lag = self.ledger.annex.history_lag
        return State(self.setup, ledger, self.tensors.copy())

    @property
    def tensors(self) -> Tensors:
        assert self.loaded, "only a transaction that asks for the tensors may use them"
        return self.loaded

    @property
    def probing(self) -> bool:
        return self.setup.settings.schedule.probing(self.ledger.progress)

    @property
    def lr(self) -> float:
        """The learning rate of the next update."""
        settings, ledger = self.setup.settings, self.ledger
        return settings.schedule.rate(settings.optimizer.lr, ledger.updates, ledger.progress)

    @property
    def now(self) -> float:
        """The time to measure waits by. It runs on from the last event if the clock steps back."""
        return max(time.time(), self.ledger.updated_at + time.monotonic() - self._changed_at)

    def effort(self, gradient_bytes: int) -> int:
        """The bytes of gradient that an update goes through, as a measure of its cost."""
        if not self.setup.elementwise:
            return LARGE
        if self.setup.nbytes < LARGE or self.probing:
            return self.setup.nbytes
        pending = [*self.tensors.round.values(), self.tensors.window]
        return gradient_bytes + sum(vector.packed.values.nbytes for vector in pending if vector)

    def apply(
        self, event: Event, commit: str, cargo: Cargo, successor: "State | None" = None
    ) -> Work | None:
        """Change the ledger now. Returns the tensors' change, which must run before the next.

        `successor` is the state that a `Restored` holds, or has the setup that a `Changed` brings.
        """
        ledger, probing, work = self.ledger, self.probing, None
        if self.previews:
            self.previews.clear()
        if successor:
            old, new = self.setup.settings, successor.setup.settings
            if (old.optimizer, old.groups) != (new.optimizer, new.groups):
                successor.ledger.annex.roll.options = []  # The new settings take their place.
            self.setup, self.ledger, self.loaded = (
                successor.setup,
                successor.ledger,
                successor.loaded,
            )
            if self.loaded and isinstance(event, events.Changed):
                work = partial(self.loaded.reconfigure, self.setup)
        elif self.loaded:
            closing = ledger.round_in_order() if isinstance(event, events.Closed) else ()
            work = partial(self.loaded.apply, event, Moment(ledger.window, closing, probing), cargo)
        workers = self.setup.settings.workers
        if workers and isinstance(event, events.Joined):
            membership.before_joining(ledger, workers, event.worker, event.time)
        self.ledger.apply(event, commit, probing)
        if workers and isinstance(event, events.Left) and not event.forget:
            membership.after_leaving(ledger, workers, event.worker, event.time)
        if workers and isinstance(event, events.Changed):
            membership.after_change(self.ledger, workers, event)
        if event.key:
            self.ledger.remember(event.key, self.lr)
        self._changed_at = time.monotonic()
        return work

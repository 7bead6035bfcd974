"""The setup of a sharded session, and that of each of its slices."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

from msgspec.structs import replace

from gradwire.protocol.layout import Indices, Layout
from gradwire.protocol.slices import Slice
from gradwire_service.optim import Sizes
from gradwire_service.sessions.config.creation import read_creation
from gradwire_service.sessions.config.limits import Limits
from gradwire_service.sessions.config.settings import Settings
from gradwire_service.sessions.machine.setup import Setup
from gradwire_service.sessions.machine.shards import cuts
from gradwire_service.sessions.records.base import Image


class ShardedSetup(Setup):
    """It has the whole layout, and holds none of its values."""

    is_sharded = True

    def __init__(self, plain: Setup, offsets: Sequence[int]) -> None:
        """`plain` has the same settings. The cuts at `offsets` stay for the session's life."""
        super().__init__(plain.layout, plain.ordered, plain.settings, plain)
        self.cuts, self._plain = tuple(offsets), plain
        self.shards = range(len(offsets) - 1)
        self._layouts: dict[int, Slice] = {}

    def with_settings(self, settings: Settings) -> "ShardedSetup":
        setup = ShardedSetup(self._plain.with_settings(settings), self.cuts)
        setup._layouts = self._layouts
        return setup

    def layout_of(self, shard: int) -> Slice:
        if shard not in self._layouts:
            self._layouts[shard] = Slice(self.layout, *self.cuts[shard : shard + 2])
        return self._layouts[shard]

    def image(self, ledger: bytes) -> Image:
        return replace(super().image(ledger), cuts=self.cuts)

    @cached_property
    def duplex(self) -> None:
        """A caller that sends whole gradients gets no previews."""

    @cached_property
    def sizes(self) -> Sizes:
        return self._plain.sizes._replace(model=0, optimizer=0, gradient=0, coded=0)

    @cached_property
    def recorded_state_bytes(self) -> int:
        return 0

    @cached_property
    def nbytes(self) -> int:
        return self.snapshot_bytes

    @property
    def shown_slices(self) -> dict[str, Any]:
        slices = [{"start": start, "stop": stop} for start, stop in pairwise(self.cuts)]
        return {"slices": slices, "slice_duplex": self._plain.duplex}

    def check(self, limits: Limits) -> None:
        cuts.check(self, self.cuts)
        super().check(limits)
        largest = max(SliceSetup(self, shard).nbytes for shard in self.shards)
        limits.check("max_cache_bytes", largest, "The memory that a slice needs", "Use more shards")


class SliceSetup(Setup):
    """The whole session's settings, over one slice's pieces."""

    layout: Slice

    def __init__(self, whole: ShardedSetup, shard: int) -> None:
        self.whole, self.shard = whole, shard
        super().__init__(whole.layout_of(shard), whole.ordered, whole.settings, whole)
        self.bounding = whole.bounding and whole.bounding.within(self.layout)

    def with_settings(self, settings: Settings) -> "SliceSetup":
        return SliceSetup(self.whole.with_settings(settings), self.shard)

    def image(self, ledger: bytes) -> Image:
        return replace(self.whole.image(ledger), shard=self.shard, plugin_state=self.plugin_state)

    def check(self, limits: Limits) -> None:
        """The whole setup's check covers this one."""

    def _groups(self) -> Indices:
        groups: Indices = self.grouping.group_of[self.layout.tensor_of]
        return groups


def for_new_session(
    layout: Layout, ordered: bool, settings: Settings, earlier: Sequence[Setup] = ()
) -> Setup:
    """Its cuts also suit the `earlier` setups, whose state it is to go on from."""
    plain = Setup(layout, ordered, settings)
    if settings.shards == 1:
        return plain
    return ShardedSetup(plain, cuts.chosen(settings.shards, [plain, *earlier]))


def read_setup(given: Mapping[str, Any], limits: Limits) -> Setup:
    """`given` holds `shapes`, and may hold `dtype` and any settings."""
    setup = for_new_session(*read_creation(given, limits))
    setup.check(limits)
    return setup


def stored_in(image: Image) -> Setup:
    layout = Layout(dict(image.shapes), image.dtype)
    setup = Setup(layout, image.ordered, Settings.read(image.settings))
    if not image.cuts:
        return setup
    whole = ShardedSetup(setup, image.cuts)
    return whole if image.shard is None else SliceSetup(whole, image.shard)

"""A process's copy of a session, built from the store's snapshot and the events after it."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from gradwire.protocol.errors import NotFound, quoted
from gradwire_service.sessions import events
from gradwire_service.sessions.events import Event, Image, Section
from gradwire_service.sessions.footprints import (
    WITH_ARRIVAL,
    Lists,
    Need,
    most_sparse_bytes,
    size_of,
    sparse_bytes,
)
from gradwire_service.sessions.ledger import Member
from gradwire_service.sessions.payloads import read_sections
from gradwire_service.sessions.settings import Settings
from gradwire_service.sessions.setup import Setup
from gradwire_service.sessions.state import State, Work
from gradwire_service.sessions.tensors import PARAMS, SOLVED, Cargo, Tensors
from gradwire_service.sessions.threads import offload
from gradwire_service.sessions.vectors import FORM, Vector
from gradwire_service.store import Journal, Promise, Record, SessionKey, Tail

Admit = Callable[[int, int], None]
"""Makes room in memory for this many bytes of tensors, and this many besides."""

# A snapshot is due once the journal holds this much. With AdamW's snapshot, four models in size,
# and the one that replaces it, the store then stays under twenty.
_MODELS, _FEWEST_BYTES = 8, 16 << 20
_FEWEST_EVENTS, _MODEL_BYTES_PER_EVENT = 1000, 16 << 10
_RETRIES_PER_JOURNAL = 4
_EVENTS_PER_LOAD = 16
"""Replaying this many small events costs about as much as loading or writing a small snapshot."""

# What a copy takes besides its tensors, measured with tracemalloc.
_COPY_BYTES, _TENSOR_BYTES, _GROUP_BYTES, _EVENT_BYTES = 32 << 10, 256, 2 << 10, 640
_BYTES_PER_STORED_BYTE = 6


class _Cost(NamedTuple):
    nbytes: int
    events: int
    """The work of replaying a record, apart from its bytes, in small steps."""


class HotCopy:
    def __init__(
        self, journal: Journal, key: SessionKey, state: State, snapshot: Record, admit: Admit
    ) -> None:
        self._journal, self._key, self._admit = journal, key, admit
        self.state = state
        self.number, self.commit = snapshot.number, snapshot.commit
        self.backlog_bytes = 0
        self.snapshot_due = False
        self._backlog: deque[_Cost] = deque()
        self._backlog_events = 0
        self._level = 0
        self._header_bytes = len(snapshot.header)
        self._base = size_of(snapshot), snapshot.commit
        self.lists = Lists.of(state)

    @classmethod
    async def load(
        cls, journal: Journal, key: SessionKey, admit: Admit, tensors: bool
    ) -> "HotCopy":
        """Raises `ChunkMissing`."""
        while True:
            tail = await _read(journal, key, None)
            assert tail.snapshot
            header = tail.snapshot.header
            image = await offload(16 * len(header), events.decode, header, events.IMAGES)
            state = await _state_in(journal, key, tail.snapshot, image, admit, tensors)
            copy = cls(journal, key, state, tail.snapshot, admit)
            if await copy.follow(tail._replace(snapshot=None)) is None:
                return copy
            state.loaded = None  # Or the next try would hold the tensors twice.

    @property
    def tensor_bytes(self) -> int:
        state = self.state
        return state.setup.nbytes + sparse_bytes(state.loaded) if state.loaded else 0

    @property
    def other_bytes(self) -> int:
        """The memory of the layout, the settings and the ledger, which each event may add to."""
        setup, grown = self.state.setup, _EVENT_BYTES * len(self._backlog)
        return _ledger_bytes(len(setup.layout), len(setup.rules), self._header_bytes) + grown

    @property
    def need(self) -> Need:
        """Row indices count only while the tensors are loaded."""
        return Need.of(self.state.setup, self.lists, sparse_bytes(self.state.loaded))

    def need_after(self, event: Event, cargo: Cargo, successor: State | None) -> Need | None:
        """None if the event cannot raise the need, as with nearly all steps."""
        state, vector = successor or self.state, cargo.vector
        lists = self.lists.after(event, self.state, successor)
        has_rows = vector and vector.packed.selection.rows
        if lists is self.lists and not (
            successor or (has_rows and sparse_bytes(state.loaded, vector))
        ):
            return None
        return Need.of(state.setup, lists, sparse_bytes(state.loaded, vector))

    def promise_for(self, need: Need) -> Promise:
        return need.promise(*self._base)

    @property
    def is_slow_to_load(self) -> bool:
        """Whether its journal costs much more to replay than a snapshot would to write."""
        in_events = 2 * self.state.setup.nbytes // _MODEL_BYTES_PER_EVENT
        return self._backlog_events >= max(_EVENTS_PER_LOAD, in_events)

    async def follow(self, tail: Tail | None = None) -> Tail | None:
        """Apply what was committed since. Returns what the store has instead, if not a sequel."""
        while True:
            tail = tail or await _read(self._journal, self._key, self.number)
            parent = tail.records[0].parent if tail.records else tail.head_commit
            if tail.snapshot or parent != self.commit:
                return tail
            self.compacted(tail.snapshot_number)
            for record in tail.records:
                await self._replay(record)
                await asyncio.sleep(0)  # A long replay must not hold up other sessions.
            if self.number == tail.head_number:
                return None
            tail = None

    async def state_after(self, event: events.Changed) -> State:
        """Many groups take long to read and to match, so that is done off the event loop."""
        state, setup = self.state, self.state.setup

        def changed() -> Setup:
            return setup.with_settings(Settings.read(event.settings))

        effort = _MODEL_BYTES_PER_EVENT * _events_to_change(len(setup.layout), event)
        return State(await offload(16 * effort, changed), state.ledger, state.loaded)

    def advance(
        self, record: Record, event: Event, cargo: Cargo, successor: State | None = None
    ) -> Work | None:
        """`successor` is the state that a `Restored` holds, or `state_after` a `Changed`."""
        self.number, self.commit = record.number, record.commit
        self._backlog.append(cost := self._cost(record, event, successor))
        self.backlog_bytes += cost.nbytes
        self._backlog_events += cost.events
        # One event crosses each level, so one replica takes the snapshot. In the middle of a
        # round, it would store each waiting gradient again.
        self.snapshot_due = False
        if not isinstance(event, events.Contributed):
            level, self._level = self._level, self._fullness()
            self.snapshot_due = self._level > level and self._level >= _RETRIES_PER_JOURNAL
        self.lists = self.lists.after(event, self.state, successor)
        work = self.state.apply(event, record.commit, cargo, successor)
        if successor:
            self._header_bytes = max(self._header_bytes, len(record.header))
        return work

    def compacted(self, number: int) -> None:
        while len(self._backlog) > max(0, self.number - number):
            cost = self._backlog.popleft()
            self.backlog_bytes -= cost.nbytes
            self._backlog_events -= cost.events
            self._level = 0

    def rebase(self, snapshot: Record) -> None:
        """The store has taken this snapshot of the copy."""
        self.compacted(snapshot.number)
        self._base = size_of(snapshot), snapshot.commit
        self._header_bytes = len(snapshot.header)

    async def run(self, work: Work, event: Event, cargo: Cargo) -> None:
        state = self.state
        if isinstance(event, events.Changed):
            await state.setup.load_kernels()
        if isinstance(event, events.Stepped | events.Closed):
            await offload(
                state.effort(cargo.vector.packed.values.nbytes if cargo.vector else 0), work
            )
        elif isinstance(event, events.Changed | events.Replaced):
            await offload(max(state.setup.nbytes, 8192 * len(state.setup.layout)), work)
        else:
            work()

    def _cost(self, record: Record, event: Event, successor: State | None) -> _Cost:
        if successor is None:
            return _Cost(size_of(record), 1)
        old, new = self.state.setup, successor.setup
        count = _events_to_change(len(old.layout), event)
        if [type(rule) for rule in old.rules] != [type(rule) for rule in new.rules]:
            count += old.layout.nbytes // _MODEL_BYTES_PER_EVENT // _MODELS  # New moments.
        return _Cost(size_of(record), count)

    def _fullness(self) -> int:
        model = self.state.setup.layout.nbytes
        by_bytes = self.backlog_bytes / max(_MODELS * model, _FEWEST_BYTES)
        by_count = self._backlog_events / max(_FEWEST_EVENTS, model // _MODEL_BYTES_PER_EVENT)
        return int(_RETRIES_PER_JOURNAL * max(by_bytes, by_count))

    async def _replay(self, record: Record) -> None:
        event, state = events.decode(record.header, events.EVENTS), self.state
        layout, cargo, successor = state.setup.layout, Cargo(), None
        if isinstance(event, events.Restored):
            tensors, state.loaded = bool(state.loaded), None  # Never hold both sets at once.
            successor = await _state_in(
                self._journal, self._key, record, event.image, self._admit, tensors
            )
        elif isinstance(event, events.Changed):
            successor = await self.state_after(event)
            if state.loaded and successor.setup.nbytes > state.setup.nbytes:
                self._admit(successor.setup.nbytes, self.other_bytes + layout.nbytes)
        elif state.loaded and event.sections:
            found = await read_sections(self._journal, self._key, record, event.sections)
            vector = await offload(event.sections[0].size, Vector.stored_in, found, layout)
            cargo = Cargo(vector, found[SOLVED].view(layout.dtype) if SOLVED in found else None)
        if work := self.advance(record, event, cargo, successor):
            await self.run(work, event, cargo)


async def promise_in_store(journal: Journal, key: SessionKey, admit: Admit) -> Promise:
    """What a session needs, with no replay: only settings, workers, keys and rows bear on it."""
    number, settings, form_bytes = None, None, 0

    async def start_from(record: Record, image: Image) -> State:
        nonlocal settings, form_bytes
        settings, form_bytes = None, _form_bytes(image.sections)
        return await _state_in(journal, key, record, image, admit, with_tensors=False)

    while True:
        tail = await _read(journal, key, number)
        if tail.snapshot:
            base, header = tail.snapshot, tail.snapshot.header
            image = await offload(16 * len(header), events.decode, header, events.IMAGES)
            state = await start_from(base, image)
        for record in tail.records:
            event, members = events.decode(record.header, events.EVENTS), state.ledger.members
            form_bytes += _form_bytes(event.sections)
            if isinstance(event, WITH_ARRIVAL):
                members[event.arrival.worker] = Member(event.time, event.arrival)
            elif isinstance(event, events.Left) and event.forget:
                members.pop(event.worker, None)
            elif isinstance(event, events.Joined | events.Left):
                members.setdefault(event.worker, Member(event.time))
            elif isinstance(event, events.Changed):
                settings = event.settings
            elif isinstance(event, events.Restored):
                state = await start_from(record, event.image)
            if event.key:
                state.ledger.remember(event.key, 0.0)
        number = tail.records[-1].number if tail.records else tail.head_number
        if number == tail.head_number:
            break
    if settings:
        state.setup = await asyncio.to_thread(state.setup.with_settings, Settings.read(settings))
    # Each stored index may be held twice: in a waiting gradient, and in the sum.
    sparse = min(2 * form_bytes, most_sparse_bytes(state.setup))
    return Need.of(state.setup, Lists.of(state), sparse).promise(size_of(base), base.commit)


def _form_bytes(sections: list[Section]) -> int:
    return sum([section.size for section in sections if section.name.endswith(FORM)])


def _ledger_bytes(tensors: int, groups: int, header_bytes: int) -> int:
    layout = _TENSOR_BYTES * tensors + _GROUP_BYTES * groups
    return _COPY_BYTES + layout + _BYTES_PER_STORED_BYTE * header_bytes


def _events_to_change(tensors: int, event: Event) -> int:
    """New settings are parsed group by group, and matched with every tensor."""
    groups = len(event.settings.get("groups", ())) if isinstance(event, events.Changed) else 0
    return 8 + groups + tensors * (1 + groups // 8) // 64


async def _read(journal: Journal, key: SessionKey, after: int | None) -> Tail:
    if tail := await journal.read(key, after):
        return tail
    raise NotFound(
        f"There is no session {quoted(key.id)}. If there was, it was deleted, it expired, "
        "or the store lost it."
    )


async def _state_in(
    journal: Journal,
    key: SessionKey,
    record: Record,
    image: Image,
    admit: Admit,
    with_tensors: bool,
) -> State:
    groups = len(image.settings.get("groups", ()))
    admit(0, besides := _ledger_bytes(len(image.shapes), groups, len(record.header)))
    state = await offload(1024 * len(image.shapes) * (1 + groups) + 65536 * groups, State.of, image)
    if not with_tensors:
        return state
    setup = state.setup
    admit(setup.nbytes, besides + setup.layout.nbytes)  # A replay reads one gradient at a time.
    await setup.load_kernels()
    state.loaded = tensors = await offload(setup.nbytes, Tensors, setup)
    if [section.name for section in image.sections] == [PARAMS]:  # As a session is created.
        found = await read_sections(journal, key, record, image.sections)
        params = found[PARAMS].view(setup.layout.dtype)
        await offload(setup.nbytes, tensors.optimizer.replace_params, params)
    else:
        found = await read_sections(journal, key, record, image.sections, tensors.places())
        await offload(setup.nbytes, tensors.take_in, found)
    return state

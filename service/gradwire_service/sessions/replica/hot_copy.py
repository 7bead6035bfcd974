"""A process's copy of a session, built from the store's snapshot and the events after it."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Self

import msgspec

from gradwire.protocol.errors import NotFound, quoted
from gradwire_service.sessions.arrays.vectors import FORM
from gradwire_service.sessions.machine.apply import Transition, apply, image_in, replay_cost
from gradwire_service.sessions.machine.plugins import check_snapshot, reading_stored_settings
from gradwire_service.sessions.machine.setup import Setup
from gradwire_service.sessions.machine.shards.asking import SlicedTensors
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.tensors import PARAMS, Tensors
from gradwire_service.sessions.records import formats
from gradwire_service.sessions.records.base import Event, Image, Section
from gradwire_service.sessions.replica.archive import Archive
from gradwire_service.sessions.replica.pages import bytes_of, pages_in
from gradwire_service.sessions.replica.payloads import read_sections
from gradwire_service.sessions.replica.room.footprints import (
    Lists,
    Need,
    extra_bytes,
    most_sparse_bytes,
    size_of,
    snapshot_size,
)
from gradwire_service.sessions.replica.threads import load_kernels, offload
from gradwire_service.store import Journal, Promise, Record, SessionKey, Tail

Admit = Callable[[int, int], None]
"""Makes room in memory for this many bytes of tensors, and this many besides."""

# A snapshot is due once the journal holds the store's `models_per_snapshot`, but no less than this.
_FEWEST_BYTES = 16 << 20
_FEWEST_EVENTS, _MODEL_BYTES_PER_EVENT = 1000, 16 << 10
_RETRIES_PER_JOURNAL = 4
"""If a snapshot fails, the next is due after a quarter as much again."""
_RULE_CHANGES_PER_JOURNAL = 8
"""Replaying a change of rule makes new moments, which its small record does not show."""
_TINY_GRADIENTS_PER_JOURNAL = 64
"""A gradient in `low_rank` or `top_k` takes few bytes, and as long to replay as a plain one."""
_EVENTS_PER_LOAD = 16
"""Replaying this many small events costs about as much as loading or writing a small snapshot."""

# What a copy takes besides its tensors, measured with tracemalloc.
_COPY_BYTES, _TENSOR_BYTES, _GROUP_BYTES, _EVENT_BYTES = 32 << 10, 256, 2 << 10, 768
_BYTES_PER_STORED_BYTE = 6


class _Cost(msgspec.Struct, frozen=True):
    nbytes: int
    events: int
    """The work of replaying a record, apart from its bytes, in small steps."""


class Base(NamedTuple):
    """The snapshot that a copy's records follow. Its size leaves the history out."""

    nbytes: int
    commit: str


class HotCopy:
    """A state, its place in the journal, and how much of the journal a snapshot would replace."""

    keeps_history = True

    def __init__(
        self, journal: Journal, key: SessionKey, state: State, snapshot: Record, admit: Admit
    ) -> None:
        self._journal, self._key, self._admit = journal, key, admit
        self.state, self.number, self.changed_at = state, snapshot.number, time.monotonic()
        self.archive = Archive(journal, key, snapshot, state)
        self.backlog_bytes = 0
        self.has_used_plugins = state.setup.plugins.are_used
        self.is_piling_up = False
        self._backlog: deque[_Cost] = deque()
        self._backlog_events = self._level = self._form_bytes = 0
        self._header_bytes = len(snapshot.header)
        self.base = Base(snapshot_size(snapshot), snapshot.commit)
        self.history_bytes = bytes_of(pages_in(snapshot))
        self._lists = Lists.of(state)
        self._least_need: tuple[Setup, Lists, Need] | None = None

    @classmethod
    async def load(cls, journal: Journal, key: SessionKey, admit: Admit, tensors: bool) -> Self:
        """Raises `ChunkMissing`."""
        while True:
            tail = await read_tail(journal, key, None)
            snapshot = tail.snapshot
            assert snapshot
            header = snapshot.header
            image = await offload(16 * len(header), formats.read, header, formats.IMAGES)
            state = await _state_in(journal, key, snapshot, image, admit, tensors)
            copy = cls(journal, key, state, snapshot, admit)
            copy._form_bytes = _form_bytes(image.sections)
            del state  # Only the copy may hold the tensors, or `unload` would not free them.
            if await copy.follow(tail._replace(snapshot=None)) is None:
                return copy
            copy.unload()

    @property
    def tip(self) -> tuple[int, str]:
        """The number and the commit of the journal's latest record, as far as is known."""
        return self.number, self.state.commit

    def unload(self) -> None:
        self.state = self.state._replace(loaded=None)

    @property
    def tensor_bytes(self) -> int:
        return self.state.setup.nbytes + extra_bytes(self.state) if self.state.loaded else 0

    @property
    def other_bytes(self) -> int:
        """The memory of the layout, the settings and the ledger, which each event may add to."""
        setup, grown = self.state.setup, _EVENT_BYTES * len(self._backlog)
        return _ledger_bytes(len(setup.layout), len(setup.rules), self._header_bytes) + grown

    @property
    def need(self) -> Need:
        """Row indices count only while the tensors are loaded."""
        return Need.of(self.state.setup, self._lists, extra_bytes(self.state))

    @property
    def least_need(self) -> Need:
        """Without row indices, and quick enough for every step."""
        setup, lists, known = self.state.setup, self._lists, self._least_need
        if not (known and known[0] is setup and known[1] is lists):
            known = self._least_need = setup, lists, Need.of(setup, lists, 0)
        return known[2]

    def needs_after(self, event: Event, transition: Transition) -> tuple[Lists, Need | None]:
        """The need is None if the event cannot raise it, as with nearly all steps."""
        after, vector = transition.state, event.vector
        lists = self._lists.after(self.state, event, transition)
        has_rows = vector and vector.packed.selection.rows and extra_bytes(after, vector)
        if lists is self._lists and after.setup is self.state.setup and not has_rows:
            return lists, None
        return lists, Need.of(after.setup, lists, extra_bytes(after, vector))

    def promise_for(self, need: Need) -> Promise:
        return need.promise(*self.base)

    def need_without_tensors(self) -> Need:
        """Each stored row index may be held twice: in a waiting gradient, and in the sum."""
        setup = self.state.setup
        rows = min(2 * self._form_bytes, most_sparse_bytes(self.state))
        return Need.of(setup, self._lists, extra_bytes(self.state) + rows)

    @property
    def is_slow_to_load(self) -> bool:
        """Whether its journal costs much more to replay than a snapshot would to write."""
        in_events = 2 * self.state.setup.nbytes // _MODEL_BYTES_PER_EVENT
        return self._backlog_events >= max(_EVENTS_PER_LOAD, in_events)

    @property
    def is_long_overdue(self) -> bool:
        return self._fullness() >= 2 * _RETRIES_PER_JOURNAL

    async def follow(self, tail: Tail | None = None) -> Tail | None:
        """Apply what was committed since. If the store has another history, return that instead."""
        while True:
            tail = tail or await read_tail(self._journal, self._key, self.number)
            parent = tail.records[0].parent if tail.records else tail.head_commit
            if tail.snapshot or parent != self.state.commit:
                return tail
            self.compacted(tail.snapshot_number)
            for record in tail.records:
                await self._replay(record)
                self.has_just_filled_up()  # If so, the replica that committed it takes a snapshot.
                await asyncio.sleep(0)  # A long replay must not hold up other sessions.
            if self.number == tail.head_number:
                return None
            tail = None

    def advance(self, record: Record, event: Event, transition: Transition, lists: Lists) -> None:
        """Take a committed event's state. Its `change_tensors` must follow."""
        before, after = self.state, transition.state
        nbytes, events = size_of(record), replay_cost(before, event)
        if transition.point and self.keeps_history:
            self.archive.add(record.number, transition.series, transition.point)
        if (old := before.setup) is not (new := after.setup):
            if image_in(event):
                self.archive.start_from(record, after)
                self.history_bytes = bytes_of(pages_in(record))
            self._header_bytes = max(self._header_bytes, len(record.header))
            self.has_used_plugins |= new.plugins.are_used
            if [type(rule) for rule in old.rules] != [type(rule) for rule in new.rules]:
                events += old.layout.nbytes // _MODEL_BYTES_PER_EVENT // _RULE_CHANGES_PER_JOURNAL
        if (vector := event.vector) and vector.coded and not vector.coded.coding.codec.is_divisible:
            events += vector.nbytes // _MODEL_BYTES_PER_EVENT // _TINY_GRADIENTS_PER_JOURNAL
        self.state, self.number, self.changed_at = after, record.number, time.monotonic()
        self._lists = lists
        self._add_to_backlog(_Cost(nbytes, events))
        # While gradients pile up in a round or a window, a snapshot would store each one again.
        was, now = before.ledger, after.ledger
        is_piling_up = len(now.round) > len(was.round)
        self.is_piling_up = is_piling_up or len(now.window.weights) > len(was.window.weights)

    def pass_over(self, record: Record) -> None:
        """Count a record that changed nothing, and that came before the one just applied."""
        self._add_to_backlog(_Cost(size_of(record), 1))

    def has_just_filled_up(self) -> bool:
        """Whether the last event made a snapshot due. Ask once after each event."""
        if self.is_piling_up:
            return False
        level, self._level = self._level, self._fullness()
        return self._level > level and self._level >= _RETRIES_PER_JOURNAL

    def compacted(self, number: int) -> None:
        self.archive.compacted(number)
        while len(self._backlog) > max(0, self.number - number):
            cost = self._backlog.popleft()
            self.backlog_bytes -= cost.nbytes
            self._backlog_events -= cost.events
            self._level = 0

    def rebase(self, snapshot: Record) -> None:
        """The store has taken this snapshot of the copy."""
        self.compacted(snapshot.number)
        self.archive.start_from(snapshot, None)
        self.base = Base(snapshot_size(snapshot), snapshot.commit)
        self.history_bytes = bytes_of(pages_in(snapshot))
        self._header_bytes = len(snapshot.header)

    def _add_to_backlog(self, cost: _Cost) -> None:
        self._backlog.append(cost)
        self.backlog_bytes += cost.nbytes
        self._backlog_events += cost.events

    def _fullness(self) -> int:
        model = self.state.setup.sizes.model
        most_bytes = max(self._journal.models_per_snapshot * model, _FEWEST_BYTES)
        by_bytes = self.backlog_bytes / most_bytes
        by_count = self._backlog_events / max(_FEWEST_EVENTS, model // _MODEL_BYTES_PER_EVENT)
        return int(_RETRIES_PER_JOURNAL * max(by_bytes, by_count))

    async def _replay(self, record: Record) -> None:
        event = formats.read(record.header, formats.EVENTS)
        event.commit, setup, is_loaded = record.commit, self.state.setup, bool(self.state.loaded)
        image = image_in(event)
        self._form_bytes += _form_bytes((image or event).sections)
        if image:
            self.unload()  # Never hold both sets of tensors at once.
            journal, key = self._journal, self._key
            event.prepared = await _state_in(journal, key, record, image, self._admit, is_loaded)
        elif is_loaded and event.sections:
            found = await read_sections(self._journal, self._key, record, event.sections)
            decoded_bytes = setup.layout.nbytes if setup.wiring.up else event.sections[0].size
            await offload(decoded_bytes, event.attach, found, setup.layout)
        effort = 16 * _MODEL_BYTES_PER_EVENT * replay_cost(self.state, event)
        with reading_stored_settings():
            transition = await offload(effort, apply, self.state, event)
        if transition.work:
            transition.state.setup.plugins.check_replay(event.code)
        if is_loaded and not image and (nbytes := transition.state.setup.nbytes) > setup.nbytes:
            self._admit(nbytes, self.other_bytes + setup.sizes.model)
        self.advance(record, event, transition, self._lists.after(self.state, event, transition))
        await change_tensors(transition)


async def change_tensors(transition: Transition) -> None:
    if transition.work:
        await load_kernels(transition.state.setup)
        await offload(transition.effort, transition.work)


def _form_bytes(sections: list[Section]) -> int:
    return sum([section.size for section in sections if section.name.endswith(FORM)])


def _ledger_bytes(tensors: int, groups: int, header_bytes: int) -> int:
    layout = _TENSOR_BYTES * tensors + _GROUP_BYTES * groups
    return _COPY_BYTES + layout + _BYTES_PER_STORED_BYTE * header_bytes


async def read_tail(journal: Journal, key: SessionKey, after: int | None) -> Tail:
    if tail := await journal.read(key, after):
        return tail
    raise no_session(key)


def no_session(key: SessionKey) -> NotFound:
    return NotFound(
        f"There is no session {quoted(key.id)}. If there was, it was deleted, it expired, "
        "an admin reassigned it, or the store lost it."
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
    effort = 1024 * len(image.shapes) * (1 + groups) + 65536 * groups
    with reading_stored_settings():
        state = await offload(effort, State.of, image, record.commit)
    if (setup := state.setup).is_sharded:
        return state._replace(loaded=SlicedTensors(setup))
    if not with_tensors:
        return state
    admit(setup.nbytes, besides + setup.layout.nbytes)  # A replay reads one gradient at a time.
    await load_kernels(setup)
    tensors = await offload(setup.nbytes, Tensors, setup)
    if [section.name for section in image.sections] == [PARAMS]:  # As a session is created.
        found = await read_sections(journal, key, record, image.sections)
        params = found[PARAMS].view(setup.layout.dtype)
        await offload(setup.nbytes, tensors.optimizer.replace_params, params)
    else:
        if image.sections:
            check_snapshot(image.plugin_state, setup.plugin_state)
        found = await read_sections(journal, key, record, image.sections, tensors.places())
        await offload(setup.nbytes, tensors.load, setup, found)
    return state._replace(loaded=tensors)

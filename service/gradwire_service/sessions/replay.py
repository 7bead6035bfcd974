"""A process's copy of a session, built from the store's snapshot and the events after it."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine

from gradwire.protocol.errors import NotFound, quoted
from gradwire_service.sessions import events
from gradwire_service.sessions.events import Event, Image
from gradwire_service.sessions.payloads import Payload, read_sections
from gradwire_service.sessions.setup import Setup
from gradwire_service.sessions.state import State, Work
from gradwire_service.sessions.tensors import PARAMS, SOLVED, Cargo, Tensors
from gradwire_service.sessions.threads import offload
from gradwire_service.sessions.vectors import Vector
from gradwire_service.store import Journal, Record, SessionKey, Tail

# A snapshot is due once the journal holds this much. With AdamW's snapshot, four models in size,
# and the one that replaces it, the store then stays under twenty.
_MODELS, _FEWEST_BYTES = 8, 16 << 20
_FEWEST_EVENTS, _MODEL_BYTES_PER_EVENT = 1000, 16 << 10
_RETRIES_PER_JOURNAL = 4


class HotCopy:
    def __init__(self, journal: Journal, key: SessionKey, state: State, snapshot: Record) -> None:
        self._journal, self._key = journal, key
        self.state = state
        self.number, self.commit = snapshot.number, snapshot.commit
        self.backlog_bytes = 0
        self.snapshot_due = False
        self._backlog: deque[int] = deque()
        self._level = 0

    @classmethod
    async def load(
        cls, journal: Journal, key: SessionKey, admit: Callable[[Setup], None] | None
    ) -> "HotCopy":
        """With tensors if there is an `admit` to make room for them. Raises `ChunkMissing`."""
        while True:
            tail = await _read(journal, key, None)
            assert tail.snapshot
            image = events.decode(tail.snapshot.header, events.IMAGES)
            state = await _state_in(journal, key, tail.snapshot, image, admit)
            copy = cls(journal, key, state, tail.snapshot)
            if await copy.follow(tail._replace(snapshot=None)) is None:
                return copy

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
            if self.number == tail.head_number:
                return None
            tail = None

    def advance(
        self, record: Record, event: Event, cargo: Cargo, restored: State | None = None
    ) -> Work | None:
        self.number, self.commit = record.number, record.commit
        size = len(record.header) + len(record.inline) + sum(c.size for c in record.chunks)
        self._backlog.append(size)
        self.backlog_bytes += size
        # One event crosses each level, so one replica takes the snapshot. In the middle of a
        # round, it would store each waiting gradient again.
        self.snapshot_due = False
        if not isinstance(event, events.Contributed):
            level, self._level = self._level, self._fullness()
            self.snapshot_due = self._level > level and self._level >= _RETRIES_PER_JOURNAL
        return self.state.apply(event, record.commit, cargo, restored)

    def compacted(self, number: int) -> None:
        while len(self._backlog) > max(0, self.number - number):
            self.backlog_bytes -= self._backlog.popleft()
            self._level = 0

    async def run(self, work: Work, event: Event, cargo: Cargo) -> None:
        state = self.state
        if isinstance(event, events.Changed):
            await state.setup.load_kernels()
        if isinstance(event, events.Stepped | events.Closed):
            await offload(
                state.effort(cargo.vector.packed.values.nbytes if cargo.vector else 0), work
            )
        elif isinstance(event, events.Changed | events.Replaced):
            await offload(state.setup.nbytes, work)
        else:
            work()

    def snapshot(self) -> Coroutine[None, None, None]:
        """Captures the ledger now. The tensors must then stay as they are until it is done."""
        image, sections = self.state.image(), self.state.tensors.sections()
        return self._write_snapshot(self.number, self.commit, image, sections)

    async def _write_snapshot(
        self, number: int, commit: str, image: Image, sections: dict[str, memoryview]
    ) -> None:
        async with Payload(self._journal, self._key, overdraw=True) as payload:
            record = await payload.snapshot(number, commit, image, sections)
            if await self._journal.compact(self._key, record):
                payload.committed = True
                self.compacted(number)

    def _fullness(self) -> int:
        model = self.state.setup.layout.nbytes
        by_bytes = self.backlog_bytes / max(_MODELS * model, _FEWEST_BYTES)
        by_count = len(self._backlog) / max(_FEWEST_EVENTS, model // _MODEL_BYTES_PER_EVENT)
        return int(_RETRIES_PER_JOURNAL * max(by_bytes, by_count))

    async def _replay(self, record: Record) -> None:
        event, state = events.decode(record.header, events.EVENTS), self.state
        layout, cargo, restored = state.setup.layout, Cargo(), None
        if isinstance(event, events.Restored):
            admit = (lambda _: None) if state.loaded else None
            restored = await _state_in(self._journal, self._key, record, event.image, admit)
        elif state.loaded and event.sections:
            found = await read_sections(self._journal, self._key, record, event.sections)
            vector = await offload(event.sections[0].size, Vector.stored_in, found, layout)
            cargo = Cargo(vector, found[SOLVED].view(layout.dtype) if SOLVED in found else None)
        if work := self.advance(record, event, cargo, restored):
            await self.run(work, event, cargo)
            await asyncio.sleep(0)  # A long replay must not hold up other sessions.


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
    admit: Callable[[Setup], None] | None,
) -> State:
    state = await offload(1024 * len(image.shapes), State.of, image)
    if admit is None:
        return state
    admit(setup := state.setup)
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

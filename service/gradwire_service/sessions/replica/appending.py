"""Writes one session's records and snapshots, each once the store has room for it."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import msgspec

from gradwire.protocol.errors import GradwireError, StoreFull, Unavailable
from gradwire.protocol.layout import Array
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.tensors import DELTAS
from gradwire_service.sessions.records import formats
from gradwire_service.sessions.records.base import Image
from gradwire_service.sessions.replica.archive import Archive
from gradwire_service.sessions.replica.hot_copy import HotCopy
from gradwire_service.sessions.replica.outdated import Outdated
from gradwire_service.sessions.replica.pages import bytes_of, pages_in
from gradwire_service.sessions.replica.payloads import Payload
from gradwire_service.sessions.replica.quotas.session_quota import SessionQuota
from gradwire_service.sessions.replica.room.footprints import Need, in_store, size_of
from gradwire_service.sessions.replica.room.promises import Promises
from gradwire_service.sessions.replica.room.space import Room
from gradwire_service.sessions.replica.shards import anchor
from gradwire_service.store import Chunk, ChunkMissing, Journal, Listing, Record, SessionKey

logger = logging.getLogger("gradwire")

PATIENCE: float = 1
"""A snapshot waits for the next step this many times as long as it has taken so far."""


class Write(msgspec.Struct, frozen=True):
    record: Record
    payloads: Sequence[Payload]
    listing: Listing
    wake: bool
    after: State
    is_restore: bool

    @property
    def unstaged_bytes(self) -> int:
        staged = sum(payload.staged_bytes for payload in self.payloads)
        return max(0, size_of(self.record) - staged)


class _Contents(NamedTuple):
    """What a snapshot is of. The copy moves on while it is written."""

    number: int
    commit: str
    step: int
    image: Image
    arrays: dict[str, Array]
    archive: Archive | None
    kept: tuple[Chunk, ...]

    @classmethod
    def of(cls, copy: HotCopy) -> "_Contents":
        state, number = copy.state, copy.number
        archive = copy.archive.frozen(number) if copy.keeps_history else None
        parts = state.image(), state.tensors.stored_arrays(), archive, anchor.kept_by(state)
        return cls(number, state.commit, state.ledger.step, *parts)


class Appender:
    """Its caller holds the session's lock, and the copy has applied all that was committed."""

    def __init__(
        self, journal: Journal, room: Room, promises: Promises, quota: SessionQuota, key: SessionKey
    ) -> None:
        self._journal, self._room, self._promises, self._key = journal, room, promises, key
        self._quota = quota
        self.snapshotting: asyncio.Task[None] | None = None
        self._is_awaited = asyncio.Event()

    async def append(self, copy: HotCopy, write: Write, need: Need | None) -> None:
        """`need` is given if the record may change it.

        Raises `Outdated`, `StoreFull`, or `TooLarge` for a quota.
        """
        for payload in write.payloads if write.record.chunks else ():
            await payload.staged()
        if self._quota.has_quota:
            nbytes = size_of(write.record)
            while (
                copy.backlog_bytes
                and copy.state.loaded
                and not await self._quota.allows_journal(copy, nbytes)
            ):
                await self._shorten(copy)
        if not self._quota.must_charge(copy, need):
            return await self._append_in_store(copy, write, need)
        history_bytes = bytes_of(pages_in(write.record)) if write.is_restore else None
        async with self._quota.charging(copy, write.after, need or copy.need, history_bytes):
            return await self._append_in_store(copy, write, need)

    async def make_room(self, copy: HotCopy, nbytes: int, unstaged: int) -> None:
        """Take a snapshot first, unless the journal can grow by `nbytes` as it is."""
        while copy.backlog_bytes and in_store(copy.backlog_bytes + nbytes) > copy.need.journal:
            if await self._room.take(self._key, in_store(unstaged)) or not copy.state.loaded:
                return
            await self._shorten(copy)

    def start_snapshot(self, copy: HotCopy) -> None:
        """The tensors are written from where they lie, so their next change waits for this."""
        if copy.state.loaded and copy.backlog_bytes and not self.snapshotting:
            self._is_awaited = asyncio.Event()
            self.snapshotting = asyncio.create_task(self._snapshot(copy, _Contents.of(copy)))
            self.snapshotting.add_done_callback(self._snapshot_ended)

    def hurry_snapshot(self) -> None:
        """Let a snapshot that is under way finish without waiting for the next step."""
        self._is_awaited.set()

    async def snapshot_written(self) -> None:
        if self.snapshotting:
            self.hurry_snapshot()
            await asyncio.wait([self.snapshotting])

    async def snapshot_now(self, copy: HotCopy) -> None:
        await self.snapshot_written()
        self.start_snapshot(copy)
        if self.snapshotting:
            self.hurry_snapshot()
            try:
                await asyncio.shield(self.snapshotting)
            except ChunkMissing:
                raise Unavailable("The store dropped a snapshot's data. Try again.") from None

    async def _shorten(self, copy: HotCopy) -> None:
        """Wait for the snapshot that is under way, or else take one."""
        if self.snapshotting:
            return await self.snapshot_written()
        tail = await self._journal.read(self._key, copy.tip[0])
        if tail is None or tail.head_commit != copy.tip[1]:
            raise Outdated
        copy.compacted(tail.snapshot_number)
        return await self.snapshot_now(copy)

    async def _append_in_store(self, copy: HotCopy, write: Write, need: Need | None) -> None:
        needs_no_more = need is None or need == copy.need
        try:
            if needs_no_more and self._room.take_credit(self._key, in_store(write.unstaged_bytes)):
                await self._append(write)
            else:
                await self._append_in_room(copy, write, need)
        except StoreFull:  # Others may have taken the room since it was measured.
            self._room.forget_credit(self._key)
            await self._append_in_room(copy, write, need)

    async def _append_in_room(self, copy: HotCopy, write: Write, need: Need | None) -> None:
        size, old = size_of(write.record), copy.need
        new = need or old
        await self.make_room(copy, size, unstaged := write.unstaged_bytes)
        growth = max(0, new.snapshot - old.snapshot) + max(0, new.journal - old.journal)
        excess = max(0, in_store(unstaged) - old.journal)  # Such as a restored checkpoint.
        if not growth and (not excess or await self._room.take(self._key, excess)):
            await self._append(write)
            return
        await self.snapshot_written()  # A snapshot ends by storing the old promise.
        async with self._promises.growing(self._key, growth + excess, new.snapshot):
            await self._append(write)
            await self._room.promise(self._key, copy.promise_for(new))

    async def _append(self, write: Write) -> None:
        for payload in write.payloads if write.record.chunks else ():
            await payload.send_held()
        if not await self._journal.append(self._key, write.record, write.listing, write.wake):
            raise Outdated

    async def _snapshot(self, copy: HotCopy, contents: _Contents) -> None:
        with suppress(Outdated):  # Another replica has taken a later one.
            try:
                await self._write_snapshot(copy, contents)
            except ChunkMissing:
                if contents.archive:
                    await contents.archive.repair()
                await self._write_snapshot(copy, contents)

    async def _has_room_for_history(self, copy: HotCopy, nbytes: int) -> bool:
        """The journal may have borrowed all the spare room, and the snapshot gives that back."""
        if not await self._quota.allows_history(copy, nbytes):
            return False
        borrowed = copy.backlog_bytes - copy.need.journal
        return nbytes <= borrowed or await self._room.take(self._key, in_store(nbytes))

    async def _write_snapshot(self, copy: HotCopy, contents: _Contents) -> None:
        """The latest deltas go last, and not at all if the next step is committed by then.

        They only answer a resend of `step`, and replaying the next step replaces them.
        """
        key, (number, commit, step, image, arrays, archive, kept) = self._key, contents
        has_room = partial(self._has_room_for_history, copy)
        pages = await archive.next_pages(has_room) if archive else []
        nbytes = len(formats.write(image)) + sum(in_store(each.nbytes) for each in arrays.values())
        nbytes += in_store(bytes_of([page for page in pages if page.data]))
        async with self._room.for_snapshot(key, nbytes), Payload(self._journal, key) as payload:
            deltas = {name: array for name, array in arrays.items() if name.startswith(DELTAS)}
            began = time.monotonic()
            payload.attach(pages)
            await payload.add({name: array for name, array in arrays.items() if name not in deltas})
            await payload.staged()
            if deltas and payload.section_chunks:
                await self._wait_for_next_event(PATIENCE * (time.monotonic() - began))
            if copy.state.ledger.step != step:
                deltas = {}
            record = await payload.snapshot(number, commit, image, deltas, kept)
            if await self._journal.compact(key, record):
                payload.close()
                copy.rebase(record)
                await self._room.promise(key, copy.promise_for(copy.need))
                await self._quota.note_snapshot(copy)

    async def _wait_for_next_event(self, seconds: float) -> None:
        """An event's change to the tensors awaits the snapshot, which ends this wait."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._is_awaited.wait()

    def _snapshot_ended(self, task: asyncio.Task[None]) -> None:
        self.snapshotting = None
        if not task.cancelled() and (error := task.exception()):
            expected = isinstance(error, GradwireError | ChunkMissing)
            logger.warning("A snapshot failed: %s", error, exc_info=None if expected else error)

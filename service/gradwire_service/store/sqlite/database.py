"""A SQLite connection on a thread of its own, so that the event loop never waits for the disk."""

import asyncio
import sqlite3
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from gradwire.protocol.errors import GradwireError, StoreFull, Unavailable

from ..stored import check_format

T = TypeVar("T")

PAGE_BYTES = 16 << 10
_BUSY_SECONDS = 10
_SETTINGS = f"""
    PRAGMA page_size = {PAGE_BYTES};
    PRAGMA journal_mode = WAL;
    PRAGMA journal_size_limit = {64 << 20};
    PRAGMA fullfsync = ON;  -- On macOS a plain fsync stops at the drive's cache.
    PRAGMA secure_delete = OFF;  -- Some builds would overwrite each dropped chunk with zeros.
    PRAGMA foreign_keys = ON;
"""


class _Job(NamedTuple):
    work: Callable[[sqlite3.Connection], Any]
    durable: bool
    outcome: Future[Any]


class Database:
    """Jobs that queue up share a transaction, so that one fsync serves many."""

    def __init__(self, path: Path, *, writes: bool) -> None:
        self._path = path
        self._begin = "BEGIN IMMEDIATE" if writes else "BEGIN"
        self._thread = ThreadPoolExecutor(1, "gradwire-sqlite")
        self._queue: deque[_Job] = deque()
        self._connection: sqlite3.Connection | None = None
        self._closed = False

    async def run(self, work: Callable[..., T], *arguments: Any, durable: bool = True) -> T:
        """Run `work(connection, *arguments)` atomically.

        What is not `durable` reaches the disk only with the next job that is.
        """
        if self._closed:
            raise Unavailable("The store is closed.")
        outcome: Future[T] = Future()
        self._queue.append(_Job(lambda db: work(db, *arguments), durable, outcome))
        self._thread.submit(self._take_queue)
        try:
            return await asyncio.wrap_future(outcome)
        finally:
            if not outcome.done() and not outcome.cancel():  # It may be using the caller's memory.
                await asyncio.gather(asyncio.wrap_future(outcome), return_exceptions=True)

    async def close(self) -> None:
        if not self._closed:
            self._closed = True
            await asyncio.wrap_future(self._thread.submit(self._disconnect))
            self._thread.shutdown()

    def _take_queue(self) -> None:
        queued = [self._queue.popleft() for _ in range(len(self._queue))]
        if jobs := [job for job in queued if job.outcome.set_running_or_notify_cancel()]:
            self._finish(jobs)

    def _finish(self, jobs: list[_Job]) -> None:
        try:
            results = self._transact(jobs)
        except Exception as error:
            if len(jobs) > 1 and not _is_busy(error.__cause__):
                for job in jobs:  # All were rolled back; only the one at fault should fail.
                    self._finish([job])
            else:
                for job in jobs:
                    job.outcome.set_exception(error)
        else:
            for job, result in zip(jobs, results, strict=True):
                job.outcome.set_result(result)

    def _transact(self, jobs: list[_Job]) -> list[Any]:
        durable = any(job.durable for job in jobs)
        try:
            db = self._connection = self._connection or _connect(self._path)
            db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            with db:
                db.execute(self._begin)
                check_format(db.execute("PRAGMA user_version").fetchone()[0])
                return [job.work(db) for job in jobs]
        except (sqlite3.DatabaseError, OSError) as error:
            raise self._explain(error) from error

    def _explain(self, error: Exception) -> GradwireError:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
            return disk_full(self._path)
        return Unavailable(f"Cannot use the store at {self._path}: {error}.")

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()


def disk_full(path: Path) -> StoreFull:
    return StoreFull(f"The disk that holds {path} is full. Delete sessions, or free some space.")


def _connect(path: Path) -> sqlite3.Connection:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Closing any descriptor of the file would drop the locks that this process holds on it.
    if not path.exists():
        path.touch(mode=0o600)  # SQLite gives its other files the same mode.
    db = sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level=None)
    try:
        check_format(db.execute("PRAGMA user_version").fetchone()[0])
        _configure(db)
    except BaseException:
        db.close()
        raise
    return db


def _is_busy(error: BaseException | None) -> bool:
    return str(getattr(error, "sqlite_errorname", "")).startswith("SQLITE_BUSY")


def _configure(db: sqlite3.Connection) -> None:
    """When processes switch a new file to WAL at once, SQLite refuses some without waiting."""
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            db.executescript(_SETTINGS)
            return
        except sqlite3.OperationalError as error:
            if not _is_busy(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.01)

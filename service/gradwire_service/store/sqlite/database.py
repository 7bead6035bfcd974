"""A SQLite connection on a thread of its own, so that the event loop never waits for the disk."""

import sqlite3
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar

from gradwire.protocol.errors import StoreFull, Unavailable

from ..stored import check_format
from .disk import LOG_BYTES, PAGE_BYTES, Disk, page_bytes, used_and_freed_bytes, write_lock
from .jobs import Job, JobThread

T = TypeVar("T")

_BUSY_SECONDS = 10
_LONGEST_IN_LOG_SECONDS = 30
_NEARLY_EMPTY_BYTES = 8 << 20
_TRANSACTION_BYTES = LOG_BYTES // 4
"""A whole transaction is written to the write-ahead log, so it must be well below LOG_BYTES."""
_WRITTEN_AHEAD_BYTES = 512 << 10
_SETTINGS = f"""
    PRAGMA page_size = {PAGE_BYTES};
    PRAGMA journal_mode = WAL;
    PRAGMA journal_size_limit = {LOG_BYTES};
    PRAGMA fullfsync = ON;  -- On macOS a plain fsync stops at the drive's cache.
    PRAGMA secure_delete = OFF;  -- Some builds would overwrite each dropped chunk with zeros.
    PRAGMA foreign_keys = ON;
"""


class _Chore(Job):
    """A job that runs outside any transaction, and takes no connection."""


class Database:
    """Runs functions of a connection in order, each atomically.

    Jobs that queue up share a transaction, so that one fsync serves many. If one of them raises,
    the others still take effect.
    """

    def __init__(self, path: Path, *, writes: bool) -> None:
        self._path, self._writes, self._disk = path, writes, Disk(path)
        self._thread = JobThread(self._run_batch, _TRANSACTION_BYTES)
        self._connection: sqlite3.Connection | None = None
        self._was_durable: bool | None = None
        self._closed = False
        self._changes_seen = self._changes_copied = -1
        self._copied_at = time.monotonic()

    async def run(
        self, work: Callable[..., T], *arguments: Any, durable: bool = True, nbytes: int = 0
    ) -> T:
        """Run `work(connection, *arguments)` atomically.

        Without `durable` there is no fsync until the next durable job. `nbytes` is how much the job
        writes, if that is large.
        """
        if self._closed:
            raise Unavailable("The store is closed.")
        self._thread.submit(job := Job(lambda db: work(db, *arguments), durable, nbytes))
        result: T = await job.outcome()
        return result

    async def shrink_if_empty(self) -> None:
        """Give the file's free pages back to the disk, if the rest is small enough for the log."""
        if not self._closed:
            self._thread.submit(chore := _Chore(self._shrink_if_empty))
            await chore.outcome()

    async def copy_log_if_idle(self) -> None:
        """Keep the main file up to date, since people copy it without its write-ahead log."""
        if not self._closed:
            self._thread.submit(chore := _Chore(self._copy_log_if_idle))
            await chore.outcome()

    async def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._thread.submit(chore := _Chore(self._disconnect))
            self._thread.stop()
            await chore.outcome()

    def _run_batch(self, batch: list[Job]) -> None:
        if jobs := [job for job in batch if not isinstance(job, _Chore)]:
            self._run_jobs(jobs)
        if sum([job.nbytes for job in jobs]) >= _WRITTEN_AHEAD_BYTES:
            self._disk.start_writing_log()
        for chore in batch:
            if isinstance(chore, _Chore):
                try:
                    chore.work()
                except Exception as error:
                    chore.error = error

    def _run_jobs(self, jobs: list[Job]) -> None:
        try:
            results = self._transact(jobs)
        except Exception as error:
            if len(jobs) > 1 and not _is_busy(error.__cause__):
                for job in jobs:  # All were rolled back; only the one at fault should fail.
                    self._run_jobs([job])
            else:
                for job in jobs:
                    job.error = error
        else:
            for job, result in zip(jobs, results, strict=True):
                job.result = result

    def _transact(self, jobs: list[Job]) -> list[Any]:
        folder = self._path.parent
        try:
            if self._connection is None:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with write_lock(folder, _BUSY_SECONDS) if self._writes else nullcontext():
                try:
                    return self._attempt(jobs)
                except sqlite3.OperationalError as error:
                    if not self._is_full(error):
                        raise
                self._make_room()
                return self._attempt(jobs)
        except (sqlite3.DatabaseError, OSError) as error:
            if self._is_full(error):
                raise disk_full(self._path) from error
            raise Unavailable(f"Cannot use the store at {self._path}: {error}.") from error

    def _attempt(self, jobs: list[Job]) -> list[Any]:
        durable = any(job.durable for job in jobs)
        db = self._connection = self._connection or _connect(self._path)
        if durable is not self._was_durable:
            db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            self._was_durable = durable
        with db:
            db.execute("BEGIN IMMEDIATE" if self._writes else "BEGIN")
            check_format(db.execute("PRAGMA user_version").fetchone()[0])
            return [job.work(db) for job in jobs]

    def _make_room(self) -> None:
        """Free the reserve and checkpoint the log, so that SQLite reuses the log from its start."""
        self._disk.release_reserve()
        if self._writes and self._connection:
            with suppress(sqlite3.OperationalError):
                self._connection.execute("PRAGMA wal_checkpoint(RESTART)").fetchall()

    def _shrink_if_empty(self) -> None:
        if not (db := self._connection):
            return
        with suppress(sqlite3.Error, OSError), write_lock(self._path.parent, _BUSY_SECONDS):
            used, freed = used_and_freed_bytes(db)
            if used < _NEARLY_EMPTY_BYTES < freed:
                db.executescript("PRAGMA temp_store = MEMORY; VACUUM; PRAGMA wal_checkpoint")

    def _copy_log_if_idle(self) -> None:
        """Idle means that nothing was written since the last call."""
        if db := self._connection:
            is_idle, self._changes_seen = self._changes_seen == db.total_changes, db.total_changes
            if is_idle or time.monotonic() - self._copied_at > _LONGEST_IN_LOG_SECONDS:
                self._copy_log(db)

    def _copy_log(self, db: sqlite3.Connection) -> None:
        """Not on a disk that is nearly full, where a failed copy would take the log's room."""
        with suppress(sqlite3.Error, OSError):
            if db.total_changes != self._changes_copied and self._disk.has_plenty():
                with write_lock(self._path.parent, 0):
                    _, logged, copied = db.execute("PRAGMA wal_checkpoint").fetchone()
                if 0 <= logged == copied:  # A reader can hold part of the log back.
                    self._changes_copied, self._copied_at = db.total_changes, time.monotonic()

    def _is_full(self, error: Exception) -> bool:
        """On a full disk, SQLite may also report an I/O error, or that it cannot open a file."""
        name = str(getattr(error, "sqlite_errorname", ""))
        may_be = name.startswith(("SQLITE_IOERR", "SQLITE_CANTOPEN"))
        return name == "SQLITE_FULL" or (may_be and self._disk.is_full())

    def _disconnect(self) -> None:
        if self._connection:
            if self._writes:  # SQLite does this itself only for the last process to close.
                self._copy_log(self._connection)
            self._connection.close()


def disk_full(path: Path) -> StoreFull:
    return StoreFull(f"The disk that holds {path} is full. Delete sessions, or free some space.")


def _connect(path: Path) -> sqlite3.Connection:
    # Touch only a new file: closing any descriptor of it drops this process's POSIX locks on it.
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
    name = str(getattr(error, "sqlite_errorname", ""))
    return name.startswith("SQLITE_BUSY") or isinstance(error, TimeoutError)


def _configure(db: sqlite3.Connection) -> None:
    """Retries: when processes switch a new file to WAL at once, SQLite fails some with no wait."""
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            db.executescript(_SETTINGS)
            db.execute(f"PRAGMA wal_autocheckpoint = {LOG_BYTES // 2 // page_bytes(db)}").close()
            return
        except sqlite3.OperationalError as error:
            if not _is_busy(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.01)

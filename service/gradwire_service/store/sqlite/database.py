"""A SQLite connection on a thread of its own, so that the event loop never waits for the disk."""

import asyncio
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from gradwire.protocol.errors import GradwireError, StoreFull, Unavailable

from ..stored import check_format

P = ParamSpec("P")
T = TypeVar("T")

_BUSY_SECONDS = 10
_SETTINGS = f"""
    PRAGMA page_size = 16384;
    PRAGMA journal_mode = WAL;
    PRAGMA journal_size_limit = {64 << 20};
    PRAGMA synchronous = FULL;
    PRAGMA fullfsync = ON;  -- On macOS a plain fsync stops at the drive's cache.
    PRAGMA secure_delete = OFF;  -- Some builds would overwrite each dropped chunk with zeros.
    PRAGMA foreign_keys = ON;
"""


class Database:
    def __init__(self, path: Path, *, writes: bool) -> None:
        self._path = path
        self._begin = "BEGIN IMMEDIATE" if writes else "BEGIN"
        self._thread = ThreadPoolExecutor(1, "gradwire-sqlite")
        self._connection: sqlite3.Connection | None = None
        self._closed = False

    async def run(
        self,
        work: Callable[Concatenate[sqlite3.Connection, P], T],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Run `work` as one transaction. Once begun it is awaited to its end, even if cancelled."""
        if self._closed:
            raise Unavailable("The store is closed.")
        job = self._thread.submit(self._transact, lambda db: work(db, *args, **kwargs))
        try:
            return await asyncio.wrap_future(job)
        finally:
            if not job.done() and not job.cancel():  # It may be using the caller's memory.
                await asyncio.gather(asyncio.wrap_future(job), return_exceptions=True)

    async def close(self) -> None:
        if not self._closed:
            self._closed = True
            await asyncio.wrap_future(self._thread.submit(self._disconnect))
            self._thread.shutdown()

    def _transact(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            db = self._connection = self._connection or _connect(self._path)
            with db:
                db.execute(self._begin)
                check_format(db.execute("PRAGMA user_version").fetchone()[0])
                return work(db)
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


def _configure(db: sqlite3.Connection) -> None:
    """When processes switch a new file to WAL at once, SQLite refuses some without waiting."""
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            db.executescript(_SETTINGS)
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)

"""SQLite's folder: the free space on its disk, and the lock that its writers share."""

import ctypes
import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from sqlite3 import Connection

from . import chunks

if sys.platform != "win32":
    import fcntl

_LOCK_POLL_SECONDS = 0.0005
_SYNC_FILE_RANGE_WRITE = 2
_sync_file_range = sys.platform == "linux" and getattr(ctypes.CDLL(None), "sync_file_range", None)

PAGE_BYTES = 32 << 10
"""For a new store. Larger pages make chunks quicker to write, and small records slower."""
LOG_BYTES = 32 << 20
"""Kept for the log, which SQLite copies into the database once it passes half of this."""
RESERVE_BYTES = 32 << 20


class Disk:
    """Measures the room for the store, and keeps a reserve file that other programs cannot take.

    Even a deletion needs room, in the write-ahead log. When the disk fills, removing the reserve
    lets SQLite empty its log, and so go on deleting.
    """

    def __init__(self, database: Path) -> None:
        self._database = database
        self._log = database.with_name(f"{database.name}-wal")
        self._reserve = database.with_suffix(".reserve")

    def room(self, db: Connection) -> int:
        """How many more bytes the store may take. Spares and free pages are used first."""
        used = used_and_freed_bytes(db)[0] - chunks.spare_bytes(db)
        held = sum(map(_size, (self._database, self._log, self._reserve)))
        whole = shutil.disk_usage(self._database).free + held
        return max(0, whole - LOG_BYTES - RESERVE_BYTES - used)

    def has_plenty(self) -> bool:
        """Every write asks this, so it takes only one system call."""
        return shutil.disk_usage(self._database).free > 4 * (LOG_BYTES + RESERVE_BYTES)

    def start_writing_log(self) -> None:
        """Have Linux write the log out in the background, so the next fsync has less to do."""
        if _sync_file_range:
            with suppress(OSError), self._log.open("rb", buffering=0) as log:
                whole = ctypes.c_int64(0), ctypes.c_int64(0)
                _sync_file_range(log.fileno(), *whole, _SYNC_FILE_RANGE_WRITE)

    def keep_reserve(self) -> bool:
        """Make the reserve file if that leaves room for the log. Returns whether it is there."""
        with suppress(OSError):
            if _size(self._reserve) >= RESERVE_BYTES:
                return True
            for_log = max(0, LOG_BYTES - _size(self._log))
            if shutil.disk_usage(self._database).free < RESERVE_BYTES + for_log:
                return False
            self._reserve.touch(mode=0o600)
            with self._reserve.open("r+b") as file:
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(file.fileno(), 0, RESERVE_BYTES)
                else:
                    file.write(os.urandom(RESERVE_BYTES))  # Zeros may be compressed away.
            return True
        return False

    def release_reserve(self) -> None:
        self._reserve.unlink(missing_ok=True)

    def is_full(self) -> bool:
        try:
            return shutil.disk_usage(self._database.parent).free < 4 * PAGE_BYTES
        except OSError:
            return False


def used_and_freed_bytes(db: Connection) -> tuple[int, int]:
    """The bytes of the database's pages that hold data, and of those that are free for reuse."""
    (pages,) = db.execute("PRAGMA page_count").fetchone()
    (freed,) = db.execute("PRAGMA freelist_count").fetchone()
    return (pages - freed) * page_bytes(db), freed * page_bytes(db)


def page_bytes(db: Connection) -> int:
    """A store keeps the size that it was made with, which was 16 KiB in release 0.1.0."""
    return int(db.execute("PRAGMA page_size").fetchone()[0])


@contextmanager
def write_lock(folder: Path, seconds: float) -> Iterator[None]:
    """Keep other processes from writing until this one's commit and checkpoint have both ended.

    SQLite's own lock ends at the commit. Before version 3.51.3, another process's commit during the
    checkpoint can be lost (https://sqlite.org/wal.html#walresetbug). Raises `TimeoutError`.
    """
    if sys.platform == "win32":  # There, a folder serves one process.
        yield
        return
    descriptor, deadline = os.open(folder, os.O_RDONLY), time.monotonic() + seconds
    try:
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise TimeoutError("another process keeps it locked") from None
                time.sleep(_LOCK_POLL_SECONDS)
        yield
    finally:
        os.close(descriptor)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0

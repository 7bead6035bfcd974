"""The room on SQLite's disk. Even a deletion needs some, for the write-ahead log."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from sqlite3 import Connection

PAGE_BYTES = 16 << 10
LOG_BYTES = 32 << 20
"""Kept for the log, which SQLite copies into the database once it passes half of this."""
RESERVE_BYTES = 32 << 20


class Disk:
    """A reserve file holds room that other programs cannot take.

    When the disk fills, removing that file lets SQLite empty its log, and so go on deleting.
    """

    def __init__(self, database: Path) -> None:
        self._database = database
        self._log = database.with_name(f"{database.name}-wal")
        self._reserve = database.with_suffix(".reserve")

    def room(self, db: Connection) -> int:
        """How many more bytes the store may take. Freed pages are used before the file grows."""
        (pages,) = db.execute("PRAGMA page_count").fetchone()
        (freed,) = db.execute("PRAGMA freelist_count").fetchone()
        held = sum(map(_size, (self._database, self._log, self._reserve)))
        whole = shutil.disk_usage(self._database).free + held
        return max(0, int(whole - LOG_BYTES - RESERVE_BYTES - (pages - freed) * PAGE_BYTES))

    def has_room(self, db: Connection) -> bool:
        """Every write asks, so a disk with plenty left costs one system call."""
        is_roomy = shutil.disk_usage(self._database).free > 4 * (LOG_BYTES + RESERVE_BYTES)
        return is_roomy or self.room(db) > 0

    def keep_reserve(self) -> bool:
        """Make the reserve file, unless that would take the room of the log. False if so."""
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

    def spend_reserve(self) -> None:
        self._reserve.unlink(missing_ok=True)

    def is_full(self) -> bool:
        try:
            return shutil.disk_usage(self._database.parent).free < 4 * PAGE_BYTES
        except OSError:
            return False


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0

"""Finds room for deletions on a full disk, in a store that has no reserve file.

Release 0.1.0 could fill the disk so that the log can neither grow nor be copied into the database.
The failed checkpoint has left pages at the end of the database that are still in the log too.
SQLite reads those from the log, so this truncates them and gives their space to the log. It never
removes the only copy of a page. The formats are in https://sqlite.org/walformat.html.
"""

import os
import shutil
import sqlite3
import struct
import sys
from contextlib import closing, suppress
from pathlib import Path

from .disk import page_bytes

_LOG_HEADER_BYTES, _FRAME_HEADER_BYTES = 32, 24
_SHARED_LOCK = 510, 0x40000002
"""The length and start of the bytes that every open connection keeps locked."""


def lengthen_log(database: Path) -> None:
    """Does nothing while another process has the store open. This one must not have it open."""
    if sys.platform != "linux":
        return
    import fcntl

    with suppress(OSError, sqlite3.Error, struct.error):
        with closing(sqlite3.connect(database)) as db:  # This checks the log, and indexes it.
            db.execute("PRAGMA user_version").fetchone()
            page = page_bytes(db)
        with database.open("r+b") as file, Path(f"{database}-wal").open("r+b") as log:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, *_SHARED_LOCK)
            logged = _logged_pages(log.fileno(), Path(f"{database}-shm").read_bytes(), page)
            size = file.seek(0, os.SEEK_END)
            pages = -(-size // page)
            while pages > 1 and pages in logged:
                pages -= 1
            os.fsync(log)
            file.truncate(min(size, pages * page))
            os.fsync(file)
            # Allocate the space now, or SQLite's next checkpoint would take it back.
            room = min(size - pages * page, shutil.disk_usage(database).free)
            os.posix_fallocate(log.fileno(), log.seek(0, os.SEEK_END), room - page)


def _logged_pages(log: int, index: bytes, page: int) -> set[int]:
    """The numbers of the pages that have a committed frame."""
    (frames,) = struct.unpack_from("=I", index, 16)
    if index[:48] != index[48:96] or index[32:40] != os.pread(log, 8, 16):
        return set()  # The index is not whole, or is of another log.
    frame = _FRAME_HEADER_BYTES + page
    starts = range(_LOG_HEADER_BYTES, _LOG_HEADER_BYTES + frames * frame, frame)
    return {int.from_bytes(os.pread(log, 4, start)) for start in starts}

"""One writer at a time in a folder, until its checkpoint has ended too.

SQLite's own lock ends at the commit, and the checkpoint follows. Before version 3.51.3, a commit by
another process during that checkpoint can be lost (https://sqlite.org/wal.html#walresetbug).
"""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_POLL_SECONDS = 0.0005


@contextmanager
def turn_to_write(folder: Path, seconds: float) -> Iterator[None]:
    """Raises `TimeoutError`. On Windows, a folder serves one process, so there is no lock."""
    if sys.platform == "win32":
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
                time.sleep(_POLL_SECONDS)
        yield
    finally:
        os.close(descriptor)

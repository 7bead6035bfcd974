"""A temporary file, for a checkpoint that need not fit in memory."""

import mmap
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile

from gradwire.protocol.errors import StoreFull

_PIECE = 1 << 20


class Spool:
    """It is written, then read through `view`. It has no name, and goes when it is dropped."""

    def __init__(self) -> None:
        with _explained():
            self._file = TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._map: mmap.mmap | None = None
        self._size = 0

    def write_at(self, offset: int, data: memoryview) -> None:
        self._size = max(self._size, offset + len(data))
        with _explained():
            self._file.seek(offset)
            while data:
                data = data[self._file.write(data) :]

    def append(self, pieces: Iterable[memoryview]) -> None:
        for piece in pieces:
            self.write_at(self._size, piece)

    def view(self) -> memoryview:
        if not self._size:
            return memoryview(b"")
        self._map = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        return memoryview(self._map)

    def release_memory(self) -> None:
        """What has been read no longer counts against this process. It can be read again."""
        if self._map and hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)

    def read_out(self, pieces: Iterable[memoryview]) -> Iterator[memoryview]:
        """Copies of these pieces, which may lie in `view`, a little at a time."""
        for piece in pieces:
            for start in range(0, len(piece), _PIECE):
                yield memoryview(bytes(piece[start : start + _PIECE]))
                self.release_memory()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreFull(
            f"This checkpoint cannot be written to a temporary file ({error.strerror}). "
            "Give the service a TMPDIR with room for it."
        ) from None

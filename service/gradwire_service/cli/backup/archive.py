"""A backup as a zip file: a checkpoint for each session, and last of all the manifest.

So a file that was cut short anywhere has no manifest, and cannot pass for a backup.
"""

import hashlib
import lzma
import shutil
import stat
import struct
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, BinaryIO
from zipfile import BadZipFile, ZipFile, ZipInfo

from gradwire.protocol.errors import Invalid
from gradwire_service.cli.backup.manifest import Manifest, Place, Saved

PIPE = "-"
_MANIFEST = "manifest.json"
_MOST_MANIFEST_BYTES = 256 << 20
_PIECE = 1 << 20
# zipfile has no one error for a damaged file.
_DAMAGE = (BadZipFile, EOFError, KeyError, OSError, OverflowError, RuntimeError, ValueError)
_DAMAGE_OR_PACKING = (*_DAMAGE, struct.error, zlib.error, lzma.LZMAError)


class Writer:
    """Nothing is compressed, since floating-point values gain little. `file` need not seek."""

    def __init__(self, file: BinaryIO) -> None:
        self._zip = ZipFile(file, "w")

    def add(self, place: Place, checkpoint: BinaryIO) -> tuple[str, int, str]:
        """Returns the member's name, size and SHA-256."""
        # The number keeps ids apart that differ only in case, should someone unpack the file.
        words = f"{len(self._zip.filelist) + 1:06}", place.owner, place.id
        name = f"sessions/{'_'.join(filter(None, words))}.safetensors"
        digest = hashlib.sha256()
        checkpoint.seek(0)
        with self._zip.open(_member(name), "w", force_zip64=True) as member:
            while piece := checkpoint.read(_PIECE):
                digest.update(piece)
                member.write(piece)
        return name, checkpoint.tell(), digest.hexdigest()

    def finish(self, manifest: Manifest) -> None:
        self._zip.writestr(_member(_MANIFEST), manifest.to_json())
        self._zip.close()

    def close(self) -> None:
        """Close after a failure. Errors here are dropped, so that they do not hide that one."""
        with suppress(OSError, ValueError):
            self._zip.close()


class Archive:
    """Reads any bytes as a backup, or raises `Invalid`. It never unpacks a member to the disk."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        try:
            self._zip = ZipFile(file)
            with self._zip.open(_MANIFEST) as member:
                text = member.read(_MOST_MANIFEST_BYTES)
        except _DAMAGE_OR_PACKING:
            raise Invalid(f"{name} {_what_else(file)}") from None
        self.manifest = Manifest.read(text, name)

    def verify(self, saved: Saved) -> None:
        digest, size = hashlib.sha256(), 0
        for piece in self.pieces(saved):
            digest.update(piece)
            if (size := size + len(piece)) > saved.bytes:
                break
        if (size, digest.hexdigest()) != (saved.bytes, saved.sha256):
            raise Invalid("Its checkpoint in the backup is damaged: the checksum differs.")

    def pieces(self, saved: Saved) -> Iterator[bytes]:
        try:
            with self._zip.open(saved.file) as member:
                while piece := member.read(_PIECE):
                    yield piece
        except _DAMAGE_OR_PACKING as error:
            raise Invalid(f"Its checkpoint in the backup is damaged: {error}.") from None


@contextmanager
def read_from(path: str) -> Iterator[Archive]:
    """A zip file is read from its end, so one that comes through a pipe goes to the disk first."""
    if path == PIPE and sys.stdin.isatty():
        raise Invalid("`-` needs a backup on standard input.")
    if path != PIPE and Path(path).is_dir():
        raise Invalid(f"{path} is a folder. Name the backup's zip file.")
    with ExitStack() as stack:
        file: IO[bytes]
        file = sys.stdin.buffer if path == PIPE else stack.enter_context(Path(path).open("rb"))
        if not file.seekable():
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, copy, _PIECE)
            file = copy
        yield Archive(file, "Standard input" if path == PIPE else path)


def _member(name: str) -> ZipInfo:
    member = ZipInfo(name, max(time.localtime()[:6], (1980, 1, 1, 0, 0, 0)))
    member.external_attr = (stat.S_IFREG | 0o600) << 16  # For whoever unpacks it.
    return member


def _what_else(file: IO[bytes]) -> str:
    file.seek(0)
    start = file.read(64)
    if not start:
        return "is empty."
    if start.startswith(b"PK") and start[30:].startswith((b"sessions/", _MANIFEST.encode())):
        return "is a backup that was cut short or damaged, so it has no manifest."
    if start.startswith((b"REDIS", b"VALKEY", b"SQLite format")):
        return "is a store's own file. Start a service on it, as docs/backup.md says."
    if start[8:9] == b"{":
        return "looks like a single checkpoint. For that, use: gradwire import"
    return "is not a file that gradwire backup wrote. If it is compressed or encrypted, undo that."

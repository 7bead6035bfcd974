"""Moves checkpoint files to and from the service, with the entries that only the caller knows.

A file without such entries passes through unread. One with them is mapped, not loaded, if it is on
a disk.
"""

import io
import mmap
import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from gradwire.protocol import media, safetensors
from gradwire.protocol.layout import Array
from gradwire.stepping.saved_error import FOLDER, check_entries
from gradwire.transport import files
from gradwire.transport.effects import BlockingCall, Operation
from gradwire.transport.link import Link

Entries = dict[str, Array]
EntriesFor = Callable[[Mapping[str, str]], Entries]
"""Gives the caller's entries for a file that has this metadata."""


def download(
    link: Link, path: str, entries_for: EntriesFor | None, history: bool
) -> Operation[bytes]:
    file = io.BytesIO()
    yield from files.download(link, path, file, {} if history else {"Prefer": "history=outline"})
    if entries_for is None:
        return file.getvalue()
    return b"".join(_with_entries(file.getbuffer(), entries_for))


def save(
    link: Link, path: str, destination: files.FilePath, entries_for: EntriesFor | None
) -> Operation[None]:
    """Download to a file atomically: if anything fails, it keeps its old content."""
    if entries_for is None:
        return (yield from files.download_file(link, path, destination))
    final = Path(destination).resolve()
    # The header comes first and must list the new entries, so the file is written twice.
    with tempfile.TemporaryFile(dir=final.parent) as plain:
        yield from files.download(link, path, plain)
        plain.seek(0)
        yield BlockingCall(
            partial(files.write_whole, final, _with_entries(_content(plain), entries_for))
        )


def upload(link: Link, path: str, source: files.Source) -> Operation[tuple[Any, Entries]]:
    """PUT a file without the caller's entries. Returns the reply's JSON, and those entries."""
    with ExitStack() as stack:
        if isinstance(source, str | os.PathLike):
            source = stack.enter_context(Path(source).open("rb"))
        if not isinstance(source, bytes | bytearray | memoryview) and not source.seekable():
            source = source.read()
        if FOLDER.encode() not in _header(source):
            return (yield from files.upload_file(link, path, source)).json(), {}
        arrays, metadata = safetensors.load(_content(source))
    own = {key: arrays.pop(key) for key in list(arrays) if key.startswith(FOLDER)}
    check_entries(own)
    pieces = safetensors.dump(arrays, metadata)
    return (yield from files.upload_pieces(link, path, media.SAFETENSORS, pieces)).json(), own


def _with_entries(file: memoryview, entries_for: EntriesFor) -> list[memoryview]:
    arrays, metadata = safetensors.load(file)
    entries = entries_for(metadata)
    return safetensors.dump(arrays | entries, metadata) if entries else [file]


def _header(source: bytes | bytearray | memoryview | BinaryIO) -> bytes:
    """The text of a file's header, or nothing if it cannot be one. A file keeps its position."""
    if isinstance(source, bytes | bytearray | memoryview):
        size = safetensors.header_size(content := _content(source))
        return bytes(content[8 : 8 + size]) if size <= safetensors.MAX_HEADER_BYTES else b""
    start = source.tell()
    size = safetensors.header_size(source.read(8))
    header = source.read(size) if size <= safetensors.MAX_HEADER_BYTES else b""
    source.seek(start)
    return header


def _content(source: bytes | bytearray | memoryview | BinaryIO) -> memoryview:
    """The bytes from a file's position on. They stay valid after the file is closed."""
    if isinstance(source, bytes | bytearray | memoryview):
        return memoryview(source).cast("B")
    # Other kinds of file, such as gzip's, have a descriptor whose bytes are not their own.
    if isinstance(getattr(source, "raw", source), io.FileIO):
        mapped = mmap.mmap(source.fileno(), 0, access=mmap.ACCESS_READ)
        return memoryview(mapped)[source.tell() :]
    return memoryview(source.read())

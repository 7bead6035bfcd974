"""Uploads and downloads of parameters and checkpoints, a piece at a time."""

import io
import os
import secrets
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from gradwire.protocol import media, safetensors
from gradwire.protocol.errors import Unreachable
from gradwire.transport import progress
from gradwire.transport.effects import BlockingCall, Operation
from gradwire.transport.link import Link, idempotent_headers
from gradwire.transport.messages import Batches, Reply, Request

FilePath = str | os.PathLike[str]
Source = FilePath | bytes | bytearray | memoryview | BinaryIO

_CHUNK = 1 << 20


def upload_pieces(
    link: Link, path: str, kind: str, pieces: list[memoryview], method: str = "PUT"
) -> Operation[Reply]:
    """Send bytes that are in memory."""

    def batches() -> Batches:
        for piece in pieces:
            for start in range(0, len(piece), _CHUNK):
                yield [piece[start : start + _CHUNK]]

    return _upload(link, method, path, kind, sum(map(len, pieces)), batches)


def upload_file(link: Link, path: str, source: Source, method: str = "PUT") -> Operation[Reply]:
    """Send a safetensors file."""
    if isinstance(source, bytes | bytearray | memoryview):
        pieces = [memoryview(source).cast("B")]
        return (yield from upload_pieces(link, path, media.SAFETENSORS, pieces, method))
    with ExitStack() as stack:
        named = isinstance(source, str | os.PathLike)
        file: Any = stack.enter_context(Path(source).open("rb")) if named else source  # type: ignore[arg-type]
        if not file.seekable():
            file = io.BytesIO(file.read())
        start = file.tell()
        length = file.seek(0, os.SEEK_END) - start

        def batches() -> Batches:
            file.seek(start)
            for done in range(0, length, _CHUNK):
                if not (chunk := file.read(min(_CHUNK, length - done))):
                    raise EOFError("The file shrank while it was being sent.")
                yield [memoryview(chunk)]

        return (yield from _upload(link, method, path, media.SAFETENSORS, length, batches))


def download(
    link: Link, path: str, file: BinaryIO, headers: dict[str, str] | None = None
) -> Operation[None]:
    """GET a safetensors file, and retry if it is cut short.

    A reply may have no Content-Length, so the file's own header is what shows that it is complete.
    """

    def attempt(timeout_scale: float) -> Operation[None]:
        yield from link.send(Request("GET", path, headers or {}, sink=file), timeout_scale)
        if not safetensors.is_whole(file):
            raise Unreachable("The checkpoint was cut short on its way. Check any proxy.")

    return link.resend(attempt)


def download_file(link: Link, path: str, destination: FilePath) -> Operation[None]:
    """Download to a file atomically: if anything fails, it keeps its old content."""
    final = Path(destination).resolve()
    draft = final.with_name(f".gradwire-{secrets.token_hex(8)}.part")
    try:
        with draft.open("x+b") as file:
            yield from download(link, path, file)
            file.flush()
            yield BlockingCall(partial(os.fsync, file.fileno()))
        draft.replace(final)
    finally:
        draft.unlink(missing_ok=True)


def write_whole(final: Path, pieces: Iterable[bytes | memoryview]) -> None:
    """If anything fails, the file keeps its old content."""
    draft = final.with_name(f".gradwire-{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(final)
    finally:
        draft.unlink(missing_ok=True)


def _upload(
    link: Link, method: str, path: str, kind: str, length: int, batches: Callable[[], Batches]
) -> Operation[Reply]:
    def body() -> Batches:
        with progress.transfer("Uploading", length) as advance:
            for batch in batches():
                yield batch
                advance(sum(map(len, batch)))

    request = Request(method, path, idempotent_headers(kind), length, body)
    return (yield from link.deliver(request, lambda each, scale: link.pipeline([each], scale)))

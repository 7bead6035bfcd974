"""Checkpoints as bodies. One that may be large goes through the disk, a little at a time."""

import asyncio
from collections.abc import AsyncIterator

from xxhash import xxh3_64

from gradwire.protocol import buffers, media
from gradwire.protocol.safetensors import header_size
from gradwire_service.api.call import Call
from gradwire_service.api.encodings import safetensors
from gradwire_service.api.replies import Headers, Reply, Streamed
from gradwire_service.sessions import Checkpoint, File, RequestKey, Spool, offload

_PIECE = 4 << 20
_MOST_IN_MEMORY, _SHARE_OF_IN_FLIGHT = 256 << 20, 4


async def read(call: Call, shards: int | None) -> tuple[Checkpoint, RequestKey | None]:
    limits, length = call.limits, call.body.length
    most = min(_MOST_IN_MEMORY, call.replica.in_flight.most_for_request // _SHARE_OF_IN_FLIGHT)
    if length is not None and length <= most:
        file = await safetensors.read_file(call)
        checkpoint = await offload(64 * header_size(file), Checkpoint, file, limits, shards)
        return checkpoint, await offload(len(file), call.request_key, file)
    limits.check("max_body_bytes", length or 0, "The body")
    call.hold_disk(length or 0)
    spool, digest, buffer = Spool(), xxh3_64(), buffers.empty(min(_PIECE, length or _PIECE)).data
    while piece := buffer[: await call.body.read(buffer)]:
        limits.check("max_body_bytes", call.body.bytes_read, "The body")
        call.hold_disk(length or call.body.bytes_read)
        digest.update(piece)
        await offload(len(piece), spool.append, [piece])
    file = safetensors.with_header_checked(call, spool.view())
    arguments = file, limits, shards, spool.release_memory
    checkpoint = await offload(64 * header_size(file), Checkpoint, *arguments)
    return checkpoint, call.key_with_digest(digest.hexdigest())


def reply(call: Call, file: File, headers: Headers) -> Reply:
    if not file.spool:
        return Reply(200, media.SAFETENSORS, file.pieces, headers)
    call.hold_disk(file.nbytes)  # Its reader may be slow.

    async def pieces() -> AsyncIterator[memoryview]:
        unread = iter(file.read())
        while piece := await asyncio.to_thread(next, unread, None):
            yield piece

    return Streamed(media.SAFETENSORS, file.nbytes, pieces(), headers)

"""Replies: documents, problems, and tensors in each encoding."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gradwire.protocol import media, packing, safetensors
from gradwire.protocol.errors import (
    PROBLEM_TYPE,
    GradwireError,
    Unauthorized,
    Unavailable,
)
from gradwire.protocol.layout import Selection
from gradwire_service.api import json_tensors
from gradwire_service.api.body import BODY
from gradwire_service.api.call import Call
from gradwire_service.sessions import arithmetic
from gradwire_service.sessions.threads import offload
from gradwire_service.sessions.vectors import Vector

Headers = list[tuple[bytes, bytes]]

_JOINED = 256 << 10
_JSON_BYTES_PER_VALUE = 8  # Of the limit, which so allows as many values out as come in.
_JSON_MEMORY_PER_VALUE = 48


class Reply(Response):
    """A body in pieces, which are sent from where they lie."""

    background = None

    def __init__(
        self,
        status: int,
        kind: str | None = None,
        pieces: Sequence[bytes | memoryview] = (),
        headers: Headers | None = None,
    ) -> None:
        self.status_code, self.raw_headers, self._pieces = status, headers or [], pieces
        self.length = sum(map(len, pieces))
        if kind:
            self.raw_headers += (
                (b"content-type", kind.encode()),
                (b"content-length", b"%d" % self.length),
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, headers = self.status_code, self.raw_headers
        await send({"type": "http.response.start", "status": status, "headers": headers})
        left = self.length
        for body in self._pieces if len(self._pieces) == 1 else _joined(self._pieces):
            left -= len(body)
            await send({"type": "http.response.body", "body": body, "more_body": left > 0})
        if self.length > _JOINED and not isinstance(self, Preview):
            # Until the end is sent, the request must go on counting its memory.
            await scope[BODY].flush_reply()


class Preview(Reply):
    """A part's deltas. They go down while the next part comes up, so nothing waits for them."""

    def __init__(self, deltas: Vector, basis: str | None, start: int, stop: int) -> None:
        # A view that a dead worker never reads would keep all the deltas in memory.
        data = arithmetic.copy(np.frombuffer(deltas.raw(start, stop), np.uint8)).data
        super().__init__(200, media.RAW, [data], _raw_headers(deltas, {"basis": basis}))


def _joined(pieces: Sequence[bytes | memoryview]) -> Iterator[bytes | memoryview]:
    """Runs of small pieces as one, since each write is a system call. Never nothing."""
    run: list[bytes | memoryview] = []
    room = _JOINED
    for piece in filter(len, pieces):
        if run and len(piece) > room:
            yield run[0] if len(run) == 1 else b"".join(run)
            run, room = [], _JOINED
        run.append(piece)
        room -= len(piece)
    yield run[0] if len(run) == 1 else b"".join(run)


def document(content: Any, status: int = 200) -> Reply:
    return Reply(status, media.JSON, [msgspec.json.encode(content)])


def problem(error: GradwireError) -> Reply:
    headers: Headers = []
    if isinstance(error, Unavailable):
        headers.append((b"retry-after", b"0" if "missing" in error.facts else b"1"))
    if isinstance(error, Unauthorized):
        headers.append((b"www-authenticate", b"Bearer"))
    if "allow" in error.facts:
        headers.append((b"allow", error.facts["allow"].encode()))
    return Reply(error.status, PROBLEM_TYPE, [msgspec.json.encode(error.to_problem())], headers)


def description(call: Call, shown: dict[str, Any], status: int = 200) -> Reply:
    """A session's description is long if it has many tensors, and its reader may be slow."""
    reply = document(shown, status)
    call.hold_reply(reply.length, refusable=call.method == "GET")
    return reply


def check_fits_json(call: Call, values: int) -> None:
    fix = "Ask for a binary encoding with Accept"
    call.limits.check("max_json_bytes", _JSON_BYTES_PER_VALUE * values, "The reply", fix)


def make_room_for_json(call: Call, values: int) -> None:
    check_fits_json(call, values)
    call.reserve(_JSON_MEMORY_PER_VALUE * values)


def values_in(encoding: str, selection: Selection) -> int:
    """JSON spells out the zeros of skipped tensors, and a raw body those of skipped rows."""
    if selection.is_everything or encoding == media.SAFETENSORS:
        return selection.size
    covered = int(selection.layout.sizes[selection.tensors].sum())
    return covered if encoding == media.RAW else selection.size + selection.layout.size - covered


def hold_for(call: Call, encoding: str, vector: Vector, refusable: bool) -> None:
    """For a step's reply, which may cover far more than its request did."""
    selection, values = vector.packed
    count = values_in(encoding, selection)
    if encoding == media.JSON:
        if refusable:
            check_fits_json(call, count)
        call.hold_reply(_JSON_MEMORY_PER_VALUE * count, refusable=refusable)
    else:  # A round's workers are all sent the same array, unless it has to be filled out.
        shared = values if count == selection.size else None
        coded = vector.coded.data.nbytes if vector.coded else 0
        call.hold_reply(count * values.itemsize + coded, shared, refusable)


async def tensors(
    encoding: str, kind: str, vector: Vector, fields: Mapping[str, Any], flat: Collection[str] = ()
) -> Reply:
    """`kind` is "deltas" or "params", and `flat` names the tensors that came as flat lists."""
    if encoding == media.RAW:
        return raw(vector, {"body": kind, **fields})
    if encoding == media.SAFETENSORS:
        pieces = safetensors.dump(packing.unpack(vector.packed))
        return Reply(200, encoding, pieces, media.to_headers({"body": kind, **fields}))

    def write() -> bytes:
        named = json_tensors.write_named(vector.packed, flat)
        return json_tensors.dumps({"step": fields["step"], kind: named, **fields})

    return Reply(200, encoding, [await offload(8 * vector.packed.values.nbytes, write)])


def raw(vector: Vector, fields: dict[str, Any]) -> Reply:
    selection = vector.packed.selection
    if selection.rows:  # A raw body has no way to say which rows it holds.
        selection = Selection(selection.layout, selection.tensors)
        vector = Vector(arithmetic.scatter(vector.packed, arithmetic.zeros(selection)))
    return Reply(200, media.RAW, [vector.raw()], _raw_headers(vector, fields))


def _raw_headers(vector: Vector, fields: dict[str, Any]) -> Headers:
    if not (selection := vector.packed.selection).is_everything:
        fields["skip"] = media.to_skip(selection)
    if vector.coded:
        fields["wire"] = vector.coded.wire.name
    return media.to_headers(fields)

"""A request: its headers, its query string, and a body that is checked before it takes memory."""

import asyncio
import time
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar
from urllib.parse import unquote, unquote_plus

from fastapi import Depends, Path, Request
from pydantic import BaseModel
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope

from gradwire.protocol import buffers, media, safetensors
from gradwire.protocol.errors import Invalid, UnsupportedMediaType, UploadStalled, quoted
from gradwire.protocol.layout import Array
from gradwire_service.api import json_text
from gradwire_service.sessions.creation import ID_PATTERN, read_id
from gradwire_service.sessions.limits import Reservation
from gradwire_service.sessions.registry import Registry
from gradwire_service.sessions.session import Session
from gradwire_service.sessions.settings import parse
from gradwire_service.sessions.threads import offload
from gradwire_service.store import SessionKey

Model = TypeVar("Model", bound=BaseModel)

_ENCODINGS = (media.RAW, media.SAFETENSORS, media.JSON)
_AS_JSON = ("", "text/plain", "text/json", "application/x-www-form-urlencoded")
_TEXT_FIELDS = ("worker", "after", "optimizer", "groups", "skip")
_JSON_FIELDS = ("optimizer", "groups")
_JSON_GROWTH = 24  # Parsed, "0," is a pointer, a number and a place in an array.
_LONGEST_KEY = 64


class Call:
    def __init__(self, scope: Scope, receive: Receive, registry: Registry) -> None:
        self.registry, self.limits = registry, registry.limits
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.owner = ""
        self.bytes_read = 0
        self.seconds: dict[str, float] = {}
        """The phases of a step, for the metrics."""
        self._scope, self._receive = scope, receive
        self._unread = memoryview(b"")
        self._has_more = True
        self._receiving = 0.0
        self._reservations: list[Reservation] = []

    def key(self, id: str) -> SessionKey:
        return SessionKey(self.owner, read_id(id))

    def session(self, id: str) -> Session:
        return self.registry.session(self.key(id))

    def reserve(self, nbytes: int) -> Reservation:
        """Count memory against the limit until the reply has gone."""
        self._reservations.append(reservation := self.registry.in_flight.reserve(nbytes))
        return reservation

    def close(self) -> None:
        for reservation in self._reservations:
            reservation.release()

    def note_step(self, spent: Mapping[str, float], seconds: float) -> None:
        """What a step did not spend receiving, waiting or committing, it spent computing."""
        self.seconds = {"receive": self._receiving, **spent}
        self.seconds["compute"] = max(0.0, seconds - sum(self.seconds.values()))

    @property
    def idempotency_key(self) -> str | None:
        key = self.headers.get(b"idempotency-key", b"").decode("latin-1")
        if len(key) > _LONGEST_KEY:
            raise Invalid(f"Idempotency-Key may have {_LONGEST_KEY} characters, not {len(key)}.")
        return key or None

    @property
    def length(self) -> int | None:
        """The body's, unless it comes in chunks."""
        if b"transfer-encoding" in self.headers:
            return None
        return int(self.headers.get(b"content-length", 0))

    def encoding(self, *known: str) -> str:
        """Which of these the body is in."""
        kind = (
            self.headers.get(b"content-type", b"")
            .partition(b";")[0]
            .strip()
            .lower()
            .decode("latin-1")
        )
        if self.headers.get(b"content-encoding", b"identity").lower() != b"identity":
            raise UnsupportedMediaType(
                "Compressed bodies are not read. Leave Content-Encoding out."
            )
        encoding = media.JSON if kind in _AS_JSON or kind.endswith("+json") else kind
        if encoding not in known:
            raise UnsupportedMediaType(
                f"This route reads {' or '.join(known)}, and Content-Type is {quoted(kind)}."
            )
        return encoding

    def accepted(self, default: str) -> str:
        """The encoding that Accept likes best, if it names any."""
        if (accept := self.headers.get(b"accept")) is None:
            return default
        liking = {}
        for choice in accept.decode("latin-1").lower().replace(" ", "").split(","):
            kind, _, quality = choice.partition(";q=")
            if (kind := kind.partition(";")[0]) in _ENCODINGS and (quality or "1").strip("0."):
                liking[kind] = (quality or "1").rstrip("0."), kind == default
        return max(liking, key=liking.__getitem__, default=default)

    def query(self, model: type[Model]) -> Model:
        fields: dict[str, Any] = {}
        for pair in filter(None, self._scope["query_string"].decode(errors="replace").split("&")):
            name, _, text = pair.partition("=")
            if name in fields:
                raise Invalid(f"The query string has {quoted(name)} twice; give it once.")
            # In a number such as 1e+05, a plus is a plus.
            fields[name] = unquote_plus(text) if name in _TEXT_FIELDS else unquote(text)
            if name in _JSON_FIELDS:
                fields[name] = json_text.loads(fields[name].encode(), name)
        return parse(model, fields)

    async def json(self) -> dict[str, Any]:
        self.encoding(media.JSON)
        text = await self._whole_body("max_json_bytes", _JSON_GROWTH, "Send tensors in binary")
        return await offload(8 * len(text), json_text.read_object, bytes(text))

    async def safetensors_file(self) -> memoryview:
        file = await self._whole_body("max_body_bytes", 1)
        if (header := safetensors.header_size(file)) < len(file):
            self.limits.check("max_json_bytes", header, "The file's header")
            self.reserve(_JSON_GROWTH * header)
        return file

    async def safetensors(self) -> dict[str, Array]:
        file = await self.safetensors_file()
        return (await offload(64 * safetensors.header_size(file), safetensors.load, file))[0]

    def expect(self, nbytes: int, holding: str) -> None:
        """Refuse a body of another length: now if that is known, or else as it is read."""
        self.limits.check("max_body_bytes", max(nbytes, self.length or 0), "The body")
        self._expected = nbytes, holding
        if self.length not in (None, nbytes):
            raise self._wrong_length(f"{self.length:,}")

    async def read(self, into: memoryview) -> None:
        """The next bytes of a body whose length was given to `expect`."""
        while len(into):
            if not (data := await self._next(len(into))):
                raise self._wrong_length(f"{self.bytes_read:,}")
            into[: len(data)] = data
            into = into[len(data) :]
        if self.length is None and self.bytes_read == self._expected[0] and await self._next(1):
            raise self._wrong_length("more")

    def _wrong_length(self, found: str) -> Invalid:
        nbytes, holding = self._expected
        return Invalid(f"The body must have {nbytes:,} bytes, for {holding}, and it has {found}.")

    async def _whole_body(self, limit: str, copies: int, fix: str = "") -> memoryview:
        if (length := self.length) is not None:
            self.limits.check(limit, length, "The body", fix)
            self.expect(length, "its Content-Length")
            self.reserve(copies * length)
            await self.read(body := buffers.empty(length).data)
            return body
        gathered, room = bytearray(), 0
        while data := await self._next(1 << 20):
            for bound in (limit, "max_body_bytes"):
                self.limits.check(bound, self.bytes_read, "The body so far", fix)
            if self.bytes_read > room:
                self.reserve(copies * (more := max(len(data), room // 4)))
                room += more
            gathered += data
        return memoryview(gathered)

    async def _next(self, most: int) -> memoryview:
        while not self._unread and self._has_more:
            began = time.perf_counter()
            try:
                async with asyncio.timeout(self.limits.max_stall_seconds):
                    message = await self._receive()
            except TimeoutError:
                raise UploadStalled(
                    f"No more of the body came for max_stall_seconds, which is "
                    f"{self.limits.max_stall_seconds:g}. Send the request again.",
                    limit="max_stall_seconds",
                ) from None
            self._receiving += time.perf_counter() - began
            if message["type"] != "http.request":
                raise ClientDisconnect
            self._unread, self._has_more = memoryview(message["body"]), message["more_body"]
        data, self._unread = self._unread[:most], self._unread[most:]
        self.bytes_read += len(data)
        return data


async def _current(request: Request) -> Call:
    call: Call = request.scope["gradwire.call"]
    return call


ThisCall = Annotated[Call, Depends(_current)]
SessionId = Annotated[str, Path(json_schema_extra={"pattern": ID_PATTERN}, examples=["demo"])]

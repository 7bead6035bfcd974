"""A request: its headers, its query string, and a body that is checked before it takes memory."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any, TypeVar
from urllib.parse import unquote_to_bytes

import msgspec
from fastapi import Depends, Path, Request
from pydantic import BaseModel
from starlette.types import Scope
from xxhash import xxh3_64_hexdigest

from gradwire.protocol import buffers, media
from gradwire.protocol.errors import (
    Conflict,
    Invalid,
    LostData,
    NotFound,
    UnsupportedMediaType,
    quoted,
)
from gradwire_service.api import json_text, openapi
from gradwire_service.api.body import BODY, RequestBody
from gradwire_service.api.caller import ANONYMOUS
from gradwire_service.api.names import unknown_name
from gradwire_service.api.negotiation import choose_encoding
from gradwire_service.sessions import (
    SMALL_BYTES,
    HotSession,
    Proof,
    Replica,
    RequestKey,
    Reservation,
    SessionKey,
    creation,
    current,
    offload,
    parse,
)

Model = TypeVar("Model", bound=BaseModel)

_AS_JSON = ("", "text/plain", "text/json", "application/x-www-form-urlencoded")
_TEXT_FIELDS = ("worker", "after", "optimizer", "groups", "skip", "exact", "search")
_JSON_FIELDS = ("optimizer", "groups")
_SPACE = re.compile(r"(?<=[^eE])\+")
JSON_GROWTH = 24  # Two bytes, "0,", parse to a pointer, a number and an array element.
_WIDTHS = {"float32": 4, "float64": 8}
_LONGEST_KEY = 64
_FIRST_PIECE = 2 << 10
_FIELDS_IN_HEADER = b"fields=header"


class Call:
    """One request as the routes see it, with the memory that it has reserved.

    Its methods check the limits before they allocate. The gate calls `release` when it ends.
    """

    def __init__(self, scope: Scope, replica: Replica) -> None:
        self.replica, self.limits = replica, replica.limits
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.method: str = scope["method"]
        self.caller, self.owner = ANONYMOUS, ""
        self.body: RequestBody = scope[BODY]
        self.seconds: dict[str, float] = {}
        """The time spent in each phase of a step, for the metrics."""
        self.account: tuple[SessionKey, str] | None = None
        """The key and epoch of the session that the bodies count for, if all goes well."""
        self.moved_to: str | None = None
        """A reassigned session's new OWNER/ID, for the log."""
        self._scope = scope
        self._reservations: list[Reservation] = []
        self._holds_disk = False

    def key(self, id: str) -> SessionKey:
        return SessionKey(self.owner, id if creation.is_id(id) else creation.read_id(id))

    def session(self, id: str) -> HotSession:
        return self.replica.session(self.key(id))

    async def check_owner(self, session: HotSession) -> None:
        """Refuse to make a session for a name that has no token, which is most likely misspelt."""
        if not self.caller.is_admin or self.owner in ("", *(names := self.replica.quotas.by_name)):
            return
        try:
            with suppress(Conflict, LostData):  # One that cannot be read can be restored over.
                await current(session)
        except NotFound:
            raise unknown_name(self.owner, names) from None

    def reserve(self, nbytes: int) -> Reservation:
        own = nbytes + self._held
        self.limits.check("max_in_flight_bytes", own, "The memory that this request needs")
        self.hold(reservation := self.replica.in_flight.reserve(nbytes))
        return reservation

    def hold(self, reservation: Reservation) -> None:
        """Count memory against the limit until the reply has gone."""
        reservation.holder = self
        self._reservations.append(reservation)

    def hold_disk(self, nbytes: int) -> None:
        """Count this much in all of the temporary folder against the caller's name."""
        self._holds_disk = True
        self.replica.temporary_files.take(self.caller.name, self, nbytes)

    def make_room(self, nbytes: int) -> None:
        """Reserve more if needed, so that the request holds at least `nbytes` in total."""
        if (more := nbytes - self._held) > 0:
            self.reserve(more)

    def hold_reply(self, nbytes: int, shared: object = None, refusable: bool = True) -> None:
        """Reserve the reply's memory in place of the request's. A `shared` array counts once."""
        in_flight, is_more = self.replica.in_flight, nbytes > self._held
        self.release()
        if nbytes > SMALL_BYTES:
            take = in_flight.reserve if refusable and is_more else in_flight.count
            self.hold(take(nbytes, shared))

    @property
    def _held(self) -> int:
        return sum([reservation.nbytes for reservation in self._reservations])

    def release(self) -> None:
        while self._reservations:
            self._reservations.pop().release()
        if self._holds_disk:
            self._holds_disk = False
            self.replica.temporary_files.release(self.caller.name, self)

    @property
    def proof(self) -> Proof | None:
        return self.caller.proof

    @property
    def is_connected(self) -> bool:
        return self.body.is_connected()

    @property
    def is_idle(self) -> bool:
        return self.body.is_stalling()

    def give_way(self) -> None:
        self.body.time_out()
        self.release()

    def note_step(self, spent: Mapping[str, float], seconds: float) -> None:
        """Record a step's phases. Time not spent in another phase counts as `compute`."""
        self.seconds = {"receive": self.body.seconds, **spent}
        self.seconds["compute"] = max(0.0, seconds - sum(self.seconds.values()))

    @property
    def idempotency_key(self) -> str:
        """Empty if there is none."""
        key = self.headers.get(b"idempotency-key", b"").decode("latin-1")
        if len(key) > _LONGEST_KEY:
            raise Invalid(f"Idempotency-Key may have {_LONGEST_KEY} characters, not {len(key)}.")
        return key

    def request_key(self, content: object) -> RequestKey | None:
        """`content` is what the request asks for: bytes, or anything that JSON can hold."""
        if not self.idempotency_key:
            return None
        if not isinstance(content, memoryview):
            content = memoryview(msgspec.json.encode(content, order="sorted"))
        return self.key_with_digest(xxh3_64_hexdigest(content))

    def key_with_digest(self, digest: str) -> RequestKey | None:
        if not (key := self.idempotency_key):
            return None
        # The same key on two routes is not a repeat. Steps bypass FastAPI, so have no "route".
        route = self._scope["route"].name if "route" in self._scope else "step"
        return RequestKey(route, key, digest)

    def encoding(self, *known: str) -> str:
        """The body's media type, which must be one of `known`."""
        encoding = _encoding_named(self.headers.get(b"content-type", b""))
        if self.headers.get(b"content-encoding", b"identity").lower() != b"identity":
            raise UnsupportedMediaType(
                "Compressed bodies are not read. Leave Content-Encoding out."
            )
        if encoding not in known:
            raise UnsupportedMediaType(
                f"This route reads {' or '.join(known)}, and Content-Type is {quoted(encoding)}."
            )
        return encoding

    def accepted(self, default: str) -> str:
        """The encoding that the Accept header prefers, or `default` without one."""
        accept = self.headers.get(b"accept")
        return default if accept is None else choose_encoding(accept, default)

    def query(self, model: type[Model]) -> Model:
        fields: dict[str, Any] = self.query_texts()
        for name in _JSON_FIELDS:
            if name in fields:
                fields[name] = json_text.loads(fields[name].encode(), name)
        return parse(model, fields)

    def query_texts(self) -> dict[str, str]:
        fields = {}
        for pair in filter(None, self._query_string().decode("latin-1").split("&")):
            name, _, text = pair.partition("=")
            if "%" in name:
                name = _unescaped(name.encode("latin-1"), "The query string")
            if name in fields:
                raise Invalid(f"The query string has {quoted(name)} twice; give it once.")
            if not (text.isalnum() and text.isascii()):
                # "+" stands for a space, except in a number such as 1e+05.
                spaced = text.replace("+", " ") if name in _TEXT_FIELDS else _SPACE.sub(" ", text)
                text = _unescaped(spaced.encode("latin-1"), name)
            fields[name] = text
        return fields

    def _query_string(self) -> bytes:
        """The URL's, or the one in Gradwire-Fields, which lets a browser reuse its preflight.

        The URL must announce the header. Otherwise a step whose header a proxy had removed would
        pass for one without a number, and each resend of it would be applied.
        """
        in_url: bytes = self._scope["query_string"]
        in_header = self.headers.get(b"gradwire-fields")
        if in_header is None:
            if in_url == _FIELDS_IN_HEADER:
                raise Invalid(
                    "The query string is fields=header, but there is no Gradwire-Fields header. "
                    "If you sent one, a proxy has removed it."
                )
            return in_url
        if in_url != _FIELDS_IN_HEADER:
            raise Invalid(
                "With a Gradwire-Fields header, the query string must be fields=header alone."
            )
        return in_header

    def check_path(self) -> None:
        _unescaped(self._scope["raw_path"], "The path")

    async def json(self) -> dict[str, Any]:
        self.encoding(media.JSON)
        text = await self.whole_body("max_json_bytes", JSON_GROWTH, "Send tensors in binary")
        return await offload(8 * len(text), json_text.read_object, bytes(text))

    def expect(self, size: int, nbytes: int, form: str) -> None:
        """Require a body of `size` values. Without Content-Length, `read` does the check."""
        self._expected, length = (nbytes, size, form), self.body.length
        self.limits.check("max_body_bytes", max(nbytes, length or 0), "The body")
        if length is not None and length != nbytes:
            raise self._wrong_length(length)

    async def read(self, into: memoryview) -> None:
        """Fill `into` with the next bytes of the body. Call `expect` first."""
        body = self.body
        if await body.read(into) < len(into):
            raise self._wrong_length(body.bytes_read)
        is_last = body.length is None and body.bytes_read == self._expected[0]
        if is_last and await body.read(memoryview(bytearray(1))):
            raise self._wrong_length(None)

    def _wrong_length(self, found: int | None) -> Invalid:
        nbytes, size, form = self._expected
        fits = [f", as in {name}" for name, width in _WIDTHS.items() if size * width == found]
        has = "more" if found is None else f"{found:,}{''.join(fits)}"
        if found is not None and found < nbytes:
            has += f". {media.CURL_HINT.removesuffix('.')}"
        return Invalid(
            f"The body must have {nbytes:,} bytes, for {size:,} values in {form}. It has {has}."
        )

    async def whole_body(self, limit: str, copies: int, fix: str = "") -> memoryview:
        body, pieces = self.body, []
        while not body.is_done:
            size = body.length or max(body.bytes_read // 4, _FIRST_PIECE)
            room = (
                min(getattr(self.limits, limit), self.limits.max_body_bytes) + 1 - body.bytes_read
            )
            self._check_length(limit, body.length or 0, fix)
            self.reserve((copies + (body.length is None)) * min(size, room))
            piece = buffers.empty(min(size, room)).data
            pieces.append(piece[: await body.read(piece)])
            self._check_length(limit, body.bytes_read, fix)
        return pieces[0] if len(pieces) == 1 else memoryview(b"".join(pieces))

    def _check_length(self, limit: str, nbytes: int, fix: str) -> None:
        self.limits.check(limit, nbytes, "The body", fix)
        self.limits.check("max_body_bytes", nbytes, "The body")


def _unescaped(text: bytes, what: str) -> str:
    """Refuses invalid UTF-8, since replacing it could make two different names equal."""
    try:
        return unquote_to_bytes(text).decode()
    except UnicodeDecodeError:
        raise Invalid(f"{what[:80]} is not in UTF-8. Encode it so before escaping it.") from None


@lru_cache(maxsize=32)
def _encoding_named(content_type: bytes) -> str:
    kind = content_type.partition(b";")[0].strip().lower().decode("latin-1")
    return media.JSON if kind in _AS_JSON or kind.endswith("+json") else kind


async def _current(request: Request) -> Call:
    call: Call = request.scope["gradwire.call"]
    takes_query = openapi.takes_query(request.scope["route"])
    if not takes_query and request.query_params:
        key = quoted(next(iter(request.query_params)))
        raise Invalid(f"This route takes no query string. Leave {key} out, or put it in the body.")
    return call


ThisCall = Annotated[Call, Depends(_current)]
SessionId = Annotated[
    str, Path(json_schema_extra={"pattern": creation.ID_PATTERN}, examples=["demo"])
]

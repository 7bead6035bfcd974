"""A creation whose body is a plain safetensors file, and whose settings are in the query string.

The file's header is read first. So whatever is wrong with the settings, or past a limit, is refused
before the tensors take any memory.
"""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from gradwire.protocol import safetensors
from gradwire.protocol.errors import Invalid, quoted, suggestion
from gradwire.protocol.layout import Packed
from gradwire.protocol.safetensors_header import Header, read_header
from gradwire.protocol.tensor_table import Columns
from gradwire_service.api import json_text
from gradwire_service.api.assignments import assign, json_or_word
from gradwire_service.api.call import JSON_GROWTH, Call
from gradwire_service.sessions import (
    Limits,
    RequestKey,
    Settings,
    Setup,
    advice_on_option,
    offload,
    read_setup,
    whole,
)

_DEEPEST_KEY = 8
_MOST_PATTERNS = 100
_IS_CHECKPOINT = (
    "This file is a Gradwire checkpoint, with settings and state of its own. PUT it to "
    "/v1/sessions/{id}/checkpoint, or run: gradwire import FILE"
)
_NO_FLOATS = "The file has no tensor of floats, so there is nothing to train."


class Creation(NamedTuple):
    """What a request to create a session asks for."""

    id: Any
    setup: Setup
    params: Packed | None
    request: RequestKey | None


async def read_creation(call: Call) -> Creation:
    fields = call.query_texts()
    id, exclude = fields.pop("id", None), _patterns(fields.pop("exclude", ""))
    settings = _settings(fields)
    existing = await call.replica.existing(call.key(id)) if id is not None else None
    text = await _read_header_text(call)
    header = await offload(64 * len(text), read_header, text)
    if call.body.length is not None:
        safetensors.check_data_size(header, call.body.length - call.body.bytes_read)
    order = existing.setup.layout.names if existing else []
    setup = await offload(64 * len(text), _setup, header, settings, exclude, order, call.limits)
    call.reserve(setup.layout.nbytes)
    data = await call.whole_body("max_body_bytes", 1)

    def finish() -> Creation:
        table = safetensors.table_of(header, data).only(setup.layout.index)
        try:
            params = whole(setup.layout, table, "The file's tensors")
        except Invalid as error:
            raise Invalid(f"{error.detail} If it is a mask, name it in exclude.") from None
        digests = [xxh3_64_hexdigest(part) for part in (text, data) if call.idempotency_key]
        return Creation(id, setup, params, call.request_key([id, settings, exclude, digests]))

    return await offload(len(data) + 64 * len(text), finish)


async def _read_header_text(call: Call) -> bytes:
    length = call.body.length
    call.limits.check("max_body_bytes", length or 0, "The body")
    size = safetensors.checked_header_size(await _read(call, 8), length)
    call.limits.check("max_json_bytes", size, "The file's header")
    call.limits.check("max_body_bytes", 8 + size, "The body")
    call.reserve(JSON_GROWTH * size)
    return await _read(call, size)


async def _read(call: Call, nbytes: int) -> bytes:
    """The next bytes of the body; fewer if it ends."""
    buffer = memoryview(bytearray(nbytes))
    return b"" if call.body.is_done else bytes(buffer[: await call.body.read(buffer)])


def _settings(fields: dict[str, str]) -> dict[str, Any]:
    """The optimizer's options, such as `lr`, may stand beside it."""
    settings: dict[str, Any] = {}
    for key in sorted(fields, key=_depth):  # So that `optimizer=sgd` cannot undo an earlier `lr`.
        if key in ("params", "shapes"):
            raise Invalid(f"The file gives the {key}. Leave {key} out of the query string.")
        if _depth(key) > _DEEPEST_KEY and not key.startswith("bounds."):
            raise Invalid(f"There is no setting {quoted(key)}.")
        assign(settings, f"optimizer.{key}" if _is_option(key) else key, _value(key, fields[key]))
    if isinstance(optimizer := settings.get("optimizer"), dict):
        optimizer.setdefault("name", Settings().optimizer.name)
    return settings


def _is_option(key: str) -> bool:
    return key not in Settings.model_fields and advice_on_option(key) is not None


def _depth(key: str) -> int:
    return key.count(".") + _is_option(key)


def _value(key: str, text: str) -> Any:
    is_json = text.lstrip().startswith(("{", "["))
    return json_text.loads(text.encode(), key) if is_json else json_or_word(text)


def _patterns(text: str) -> list[str]:
    """Patterns with commas between them, or as a JSON list."""
    listed = json_or_word(text)
    patterns = listed if isinstance(listed, list) else [*filter(None, text.split(","))]
    if len(patterns) > _MOST_PATTERNS:
        raise Invalid(f"exclude may have {_MOST_PATTERNS} entries. Use patterns, such as *.mask.")
    return list(map(str, patterns))


def _setup(
    header: Header,
    settings: dict[str, Any],
    exclude: list[str],
    order: Sequence[str],
    limits: Limits,
) -> Setup:
    """The tensors are in order of name, since writers differ in theirs.

    A file that joins a session takes that session's `order`.
    """
    if "gradwire_format" in header.metadata:
        raise Invalid(_IS_CHECKPOINT)
    limits.check("max_tensors", len(header.columns.names), "The number of tensors")
    places = _trained(header.columns, exclude)
    names = order if places.keys() == set(order) else sorted(places)
    shapes = [{"name": name, "shape": list(header.columns.shapes[places[name]])} for name in names]
    is_wide = any(header.columns.dtypes[place].itemsize > 4 for place in places.values())
    dtype = "float64" if is_wide else "float32"
    return read_setup({"dtype": dtype, **settings, "shapes": shapes}, limits)


def _trained(columns: Columns, exclude: list[str]) -> dict[str, int]:
    """The place of each tensor that goes into the session. Integers are counters or indices."""
    places = {
        name: place
        for place, (name, dtype) in enumerate(zip(columns.names, columns.dtypes, strict=True))
        if dtype.kind not in "iub"
    }
    if not places:
        raise Invalid(_NO_FLOATS)
    for pattern in exclude:
        matched = [name for name in columns.names if name == pattern or fnmatchcase(name, pattern)]
        if not matched:
            advice = suggestion(pattern, columns.names)
            raise Invalid(f"exclude: {quoted(pattern)} matches no tensor; {advice}")
        for name in matched:
            places.pop(name, None)
    if not places:
        raise Invalid("exclude leaves no tensor of floats to train.")
    return places

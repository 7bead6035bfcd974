"""Tensors as JSON lists. NumPy alone would take `true` and "1" for numbers."""

import math
from collections.abc import Collection, Mapping
from functools import partial
from itertools import chain
from typing import Any

import msgspec
import numpy as np
import orjson

from gradwire.protocol import media
from gradwire.protocol.errors import Invalid, quoted
from gradwire.protocol.layout import Array, Layout, Packed, Rows, Selection
from gradwire_service.api import schemas
from gradwire_service.api.call import Call
from gradwire_service.api.json_text import BINARY_HINT
from gradwire_service.api.replies import Reply
from gradwire_service.sessions import EXTRAS, Setup, Vector, offload, parse, whole

_NUMBERS = {float, int}
_NOT_FINITE = {"nan", "na", "inf", "infinity"}  # As R, JavaScript and Python spell them.
_MOST_DIMENSIONS = 32
_FEWEST_AT_ONCE = 200  # Values. Fewer are faster to read one by one.
_FLOAT_TAG = 0xCB
_TEXT_PER_VALUE = 8  # Against max_json_bytes, so that as many values can go out as can come in.
_MEMORY_PER_VALUE = 48
dumps = partial(orjson.dumps, option=orjson.OPT_SERIALIZE_NUMPY)


async def read_step(
    call: Call,
) -> tuple[schemas.StepBody, dict[str, Array | Rows], dict[str, Array]]:
    """The step's fields, its gradient's tensors, and its extras."""
    body = parse(schemas.StepBody, given := await _read_body(call, "grads holds no gradient"))
    effort, extras = 8 * call.body.bytes_read, {}
    named = await offload(effort, read_named, body.grads or {}, "grads")
    for name in EXTRAS:
        if (value := getattr(body, name)) not in (None, []):
            extras[name] = await offload(effort, read_array, name, value)
    changes: dict[str, Any] = dict.fromkeys(["grads", *EXTRAS])  # So that the lists are freed.
    if given.get("loss", 0) is None:  # JavaScript writes NaN as null.
        changes["loss"] = math.nan
    return body.model_copy(update=changes), named, extras


async def read_params(call: Call, setup: Setup) -> Packed:
    given = parse(schemas.NewParams, await _read_body(call, "it holds no params")).params
    named = await offload(8 * call.body.bytes_read, read_named, given, "params")
    return await offload(setup.layout.nbytes, whole, setup.layout, named, "params")


def make_room(call: Call, setup: Setup, selection: Selection, or_params: bool) -> None:
    call.reserve(_memory_for(call, setup.layout.everything if or_params else selection, True))


def hold_reply(call: Call, vector: Vector, refusable: bool) -> None:
    call.hold_reply(_memory_for(call, vector.packed.selection, refusable), refusable=refusable)


async def write(
    kind: str, vector: Vector, fields: Mapping[str, Any], flat: Collection[str] = ()
) -> Reply:
    def text() -> bytes:
        return dumps({"step": fields["step"], kind: write_named(vector.packed, flat), **fields})

    return Reply(200, media.JSON, [await offload(8 * vector.packed.values.nbytes, text)])


def read_named(given: Any, field: str) -> dict[str, Array | Rows]:
    """Leaves out null tensors."""
    if not isinstance(given, dict):
        raise Invalid(f'{field} must be an object of names and values, as in {{"w":[1,2]}}.')
    if empty := [name for name, value in given.items() if value == {}]:
        raise Invalid(
            f"{quoted(empty[0])} is {{}}. JavaScript writes an ArrayBuffer or a Promise so: "
            'send an array of numbers. R writes NULL so: leave it out, or pass null = "null".'
        )
    return {name: _tensor(name, value) for name, value in given.items() if value is not None}


def read_array(name: str, given: Any) -> Array:
    """Null and the spellings of NaN become NaN, for the caller to refuse."""
    if (array := _read_floats(given)) is not None:
        return array
    shape: list[int] = []
    level = [given]
    while list in (kinds := set(map(type, level))):
        lengths = set(map(len, level)) if kinds == {list} else {}
        if len(lengths) != 1 or len(shape) == _MOST_DIMENSIONS:
            raise Invalid(f"{quoted(name)} is ragged or too deep: each row must be of one length.")
        shape += lengths
        level = level[0] if len(level) == 1 else list(chain.from_iterable(level))
    if not kinds <= _NUMBERS:
        level = [value if type(value) in _NUMBERS else _nan(name, value) for value in level]
    try:
        return np.fromiter(level, np.float64, len(level)).reshape(shape)
    except OverflowError:
        raise Invalid(f"{quoted(name)} holds a number too large for a float.") from None


def came_flat(layout: Layout, tensors: Mapping[str, Array | Rows]) -> set[str]:
    arrays = ((name, t.values if isinstance(t, Rows) else t) for name, t in tensors.items())
    return {name for name, array in arrays if array.ndim == 1 and name in layout.index}


def write_named(packed: Packed, flat: Collection[str] = ()) -> dict[str, Any]:
    """Every tensor, for `dumps`. A float32 is widened, so that it prints as its exact double."""
    selection, layout = packed.selection, packed.selection.layout
    views = dict(selection.split(packed.values.astype(np.float64, copy=False)))
    named: dict[str, Any] = {}
    for tensor, (name, shape) in enumerate(zip(layout.names, layout.shapes, strict=True)):
        view = views[tensor] if tensor in views else np.zeros(shape)
        view = view.reshape(-1) if name in flat else view
        named[name] = view if view.ndim and view.size else view.tolist()
        if tensor in selection.rows:
            named[name] = {"indices": selection.rows[tensor].tolist(), "values": named[name]}
    return named


async def _read_body(call: Call, if_empty: str) -> dict[str, Any]:
    if not (given := await call.json()) and not call.body.bytes_read:
        raise Invalid(f"The body is empty, so {if_empty}. {BINARY_HINT}")
    return given


def _memory_for(call: Call, selection: Selection, refusable: bool) -> int:
    """A reply spells out the zeros of the tensors that were skipped."""
    count, layout = selection.size, selection.layout
    if not selection.is_everything:
        count += layout.size - int(layout.sizes[selection.tensors].sum())
    if refusable:
        fix = "Ask for a binary encoding with Accept"
        call.limits.check("max_json_bytes", _TEXT_PER_VALUE * count, "The reply", fix)
    return _MEMORY_PER_VALUE * count


def _read_floats(given: Any) -> Array | None:
    """Long rows of numbers, with no call for each one. None for anything else.

    MessagePack writes a float as one tag and its 8 bytes, so encoding the rows both checks and
    unboxes them.
    """
    shape: list[int] = []
    rows = [given]
    while True:
        is_even = set(map(type, rows)) == {list} and len(set(map(len, rows))) == 1
        if not is_even or len(shape) == _MOST_DIMENSIONS:
            return None
        shape.append(len(rows[0]))
        if not (rows[0] and type(rows[0][0]) is list):
            break
        rows = list(chain.from_iterable(rows))
    if shape[-1] * len(rows) < _FEWEST_AT_ONCE:
        return None
    if (values := _unboxed(rows, shape[-1])) is None:
        try:  # JavaScript writes 0.0 as 0.
            values = _unboxed(msgspec.convert(rows, list[list[float]]), shape[-1])
        except msgspec.ValidationError:
            return None
    return None if values is None else values.reshape(shape)


def _unboxed(rows: list[Any], width: int) -> Array | None:
    """Rows of this width as an array, if they hold only floats."""
    try:
        data = msgspec.msgpack.encode(rows)
    except (OverflowError, UnicodeError):
        return None
    row_bytes = _list_header(width) + 9 * width
    if len(data) != _list_header(len(rows)) + len(rows) * row_bytes:
        return None
    first, shape = len(data) - (len(rows) - 1) * row_bytes - 9 * width, (len(rows), width)
    # The first item that is no float would start where a float's tag is due.
    if not (np.ndarray(shape, np.uint8, data, first, (row_bytes, 9)) == _FLOAT_TAG).all():
        return None
    return np.ndarray(shape, ">f8", data, first + 1, (row_bytes, 9)).astype(np.float64)


def _list_header(length: int) -> int:
    """The bytes that MessagePack puts before the items of a list."""
    return 1 if length < 2**4 else 3 if length < 2**16 else 5


def _tensor(name: str, given: Any) -> Array | Rows:
    if not (isinstance(given, dict) and given.keys() == {"indices", "values"}):
        return read_array(name, given)
    indices = read_array(name, given["indices"])
    if not ((abs(indices) < 2**53).all() and (indices == indices.round()).all()):
        raise Invalid(f"The indices of {quoted(name)} must be whole numbers.")
    return Rows(indices.astype(np.int64), read_array(name, given["values"]))


def _nan(name: str, value: Any) -> float:
    if value is None or (isinstance(value, str) and value.lstrip("+-").lower() in _NOT_FINITE):
        return np.nan
    if isinstance(value, str) and (" " in value.strip() or value.startswith("System.")):
        raise Invalid(
            f"{quoted(name)} holds the text {quoted(value)} in place of a list. "
            "In PowerShell, give ConvertTo-Json a larger -Depth."
        )
    if not isinstance(value, dict):
        shown = str(value).lower() if isinstance(value, bool) else f"the text {quoted(value)}"
        raise Invalid(f"{quoted(name)} holds {shown}; send numbers, without quotes.")
    if "0" in value:
        raise Invalid(
            f"{quoted(name)} is an object with numbers for keys, as JavaScript writes a typed "
            "array. Convert it with Array.from."
        )
    raise Invalid(
        f"{quoted(name)} is an object. Send a list of numbers, or rows as indices and values; "
        "for nested tensors, join the names with dots."
    )

"""Reads and writes the JSON header of a safetensors file.

With thousands of tensors the header costs more than the data. So its usual form is read a column
at a time, and the latest headers are remembered: a step's is most often the same as the last one's.
"""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from json.encoder import encode_basestring_ascii
from operator import itemgetter, sub
from typing import Any, NamedTuple

import numpy as np

from gradwire.protocol.dtypes import dtype_named
from gradwire.protocol.errors import Refused, quoted
from gradwire.protocol.layout import Shape
from gradwire.protocol.media import CURL_HINT
from gradwire.protocol.recent import Recent
from gradwire.protocol.tensor_table import Columns

METADATA = "__metadata__"

_NAMES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_CODES = {name: code for code, name in _NAMES.items()}
_FIELDS = itemgetter("dtype", "shape", "data_offsets")
_LEADING_METADATA = re.compile(rf'\{{"{METADATA}": ?')
_OPENING = re.compile(r'\{"|, ?"')
# All that lies between two names: a tensor's dtype and shape, which are its form, and its offsets.
_BETWEEN_NAMES = re.compile(
    r'": ?\{"dtype": ?("[A-Z0-9_]++", ?"shape": ?\[[0-9, ]*+\]), ?'
    r'"data_offsets": ?\[([0-9]++, ?[0-9]++)\]\}(?:, ?"(?!\Z)|\} *+\Z)'
)


class Header(NamedTuple):
    columns: Columns
    data_size: int
    metadata: dict[str, str]


class Section(NamedTuple):
    """Tensors that follow one another in a file, each named `prefix` and then its own name."""

    prefix: str
    names: Sequence[str]
    dtypes: Sequence[np.dtype[Any]]
    shapes: Sequence[Shape]


# These count a header's text. With what is made of it, each holds about three times that.
_read: Recent[Header] = Recent(64, 4 << 20)
_written: Recent[tuple[bytes, int]] = Recent(64, 4 << 20)


def write_header(sections: Iterable[Section], metadata: Mapping[str, str] | None) -> bytes:
    """The header with its length before it, padded so that the data is aligned."""
    parts, offset = [], 0
    if metadata:
        parts.append(json.dumps({METADATA: dict(metadata)}, separators=(",", ":"))[1:-1].encode())
    for section in sections:
        key = offset, section.prefix, *map(tuple, section[1:])
        if (written := _written.get(key)) is None:
            written = _write_entries(section, offset)
            _written.put(key, written, len(written[0]))
        text, offset = written
        parts.append(text)
    text = b",".join(filter(None, parts))
    padding = -(len(text) + 2) % 8
    return b"%b{%b}%b" % ((len(text) + 2 + padding).to_bytes(8, "little"), text, b" " * padding)


def read_header(text: bytes) -> Header:
    """Refuses all that is wrong with the header itself. The caller checks the data's size."""
    if (header := _read.get(text) or _read_usual(text)) is None:
        _read.put(text, header := _read_any(text), len(text))
    return header._replace(metadata=dict(header.metadata))


def broken(cause: str, hint: str = "") -> Refused:
    return Refused(f"This is not a valid safetensors file: {cause}. {hint}".rstrip())


def _write_entries(section: Section, start: int) -> tuple[bytes, int]:
    """The section's entries, and the offset at which its data ends."""
    forms = list(zip(section.dtypes, section.shapes, strict=True))
    distinct = {form: _write_form(*form) for form in set(forms)}
    written = list(map(distinct.__getitem__, forms))
    offsets = list(map(str, accumulate(map(itemgetter(1), written), initial=start)))
    names = map(encode_basestring_ascii, map(section.prefix.__add__, section.names))
    entries = [
        f"{name}{form}{first},{last}]}}"
        for name, (form, _), first, last in zip(names, written, offsets, offsets[1:], strict=False)
    ]
    return ",".join(entries).encode(), int(offsets[-1])


def _write_form(dtype: np.dtype[Any], shape: Shape) -> tuple[str, int]:
    """An entry's text between its name and its offsets, and the size of its data."""
    sides = ",".join(map(str, shape))
    text = f':{{"dtype":"{_code_of(dtype)}","shape":[{sides}],"data_offsets":['
    return text, math.prod(shape) * dtype.itemsize


@lru_cache
def _code_of(dtype: np.dtype[Any]) -> str:
    return _CODES[dtype.name]


def _read_usual(data: bytes) -> Header | None:
    """A sound header in the form that most writers give it, or else None.

    A checkpoint's metadata changes at each step, so the rest is remembered apart from it.
    """
    with suppress(ValueError, KeyError, RecursionError, Refused):
        text, metadata, start = data.decode(), None, 0
        if leading := _LEADING_METADATA.match(text):
            metadata, start = _DECODER.raw_decode(text, leading.end())
        if not (opening := _OPENING.match(text, start)) or text[start] != "{,"[bool(leading)]:
            return None
        entries = text[opening.end() :]
        key = entries if leading else data
        if (header := _read.get(key)) is None:
            if (header := _read_usual_entries(entries)) is None:
                return None
            _read.put(key, header, len(entries))
        return header._replace(metadata=_checked_metadata(metadata))
    return None


def _read_usual_entries(text: str) -> Header | None:
    """`text` starts inside the first name."""
    pieces = _BETWEEN_NAMES.split(text)
    if pieces.pop() or not pieces:
        return None
    names, forms = pieces[::3], pieces[1::3]
    # Without quotes of their own, the names can only come out fewer if they were split wrongly.
    if '"' in (joined := "".join(names)):
        return None
    if "\\" in joined or not joined.isprintable():
        names = json.loads('["' + '","'.join(names) + '"]')
    if len(unique := set(names)) != len(forms) or METADATA in unique:
        return None
    distinct = list(set(forms))
    sides = json.loads("[[" + "],[".join(distinct).replace('"shape":', "") + "]]")
    dtype_of, shape_of, nbytes_of = {}, {}, {}
    for form, (code, shape) in zip(distinct, sides, strict=True):
        dtype_of[form], shape_of[form] = dtype_named(_NAMES[code]), tuple(shape)
        nbytes_of[form] = math.prod(shape) * dtype_of[form].itemsize
        if len(shape) > 32 or (0 in shape and max(shape) >= 2**62):
            return None
    offsets = json.loads(f"[{','.join(pieces[2::3])}]")
    starts, stops = offsets[::2], offsets[1::2]
    if max(stops) >= 2**62 or list(map(sub, stops, starts)) != list(map(nbytes_of.get, forms)):
        return None
    dtypes, shapes = list(map(dtype_of.__getitem__, forms)), list(map(shape_of.__getitem__, forms))
    return _checked(Columns(names, dtypes, shapes, starts), stops, {})


def _read_any(text: bytes) -> Header:
    try:
        entries = json.loads(text.decode(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise broken(f"its header is not JSON ({error})", CURL_HINT) from None
    if not isinstance(entries, dict):
        raise broken("its header is not a JSON object")
    metadata = _checked_metadata(entries.pop(METADATA, None))
    rows = list(map(_read_entry, entries, entries.values()))
    dtypes, shapes, starts, stops = (list(map(itemgetter(n), rows)) for n in range(4))
    return _checked(Columns(list(entries), dtypes, shapes, starts), stops, metadata)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(unique := dict(pairs)) < len(pairs):
        raise broken("its header has the same name twice")
    return unique


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def _checked_metadata(given: Any) -> dict[str, str]:
    metadata = given or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise broken("its metadata must map text to text")
    return metadata


def _read_entry(name: str, entry: Any) -> tuple[Any, ...]:
    """Its dtype, shape, start and stop."""
    try:
        code, shape, span = _FIELDS(entry)
        numbers = shape + span
        is_sound = type(code) is str and len(span) == 2 and len(shape) <= 32
    except (KeyError, TypeError):
        is_sound = False
    if not (is_sound and set(map(type, numbers)) == {int} and min(numbers) >= 0):
        raise broken(f"{quoted(name)} needs a dtype, a shape and two data_offsets")
    if code not in _NAMES:
        raise broken(f"{quoted(name)} has the unknown dtype {quoted(code)}")
    dtype = dtype_named(_NAMES[code])
    if max(numbers) >= 2**62 or math.prod(shape) * dtype.itemsize != span[1] - span[0]:
        raise broken(f"the offsets of {quoted(name)} do not fit its shape and dtype")
    return dtype, tuple(shape), *span


def _checked(columns: Columns, stops: list[int], metadata: dict[str, str]) -> Header:
    """Require tensors that tile the data, and that NumPy can hold."""
    starts = columns.starts
    if starts != [0, *stops][:-1]:
        spans = sorted(zip(starts, stops, strict=True))
        if list(map(itemgetter(0), spans)) != [0, *map(itemgetter(1), spans)][:-1]:
            raise broken("its tensors overlap or leave a gap")
    if empty := {shape for shape in set(columns.shapes) if 0 in shape}:
        try:
            for dtype, shape in zip(columns.dtypes, columns.shapes, strict=True):
                if shape in empty:
                    np.empty(shape, dtype)
        except ValueError as error:
            raise broken(str(error)) from None
    return Header(columns, max(stops, default=0), metadata)

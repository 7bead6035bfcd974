"""The safetensors format, without copies: a length, a JSON header, then the tensors' bytes.

The format's own library copies on load, lacks bfloat16 for NumPy and scrambles strided arrays.
"""

import json
import math
import os
from collections.abc import Mapping
from functools import lru_cache
from operator import itemgetter
from typing import Any, BinaryIO

import numpy as np

from gradwire.protocol.buffers import as_bytes
from gradwire.protocol.dtypes import dtype_named
from gradwire.protocol.errors import Refused, quoted
from gradwire.protocol.layout import Array, Rows
from gradwire.protocol.media import CURL_HINT

METADATA = "__metadata__"
INDICES = "__indices__."
MAX_HEADER_BYTES = 100_000_000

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


def extra_entry(name: str) -> str:
    """The file entry of a named array that a step sends beside its gradient."""
    return f"__{name}__"


def dump(
    tensors: Mapping[str, Array | Rows], metadata: Mapping[str, str] | None = None
) -> list[memoryview]:
    """The file, in pieces that share the memory of arrays that are already contiguous."""
    arrays: dict[str, Array] = {}
    for name, tensor in tensors.items():
        if isinstance(tensor, Rows):
            arrays[INDICES + name], arrays[name] = tensor
        else:
            arrays[name] = tensor
    header: dict[str, Any] = {METADATA: dict(metadata)} if metadata else {}
    pieces, offset = [], 0
    # Widest first, so that every tensor is aligned.
    for name, array in sorted(arrays.items(), key=lambda item: -item[1].itemsize):
        native, code = _stored_as(array.dtype)
        array = np.asarray(array, native, order="C")
        span = [offset, offset := offset + array.nbytes]
        header[name] = {"dtype": code, "shape": array.shape, "data_offsets": span}
        pieces.append(as_bytes(array))
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [memoryview(len(text).to_bytes(8, "little") + text), *pieces]


@lru_cache
def _stored_as(dtype: np.dtype[Any]) -> tuple[np.dtype[Any], str]:
    return dtype.newbyteorder("="), _CODES[dtype.name]


def header_size(file: bytes | memoryview) -> int:
    return int.from_bytes(file[:8], "little")


def load(file: bytes | memoryview) -> tuple[dict[str, Array], dict[str, str]]:
    """Views of `file` by name, and its metadata."""
    data_start = 8 + header_size(file)
    if data_start > min(len(file), MAX_HEADER_BYTES):
        raise _broken("it is truncated, or does not start with its header's length", CURL_HINT)
    header = _parse_header(bytes(file[8:data_start]))
    metadata = header.pop(METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise _broken("its metadata must map text to text")
    entries = {name: _parse_entry(name, entry) for name, entry in header.items()}
    _check_spans(sorted(span for _, _, span in entries.values()), len(file) - data_start)
    data = np.frombuffer(file, np.uint8, offset=data_start)
    try:
        return {
            name: np.ndarray(shape, dtype, data, span[0])
            for name, (dtype, shape, span) in entries.items()
        }, metadata
    except ValueError as error:
        raise _broken(str(error)) from None


def is_whole(file: BinaryIO) -> bool:
    """Whether a file is as long as its header says. It reads only the header."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    data_start = 8 + header_size(file.read(8))
    if data_start > size:
        return False
    header = _parse_header(file.read(data_start - 8))
    header.pop(METADATA, None)
    stops = [_parse_entry(name, entry)[2][1] for name, entry in header.items()]
    return data_start + max(stops, default=0) == size


def with_rows(arrays: Mapping[str, Array]) -> dict[str, Array | Rows]:
    """Pair each `__indices__.<name>` with the rows in `<name>`."""
    tensors: dict[str, Array | Rows] = dict(arrays)
    for key in [key for key in arrays if key.startswith(INDICES)]:
        name = key.removeprefix(INDICES)
        if name not in arrays or name.startswith(INDICES):
            raise _broken(f"{quoted(key)} comes without its rows in {quoted(name)}")
        del tensors[key]
        tensors[name] = Rows(arrays[key], arrays[name])
    return tensors


def _parse_header(text: bytes) -> dict[str, Any]:
    try:
        header = json.loads(text.decode(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise _broken(f"its header is not JSON ({error})", CURL_HINT) from None
    if not isinstance(header, dict):
        raise _broken("its header is not a JSON object")
    return header


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(unique := dict(pairs)) < len(pairs):
        raise _broken("its header has the same name twice")
    return unique


def _parse_entry(name: str, entry: Any) -> tuple[np.dtype[Any], list[int], list[int]]:
    try:
        code, shape, span = _FIELDS(entry)
        numbers = shape + span
        is_sound = type(code) is str and len(span) == 2 and len(shape) <= 32
    except (KeyError, TypeError):
        is_sound = False
    if not (is_sound and set(map(type, numbers)) == {int} and min(numbers) >= 0):
        raise _broken(f"{quoted(name)} needs a dtype, a shape and two data_offsets")
    if code not in _NAMES:
        raise _broken(f"{quoted(name)} has the unknown dtype {quoted(code)}")
    dtype = dtype_named(_NAMES[code])
    if max(numbers) >= 2**62 or math.prod(shape) * dtype.itemsize != span[1] - span[0]:
        raise _broken(f"the offsets of {quoted(name)} do not fit its shape and dtype")
    return dtype, shape, span


def _check_spans(spans: list[list[int]], data_size: int) -> None:
    end = 0
    for start, stop in spans:
        if start != end:
            raise _broken("its tensors overlap or leave a gap")
        end = stop
    if end != data_size:
        cause = "is truncated" if end > data_size else "is too long"
        raise _broken(
            f"it {cause}: the header describes {end} bytes of data, not {data_size}",
            CURL_HINT * (end > data_size),
        )


def _broken(cause: str, hint: str = "") -> Refused:
    return Refused(f"This is not a valid safetensors file: {cause}. {hint}".rstrip())

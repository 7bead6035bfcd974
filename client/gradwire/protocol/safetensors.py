"""The safetensors format, with few copies: a length, a JSON header, then the tensors' bytes.

The format's own library copies on load, lacks bfloat16 for NumPy and scrambles strided arrays.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from gradwire.protocol.buffers import as_bytes
from gradwire.protocol.errors import Refused, quoted
from gradwire.protocol.layout import Array, Packed, Rows, Shape
from gradwire.protocol.media import CURL_HINT
from gradwire.protocol.other_formats import other_format
from gradwire.protocol.safetensors_header import METADATA as METADATA
from gradwire.protocol.safetensors_header import Header, Section, broken, write_header
from gradwire.protocol.safetensors_header import read_header as read_header
from gradwire.protocol.tensor_table import TensorTable

INDICES = "__indices__."
MAX_HEADER_BYTES = 100_000_000

_SMALLEST_SHARED = 4096  # Bytes. Smaller tensors are faster to join than to pass on one by one.
_DTYPE, _SHAPE, _NBYTES = attrgetter("dtype"), attrgetter("shape"), attrgetter("nbytes")


class Block(NamedTuple):
    """Tensors that lie end to end in `values`, each named `prefix` and then its own name."""

    prefix: str
    names: Sequence[str]
    shapes: Sequence[Shape]
    values: Array


def extra_entry(name: str) -> str:
    """The file entry of a named array that a step sends beside its gradient."""
    return f"__{name}__"


def dump(
    tensors: Mapping[str, Array | Rows], metadata: Mapping[str, str] | None = None
) -> list[memoryview]:
    """The file, in pieces that share the memory of large arrays that are already contiguous."""
    named: Mapping[str, Any] = tensors
    if Rows in set(map(type, tensors.values())):
        named = dict(entry for pair in tensors.items() for entry in _entries_of(*pair))
    names, arrays = list(named), list(named.values())
    dtypes = list(map(_DTYPE, arrays))
    kinds = set(dtypes)
    if len(kinds) > 1:  # Widest first, so that every tensor is aligned.
        order = sorted(range(len(names)), key=[-dtype.itemsize for dtype in dtypes].__getitem__)
        names, arrays, dtypes = ([each[at] for at in order] for each in (names, arrays, dtypes))
    header = write_header([Section("", names, dtypes, list(map(_SHAPE, arrays)))], metadata)
    if set(map(type, arrays)) != {np.ndarray} or not all(dtype.isnative for dtype in kinds):
        arrays = list(map(_stored, arrays))
    return [memoryview(header), *_pieces(arrays)]


def dump_blocks(
    blocks: Iterable[Block], metadata: Mapping[str, str] | None = None
) -> list[memoryview]:
    """`dump` for tensors that already lie in flat arrays, whose memory the pieces share."""
    ordered = sorted(blocks, key=lambda block: -block.values.itemsize)
    sections = [
        Section(prefix, names, [values.dtype] * len(names), shapes)
        for prefix, names, shapes, values in ordered
    ]
    pieces = [as_bytes(_stored(block.values)) for block in ordered]
    return [memoryview(write_header(sections, metadata)), *pieces]


def blocks_of(packed: Packed, prefix: str = "") -> list[Block]:
    """The packed values, and the indices of any sparse rows."""
    selection, values = packed
    blocks = [Block(prefix, selection.names, selection.shapes, values)]
    if rows := sorted(selection.rows.items()):
        names = [selection.layout.names[tensor] for tensor, _ in rows]
        indices = [indices for _, indices in rows]
        shapes = list(map(_SHAPE, indices))
        blocks.insert(0, Block(INDICES + prefix, names, shapes, np.concatenate(indices)))
    return blocks


def header_size(file: bytes | memoryview) -> int:
    return int.from_bytes(file[:8], "little")


def load(file: bytes | memoryview) -> tuple[dict[str, Array], dict[str, str]]:
    """Views of `file` by name, and its metadata."""
    table, metadata = load_table(file)
    return table.to_dict(), metadata


def load_table(file: bytes | memoryview) -> tuple[TensorTable, dict[str, str]]:
    """`load`, for a reader that may not need a view of each tensor."""
    data_start = 8 + checked_header_size(bytes(file[:8]), len(file))
    header = read_header(bytes(file[8:data_start]))
    return table_of(header, memoryview(file)[data_start:]), header.metadata


def checked_header_size(start: bytes, file_size: int | None) -> int:
    """The length of the header, from the first 8 bytes of a file whose size may not be known."""
    size = header_size(start)
    if len(start) == 8 and 8 + size <= min(file_size or MAX_HEADER_BYTES, MAX_HEADER_BYTES):
        return size
    if advice := other_format(start):
        raise Refused(f"This is not a safetensors file. {advice}")
    raise broken("it is truncated, or does not start with its header's length", CURL_HINT)


def check_data_size(header: Header, data_size: int) -> None:
    if (end := header.data_size) != data_size:
        cause = "is truncated" if end > data_size else "is too long"
        raise broken(
            f"it {cause}: the header describes {end} bytes of data, not {data_size}",
            CURL_HINT * (end > data_size),
        )


def table_of(header: Header, data: memoryview) -> TensorTable:
    """The tensors in `data`, which is all that follows the header."""
    check_data_size(header, len(data))
    return TensorTable(header.columns, np.frombuffer(data, np.uint8))


def is_whole(file: BinaryIO) -> bool:
    """Whether a file is as long as its header says. It reads only the header."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    data_start = 8 + header_size(file.read(8))
    if data_start > size:
        return False
    return data_start + read_header(file.read(data_start - 8)).data_size == size


def with_rows(arrays: Mapping[str, Array]) -> dict[str, Array | Rows]:
    """Pair each `__indices__.<name>` with the rows in `<name>`."""
    tensors: dict[str, Array | Rows] = dict(arrays.items())
    for key in [key for key in arrays if key.startswith(INDICES)]:
        name = key.removeprefix(INDICES)
        if name not in arrays or name.startswith(INDICES):
            raise broken(f"{quoted(key)} comes without its rows in {quoted(name)}")
        del tensors[key]
        tensors[name] = Rows(arrays[key], arrays[name])
    return tensors


def _entries_of(name: str, tensor: Array | Rows) -> list[tuple[str, Array]]:
    if isinstance(tensor, Rows):
        return [(INDICES + name, tensor.indices), (name, tensor.values)]
    return [(name, tensor)]


def _stored(array: Array) -> Array:
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")


def _pieces(arrays: list[Any]) -> list[memoryview]:
    """Each large array's own memory, and a copy of each run of small ones."""
    pieces, start = [], 0
    large = [at for at, nbytes in enumerate(map(_NBYTES, arrays)) if nbytes >= _SMALLEST_SHARED]
    for stop in (*large, len(arrays)):
        if run := arrays[start:stop]:
            try:
                pieces.append(memoryview(b"".join(run)))
            except TypeError:  # One of them is not contiguous.
                pieces.append(memoryview(b"".join(map(np.ndarray.tobytes, run))))
        pieces += map(as_bytes, map(np.ascontiguousarray, arrays[stop : stop + 1]))
        start = stop + 1
    return pieces

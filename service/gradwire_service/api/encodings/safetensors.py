"""Tensors as a safetensors file. Other fields travel in the query string, and as headers."""

import re
from collections.abc import Collection, Mapping
from typing import Any, cast

from gradwire.protocol import media, packing, safetensors, slice_files
from gradwire.protocol.layout import Array, Packed, Rows, Selection
from gradwire.protocol.slices import Slice
from gradwire.protocol.tensor_table import TensorTable
from gradwire_service.api.call import JSON_GROWTH, Call
from gradwire_service.api.replies import Reply
from gradwire_service.sessions import Setup, Vector, offload, take_extras, whole

_SPECIAL = "__"  # How the names of extras and of indices start.
_HISTORY = re.compile(rb'"history": ?"[A-Za-z0-9+/=]*')


async def read_file(call: Call) -> memoryview:
    return with_header_checked(call, await call.whole_body("max_body_bytes", 1))


def with_header_checked(call: Call, file: memoryview) -> memoryview:
    if (header := safetensors.header_size(file)) < len(file):
        call.limits.check("max_json_bytes", header, "The file's header")
        # A checkpoint's history is one long string, which parsing copies and does not enlarge.
        found = _HISTORY.search(file[: 8 + header])
        text = found.end() - found.start() if found else 0
        call.reserve(JSON_GROWTH * (header - text) + 3 * text)
    return file


async def read_step(call: Call) -> tuple[Mapping[str, Array | Rows], dict[str, Array]]:
    """The gradient's tensors, and its extras."""
    if not (table := await _read_entries(call)).has_prefix(_SPECIAL):
        return table, {}
    extras = take_extras(entries := table.to_dict())
    return safetensors.with_rows(entries), extras


async def read_params(call: Call, setup: Setup) -> Packed:
    table = await _read_entries(call)
    names, dtypes, _, _ = table.columns
    # A creation from this same file left out its integers and booleans.
    counters = {name for name, dtype in zip(names, dtypes, strict=True) if dtype.kind in "iub"}
    if counters and not table.has_prefix(safetensors.INDICES):
        table = table.only((set(names) - counters) | setup.layout.index.keys())
    named = safetensors.with_rows(table) if table.has_prefix(_SPECIAL) else table
    return await offload(setup.layout.nbytes, whole, setup.layout, named, "params")


def make_room(call: Call, setup: Setup, selection: Selection, or_params: bool) -> None:
    """The file is sent from the tensors' own memory."""


def hold_reply(call: Call, vector: Vector, refusable: bool) -> None:
    values, coded = vector.packed.values, vector.coded.data.nbytes if vector.coded else 0
    call.hold_reply(values.nbytes + coded, values, refusable)


async def write(
    kind: str, vector: Vector, fields: Mapping[str, Any], flat: Collection[str] = ()
) -> Reply:
    pieces = safetensors.dump_blocks(safetensors.blocks_of(vector.packed))
    return Reply(200, media.SAFETENSORS, pieces, media.to_headers({"body": kind, **fields}))


async def read_slice(call: Call, tensors: Selection) -> Packed:
    """A slice of a gradient that has these pieces, of which some may be sparse."""
    layout, entries = cast(Slice, tensors.layout), await _read_entries(call)
    call.reserve(nbytes := 8 * packing.count_values(entries))
    return await offload(nbytes, slice_files.load, layout, layout.widened(tensors), entries)


def write_slice(vector: Vector, fields: Mapping[str, Any]) -> Reply:
    pieces = slice_files.dump(cast(Slice, vector.packed.selection.layout), vector.packed)
    return Reply(200, media.SAFETENSORS, pieces, media.to_headers(fields))


async def _read_entries(call: Call) -> TensorTable:
    file = await read_file(call)
    return (await offload(64 * safetensors.header_size(file), safetensors.load_table, file))[0]

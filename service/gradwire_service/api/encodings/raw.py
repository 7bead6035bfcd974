"""Tensors as bare values, end to end in the layout's order. Other fields travel as headers."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from gradwire.protocol import media
from gradwire.protocol.layout import Packed, Selection
from gradwire_service.api.call import Call
from gradwire_service.api.replies import Headers, Reply
from gradwire_service.sessions import (
    PartPreview,
    RawForm,
    Setup,
    Vector,
    arithmetic,
    offload,
    require_finite,
)


def form_of(setup: Setup, skip: str, exact: str) -> RawForm:
    setup.require_order("A raw body")
    return setup.wiring.raw_form(skip, exact)


def as_asked(deltas: Vector, exact: str) -> Vector:
    """A caller that lists nothing as `exact` may not know that form, so it gets plain values."""
    return deltas if exact or deltas.exact is None else Vector(deltas.packed)


async def read_params(call: Call, setup: Setup) -> Packed:
    setup.require_order("A raw body")
    vector = Vector.blank(setup.layout.everything)
    call.expect(setup.layout.size, setup.layout.nbytes, setup.dtype_name)
    await call.read(vector.raw())
    await offload(setup.layout.nbytes, require_finite, vector.packed, "params")
    return vector.packed


def make_room(call: Call, setup: Setup, selection: Selection, or_params: bool) -> None:
    setup.require_order("A raw body")
    if selection.rows:
        call.reserve(_with_whole_tensors(selection).size * setup.layout.dtype.itemsize)


def hold_reply(call: Call, vector: Vector, refusable: bool) -> None:
    selection, values = vector.packed
    size, coded = (
        _with_whole_tensors(selection).size,
        vector.coded.data.nbytes if vector.coded else 0,
    )
    # A round's workers are all sent the same array, unless it has to be filled out.
    call.hold_reply(size * values.itemsize + coded, None if selection.rows else values, refusable)


async def write(
    kind: str, vector: Vector, fields: Mapping[str, Any], flat: Collection[str] = ()
) -> Reply:
    if (selection := vector.packed.selection).rows:
        zeros = arithmetic.zeros(_with_whole_tensors(selection))
        vector = Vector(arithmetic.scatter(vector.packed, zeros))
    return Reply(200, media.RAW, [vector.raw()], _headers(vector, {"body": kind, **fields}))


def write_part(part: PartPreview | None, exact: str) -> Reply:
    """A part's preview. It goes down while the next part comes up, so nothing waits for it."""
    if part is None:
        return Reply(204)
    vector = as_asked(part.vector, exact)
    # Copied, since a view that a dead worker never reads would keep all the deltas in memory.
    data = arithmetic.copy(np.frombuffer(vector.raw(part.start, part.stop), np.uint8)).data
    return Reply(200, media.RAW, [data], _headers(vector, {"basis": part.basis}), is_awaited=False)


def _with_whole_tensors(selection: Selection) -> Selection:
    """A raw body has no way to say which rows it holds."""
    return Selection(selection.layout, selection.tensors) if selection.rows else selection


def _headers(vector: Vector, fields: dict[str, Any]) -> Headers:
    if not (selection := vector.packed.selection).is_everything:
        fields["skip"] = media.to_skip(selection)
    if vector.coded:
        fields["wire"] = vector.coded.coding.codec.label
    if vector.exact is not None:
        fields["exact"] = media.to_places(vector.exact)
    return media.to_headers(fields)

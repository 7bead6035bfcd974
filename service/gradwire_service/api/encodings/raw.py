"""Tensors as bare values, end to end in the layout's order. Other fields travel as headers."""

from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from gradwire.protocol import media
from gradwire.protocol.layout import Packed, Selection
from gradwire_service.api.call import Call
from gradwire_service.api.replies import Headers, Reply, Streamed
from gradwire_service.sessions import (
    PartPreview,
    RawForm,
    Setup,
    Vector,
    arithmetic,
    offload,
    require_finite,
    whole_form,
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


def write_outline(kind: str, vector: Vector, fields: Mapping[str, Any]) -> Reply:
    """For a caller that takes the values from each slice."""
    form = Vector(vector.packed)
    return Reply(200, media.RAW, (), _headers(form, {"body": "slices", "of": kind, **fields}))


def write_part(part: PartPreview | None, exact: str) -> Reply:
    """A part's preview. It goes down while the next part comes up, so nothing waits for it."""
    if part is None:
        return Reply(204)
    vector = as_asked(part.vector, exact)
    data, headers = _copy_of(vector, part), _headers(vector, {"basis": part.basis})
    return Reply(200, media.RAW, [data], headers, is_awaited=False)


def write_parts(
    first: PartPreview, rest: AsyncIterator[PartPreview | None], starts: Sequence[int], exact: str
) -> Reply:
    """Each part as soon as it is known, and then each one's basis. `starts` ends with a stop.

    A part that is not to be had in the first one's form is zeros, and its basis is spaces.
    """
    vector = as_asked(first.vector, exact)
    sizes = [len(vector.raw(start, stop)) for start, stop in pairwise(starts)]
    form, data, basis = _headers(vector, {}), _copy_of(vector, first), first.basis

    async def body() -> AsyncIterator[bytes | memoryview]:
        bases = [basis]
        yield data
        for size in sizes[1:]:
            part = await anext(rest)
            own = part and as_asked(part.vector, exact)
            if part and own and (part.basis == basis or _headers(own, {}) == form):
                bases.append(part.basis)
                yield _copy_of(own, part)
            else:
                bases.append(" " * media.BASIS_BYTES)
                yield bytes(size)
        yield "".join(bases).encode()

    return Streamed(media.RAW, sum(sizes) + media.BASIS_BYTES * len(sizes), body(), list(form))


def _copy_of(vector: Vector, part: PartPreview) -> memoryview:
    """A view that a dead worker never reads would keep all the deltas in memory."""
    return arithmetic.copy(np.frombuffer(vector.raw(part.start, part.stop), np.uint8)).data


def _with_whole_tensors(selection: Selection) -> Selection:
    """A raw body has no way to say which rows it holds."""
    return Selection(selection.layout, selection.tensors) if selection.rows else selection


def _headers(vector: Vector, fields: dict[str, Any]) -> Headers:
    """A slice's are those of the whole vector."""
    vector = whole_form(vector)
    if not (selection := vector.packed.selection).is_everything:
        fields["skip"] = media.to_skip(selection)
    if vector.coded:
        fields["wire"] = vector.coded.coding.codec.label
    if vector.exact is not None:
        fields["exact"] = media.to_places(vector.exact)
    return media.to_headers(fields)

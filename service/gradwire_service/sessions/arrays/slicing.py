"""From a vector of the whole layout to its slices' vectors, and back."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from gradwire.protocol import buffers
from gradwire.protocol.coding import Coding, carried_span
from gradwire.protocol.layout import Array, Packed, Selection
from gradwire.protocol.slice_files import joined_rows
from gradwire.protocol.slices import Slice
from gradwire_service.sessions.arrays.vectors import Coded, Vector


def cut(vector: Vector, layout: Slice) -> Vector:
    """What one slice has of it. The two share their memory."""
    whole, values = vector.packed
    packed = Packed(layout.narrowed(whole), values[slice(*layout.span_in(whole))])
    if (coded := vector.coded) is None:
        return Vector(packed)
    coding = Coding(coded.coding.codec, packed.selection, layout.narrowed_mask(vector.exact))
    return Vector(packed, {}, Coded(coding, _bytes_of(coded, layout)))


def joined(vectors: Sequence[Vector]) -> Vector:
    """The inverse of `cut`, given all the slices in order."""
    first, whole = vectors[0], whole_form(vectors[0])
    selection = whole.packed.selection
    if first.packed.selection.rows:
        rows = [_layout_of(each).whole_rows(each.packed.selection) for each in vectors]
        selection = Selection(selection.layout, selection.tensors, joined_rows(rows))
    values = buffers.empty(selection.size, selection.layout.dtype)
    np.concatenate([vector.packed.values for vector in vectors], out=values)
    if whole.coded is None:
        return Vector(Packed(selection, values))
    coded = Coded(whole.coded.coding, buffers.empty(whole.coded.coding.nbytes))
    for vector in vectors:
        _bytes_of(coded, _layout_of(vector))[:] = vector.raw()
    return Vector(Packed(selection, values), {}, coded)


def whole_form(vector: Vector) -> Vector:
    """An `outline` of the vector that this one is a slice of, or else this one."""
    if not isinstance(layout := vector.packed.selection.layout, Slice):
        return vector
    selection, exact = layout.widened(vector.packed.selection), layout.widened_mask(vector.exact)
    return outline(selection, vector.coded and Coding(vector.coded.coding.codec, selection, exact))


def outline(selection: Selection, coding: Coding | None = None) -> Vector:
    """Stands for a vector whose values are elsewhere. It has its tensors and its lossy form."""
    nothing = np.empty(0, selection.layout.dtype)
    return Vector(Packed(selection, nothing), {}, Coded(coding, nothing) if coding else None)


def _layout_of(vector: Vector) -> Slice:
    return cast(Slice, vector.packed.selection.layout)


def _bytes_of(coded: Coded, layout: Slice) -> Array:
    whole = coded.coding.selection
    return coded.span(*carried_span(coded.coding.codec, *layout.span_in(whole), whole.size))

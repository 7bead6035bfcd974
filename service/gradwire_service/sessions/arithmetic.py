"""Sums and copies of packed vectors that may cover different tensors and rows."""

from collections.abc import Iterator, Sequence
from functools import reduce
from types import EllipsisType

import numpy as np

from gradwire.protocol import buffers
from gradwire.protocol.layout import Array, Indices, Packed, Selection
from gradwire.protocol.wire import Wire
from gradwire_service.sessions.vectors import Coded, Vector


def weighted_sum(terms: Sequence[tuple[Vector, float]]) -> Vector:
    """Summed in the order given. What a term does not cover counts as zero."""
    if len(terms) == 1 and terms[0][1] == 1:
        return terms[0][0]
    total = zeros(_union([gradient.packed.selection for gradient, _ in terms]))
    scratch = buffers.empty(total.selection.size, total.values.dtype)
    with np.errstate(all="ignore"):  # The caller looks for what is not finite.
        for ((selection, values), *_), factor in terms:
            scaled = np.multiply(values, factor, out=scratch[: len(values)])
            for part, whole, place in _overlay(Packed(selection, scaled), total):
                whole[place] += part
        hessians = [g.hessian * factor for g, factor in terms if g.hessian is not None]
        return Vector(total, reduce(np.add, hessians) if len(hessians) == len(terms) else None)


def zeros(selection: Selection) -> Packed:
    values = buffers.empty(selection.size, selection.layout.dtype)
    values.fill(0)
    return Packed(selection, values)


def lazy_zeros(selection: Selection, wire: Wire | None) -> Vector:
    """Zeros that will only be read, and so take no memory."""
    coded = Coded(wire, np.zeros(wire.nbytes(selection.size), np.uint8)) if wire else None
    return Vector(Packed(selection, np.zeros(selection.size, selection.layout.dtype)), None, coded)


def copy(array: Array) -> Array:
    duplicate = buffers.empty(array.size, array.dtype).reshape(array.shape)
    duplicate[...] = array
    return duplicate


def gather(whole: Packed, selection: Selection) -> Packed:
    gathered = Packed(selection, buffers.empty(selection.size, whole.values.dtype))
    for part, source, place in _overlay(gathered, whole):
        part[...] = source[place]
    return gathered


def scatter(packed: Packed, whole: Packed) -> Packed:
    for part, target, place in _overlay(packed, whole):
        target[place] = part
    return whole


def _union(selections: Sequence[Selection]) -> Selection:
    first = selections[0]
    if all(first.same_as(selection) for selection in selections):
        return first
    whole = {t for s in selections for t in s.tensors.tolist() if t not in s.rows}
    rows = {
        tensor: np.unique(np.concatenate([s.rows[tensor] for s in selections if tensor in s.rows]))
        for tensor in {tensor for selection in selections for tensor in selection.rows} - whole
    }
    return Selection(first.layout, np.array(sorted(whole | rows.keys()), np.int64), rows)


def _overlay(part: Packed, whole: Packed) -> Iterator[tuple[Array, Array, Indices | EllipsisType]]:
    """Each tensor of `part`, that tensor in `whole`, and where the first lies in the second."""
    if part.selection.same_as(whole.selection):
        yield part.values, whole.values, ...
        return
    wholes = dict(whole.selection.split(whole.values))
    for tensor, view in part.selection.split(part.values):
        rows, among = part.selection.rows.get(tensor), whole.selection.rows.get(tensor)
        place = ... if rows is None else rows if among is None else among.searchsorted(rows)
        yield view, wholes[tensor], place

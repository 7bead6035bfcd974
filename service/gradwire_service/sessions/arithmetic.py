"""Sums and copies of packed vectors that may cover different tensors and rows."""

from collections.abc import Iterator, Sequence
from functools import reduce
from types import EllipsisType
from typing import NamedTuple

import numpy as np

from gradwire.protocol import buffers
from gradwire.protocol.codecs import Codec
from gradwire.protocol.layout import Array, Indices, Packed, Selection
from gradwire_service.sessions.vectors import Coded, Vector


class Term(NamedTuple):
    vector: Vector
    weight: float
    scale: float = 1.0
    """Shortens the step, so it acts on the gradient and not on its Hessian."""


def weighted_sum(terms: Sequence[Term], divisor: float = 1.0) -> Vector:
    """Summed in the order given. What a term does not cover counts as zero."""
    factors = [weight * scale / divisor for _, weight, scale in terms]
    if factors == [1] and (terms[0].scale == 1 or terms[0].vector.hessian is None):
        return terms[0].vector
    total = zeros(_union([term.vector.packed.selection for term in terms]))
    scratch = buffers.empty(total.selection.size, total.values.dtype)
    with np.errstate(all="ignore"):  # The caller looks for what is not finite.
        for term, factor in zip(terms, factors, strict=True):
            selection, values = term.vector.packed
            scaled = np.multiply(values, factor, out=scratch[: len(values)])
            for part, whole, place in _overlay(Packed(selection, scaled), total):
                whole[place] += part
        if any(term.vector.hessian is None for term in terms):
            return Vector(total)
        hessians = (
            np.multiply(v.hessian, w / divisor) for v, w, _ in terms if v.hessian is not None
        )
        return Vector(total, reduce(np.add, hessians))


def zeros(selection: Selection) -> Packed:
    values = buffers.empty(selection.size, selection.layout.dtype)
    values.fill(0)
    return Packed(selection, values)


def lazy_zeros(selection: Selection, wire: Codec | None) -> Vector:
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

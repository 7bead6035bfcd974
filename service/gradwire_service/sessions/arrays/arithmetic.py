"""Sums and copies of packed vectors that may cover different tensors and rows."""

from collections.abc import Iterator, Sequence
from functools import reduce
from types import EllipsisType
from typing import NamedTuple

import numpy as np

from gradwire.protocol import buffers
from gradwire.protocol.layout import Array, Indices, Packed, Selection
from gradwire_service.sessions.arrays.vectors import Vector


class Term(NamedTuple):
    vector: Vector
    weight: float
    scale: float = 1.0
    """Shortens the step, so it acts on the gradient and not on its extras."""


def weighted_sum(terms: Sequence[Term], divisor: float = 1.0) -> Vector:
    """Summed in the order given. What a term does not cover counts as zero."""
    factors = [weight * scale / divisor for _, weight, scale in terms]
    if factors == [1] and (terms[0].scale == 1 or not terms[0].vector.extras):
        return terms[0].vector
    total = zeros(union([term.vector for term in terms]))
    scratch = buffers.empty(total.selection.size, total.values.dtype)
    with np.errstate(all="ignore"):  # The caller looks for what is not finite.
        for term, factor in zip(terms, factors, strict=True):
            selection, values = term.vector.packed
            scaled = np.multiply(values, factor, out=scratch[: len(values)])
            for part, whole, place in _overlay(Packed(selection, scaled), total):
                whole[place] += part
        extras = {
            name: reduce(np.add, (v.extras[name] * (w / divisor) for v, w, _ in terms))
            for name in terms[0].vector.extras
            if all(name in term.vector.extras for term in terms)
        }
    return Vector(total, extras)


def as_matrix(vectors: Sequence[Vector], selection: Selection) -> Array:
    """A row for each vector, over a selection that covers them all."""
    matrix = np.zeros((len(vectors), selection.size), selection.layout.dtype)
    for vector, row in zip(vectors, matrix, strict=True):
        scatter(vector.packed, Packed(selection, row))
    return matrix


def zeros(selection: Selection) -> Packed:
    values = buffers.empty(selection.size, selection.layout.dtype)
    values.fill(0)
    return Packed(selection, values)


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


def union(vectors: Sequence[Vector]) -> Selection:
    selections = [vector.packed.selection for vector in vectors]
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

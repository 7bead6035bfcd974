"""Sums and copies of packed vectors that may cover different tensors and rows."""

from collections.abc import Iterator, Sequence
from functools import reduce
from types import EllipsisType
from typing import NamedTuple

import numpy as np

from gradwire.protocol import buffers
from gradwire.protocol.layout import Array, Indices, Packed, Selection
from gradwire.protocol.spans import Spans
from gradwire_service.sessions.arrays.vectors import Vector

_SLAB = 1 << 15  # So many values of a sum stay in cache while its terms are added.


class Term(NamedTuple):
    vector: Vector
    weight: float
    scale: float = 1.0
    """Shortens the step, so it acts on the gradient and not on its extras."""

    def factor(self, divisor: float) -> float:
        return self.weight * self.scale / divisor


class DenseSum:
    """The weighted sum of vectors that cover the same values, made a stretch at a time."""

    def __init__(self, terms: Sequence[Term], divisor: float) -> None:
        self._terms = [(term.vector.packed.values, term.factor(divisor)) for term in terms]
        self._done, first = Spans(), terms[0].vector
        if [factor for _, factor in self._terms] == [1]:
            self.vector = first
            self._done.add(0, first.packed.selection.size)
        else:
            self.vector = Vector.blank(first.packed.selection)

    def work_out(self, start: int, stop: int) -> None:
        total = self.vector.packed.values
        with np.errstate(all="ignore"):  # The caller looks for what is not finite.
            for begin, end in self._done.missing(start, stop):
                for first in range(begin, end, _SLAB):
                    slab = slice(first, min(first + _SLAB, end))
                    total[slab] = 0
                    for values, factor in self._terms:
                        total[slab] += values[slab] * factor
        self._done.add(start, stop)

    def finish(self) -> Vector:
        self.work_out(0, self.vector.packed.selection.size)
        return self.vector


def weighted_sum(terms: Sequence[Term], divisor: float = 1.0) -> Vector:
    """Summed in the order given. What a term does not cover counts as zero."""
    first, vectors = terms[0], [term.vector for term in terms]
    is_unchanged = first.factor(divisor) == 1 and (first.scale == 1 or not first.vector.extras)
    if len(terms) == 1 and is_unchanged:
        return first.vector
    selection = union(vectors)
    with np.errstate(all="ignore"):
        if all(selection.same_as(vector.packed.selection) for vector in vectors):
            total = DenseSum(terms, divisor).finish().packed
        else:
            total = zeros(selection)
            for term in terms:
                for part, whole, place in _overlay(term.vector.packed, total):
                    whole[place] += part * term.factor(divisor)
        extras = {
            name: reduce(np.add, (v.extras[name] * (w / divisor) for v, w, _ in terms))
            for name in first.vector.extras
            if all(name in vector.extras for vector in vectors)
        }
    return Vector(total, extras)


def as_matrix(vectors: Sequence[Vector], selection: Selection) -> Array:
    """A row for each vector, over a selection that covers them all."""
    matrix = np.empty((len(vectors), selection.size), selection.layout.dtype)
    for vector, row in zip(vectors, matrix, strict=True):
        row[...] = widened(vector.packed, selection).values
    return matrix


def widened(packed: Packed, selection: Selection) -> Packed:
    """Over a selection that covers its own, with zeros in the rest. It copies only if it must."""
    return packed if packed.selection.same_as(selection) else scatter(packed, zeros(selection))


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

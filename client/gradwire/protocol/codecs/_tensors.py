"""The body of a `TensorCodec`: tensors end to end, each either coded or as plain values."""

from collections import defaultdict
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gradwire.protocol.codecs._base import TensorCodec, feed_back
from gradwire.protocol.layout import Array, Indices, Selection, Shape
from gradwire.protocol.recent import Recent

_STACK = 1 << 16  # The most values in a stack of several tensors, which is a copy.
_FORMS_KEPT = 4  # For each selection: two directions, each with and without exact tensors.


class _Places(NamedTuple):
    """Ranges of one length in a flat array."""

    starts: Indices
    length: int

    def take(self, flat: Array) -> Array:
        """The ranges as the rows of a matrix, which is a view if there is only one."""
        if len(self.starts) == 1:
            return flat[self.starts[0] :][None, : self.length]
        rows: Array = self._every_range(flat)[self.starts]
        return rows

    def blank(self, flat: Array) -> Array:
        """A matrix to fill and then `put`."""
        if len(self.starts) == 1:
            return self.take(flat)
        return np.empty((len(self.starts), self.length), flat.dtype)

    def put(self, flat: Array, rows: Array) -> None:
        if len(self.starts) > 1:
            self._every_range(flat)[self.starts] = rows

    def _every_range(self, flat: Array) -> Array:
        return as_strided(flat, (len(flat) - self.length + 1, self.length), flat.strides * 2)


class _Group(NamedTuple):
    is_exact: bool
    shape: Shape


class _Stack(NamedTuple):
    """Tensors that are coded in one call."""

    shape: Shape | None
    """The shape of each, or None if they travel plain."""
    values: _Places
    coded: _Places


class Tensors:
    """Groups a selection's tensors by shape, so that many small ones cost few calls."""

    def __init__(self, codec: TensorCodec, selection: Selection, exact: Array | None) -> None:
        self._codec = codec
        self._dtype = selection.layout.dtype
        self._size = selection.size
        groups = _grouped(selection, exact)
        lengths = selection.sizes * self._dtype.itemsize
        is_coded = dict.fromkeys(groups, False)
        for group, places in groups.items():
            nbytes = None if group.is_exact else codec.tensor_nbytes(group.shape)
            if nbytes is not None and nbytes < lengths[places[0]]:
                is_coded[group], lengths[places] = True, nbytes
        offsets = np.cumsum(lengths) - lengths
        self._nbytes, self._starts, self._offsets = int(lengths.sum()), selection.starts, offsets
        self._stacks = []
        for group, places in groups.items():
            size, length = int(selection.sizes[places[0]]), int(lengths[places[0]])
            if size == 0:
                continue
            count = max(_STACK // size, 1)
            for first in range(0, len(places), count):
                some = places[first : first + count]
                values, coded = (
                    _Places(selection.starts[some], size),
                    _Places(offsets[some], length),
                )
                self._stacks.append(_Stack(group.shape if is_coded[group] else None, values, coded))

    def offset(self, position: int) -> int:
        if position == self._size:
            return self._nbytes
        place = self._starts.searchsorted(position, "right") - 1
        if self._starts[place] != position:
            raise ValueError(f"A body in {self._codec.name} cannot be cut at value {position}.")
        return int(self._offsets[place])

    def decode(self, coded: Array, values: Array, start: int = 0) -> None:
        self._check_whole(values, start)
        with np.errstate(all="ignore"):
            for stack in self._stacks:
                rows, tensors = stack.coded.take(coded), stack.values.blank(values)
                if stack.shape is None:
                    tensors[...] = rows.view(self._dtype)
                else:
                    self._codec.decode_tensors(rows, tensors.reshape(-1, *stack.shape))
                stack.values.put(values, tensors)

    def encode(self, values: Array, coded: Array) -> None:
        for stack in self._stacks:
            tensors, rows = stack.values.take(values), stack.coded.blank(coded)
            if stack.shape is None:
                rows.view(self._dtype)[...] = tensors
            else:
                self._codec.encode_tensors(tensors.reshape(-1, *stack.shape), rows)
            stack.coded.put(coded, rows)

    def encode_with_feedback(
        self,
        values: Array,
        coded: Array,
        start: int,
        error: Array | None,
        new_error: Array,
        rounded: Array,
    ) -> None:
        self._check_whole(values, start)
        feed_back(self, values, coded, error, new_error, rounded)

    def _check_whole(self, values: Array, start: int) -> None:
        if start or len(values) != self._size:
            raise ValueError(f"A body in {self._codec.name} can only be coded whole.")


def _grouped(selection: Selection, exact: Array | None) -> dict[_Group, list[int]]:
    """The places in the selection of the tensors of each group."""
    shapes, tensors = selection.layout.shapes, selection.tensors
    are_exact = [False] * len(tensors) if exact is None else exact[tensors].tolist()
    groups = defaultdict(list)
    for place, (tensor, is_exact) in enumerate(zip(tensors.tolist(), are_exact, strict=True)):
        shape = shapes[tensor]
        if tensor in selection.rows:
            shape = (len(selection.rows[tensor]), *shape[1:])
        groups[is_exact, shape].append(place)
    return {_Group(*key): places for key, places in groups.items()}


_forms: WeakKeyDictionary[Selection, Recent[Tensors]] = WeakKeyDictionary()


def tensor_form(codec: TensorCodec, selection: Selection, exact: Array | None) -> Tensors:
    """The form of a body. The latest are kept with the selection, as most steps share one."""
    known = _forms.setdefault(selection, Recent(_FORMS_KEPT, most_bytes=0))
    key = codec, None if exact is None else exact.tobytes()
    if (form := known.get(key)) is None:
        known.put(key, form := Tensors(codec, selection, exact), nbytes=0)  # Only the count bounds.
    return form

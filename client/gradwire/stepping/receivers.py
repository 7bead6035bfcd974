"""Where a reply's tensors go: into the caller's arrays, or into new ones for it to keep."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, repeat
from typing import Any, Protocol

import numpy as np
from numpy.lib.array_utils import byte_bounds

from gradwire.protocol import buffers
from gradwire.protocol.errors import Invalid, quoted
from gradwire.protocol.layout import Array, Layout, Packed, Rows, Selection
from gradwire.trees import Tree, is_float


class Receiver(Protocol):
    """The destination of a reply's deltas or parameters."""

    def delta_buffer(self, selection: Selection) -> Array:
        """Memory into which the deltas of these tensors can be received."""

    def writes(self, packed: Packed, replace: bool) -> Iterable[Any]:
        """An iterable that adds `packed` to the caller's arrays, or `replace`s them with it.

        Iterating over it must run no Python code. Python handles Ctrl-C only between its own
        instructions, so the arrays then get all of the change or none.
        """


class InPlace:
    """A `Receiver` that changes the caller's own arrays.

    The constructor checks them once. After that, `holds` recognizes them by identity.
    """

    def __init__(self, layout: Layout, leaves: Sequence[Any], exact: bool = True) -> None:
        """With `exact=False`, the arrays may have any float type, and can only be loaded into."""
        self._layout = layout
        self._arrays = list(leaves)
        self._deltas = np.empty(layout.size, layout.dtype)  # Takes memory only once it is used.
        for name, shape, leaf in zip(layout.names, layout.shapes, leaves, strict=True):
            if fault := _why_not_writable(leaf, shape, layout.dtype if exact else None):
                raise Invalid(f"The parameter {quoted(name)} cannot be changed in place: {fault}.")
        if exact:
            self._refuse_overlaps()

    def holds(self, leaves: Sequence[Any]) -> bool:
        return all(map(operator.is_, leaves, self._arrays)) and all(map(_is_writable, leaves))

    def values(self) -> Iterator[Array]:
        """Each array as the service would hold it: row-major, and in the session's dtype."""
        return (np.asarray(array, self._layout.dtype, order="C") for array in self._arrays)

    def equals(self, flat: Array) -> bool:
        return all(map(np.array_equal, self._arrays, self._layout.split(flat).values()))

    def delta_buffer(self, selection: Selection) -> Array:
        return self._deltas if selection.is_everything else self._deltas[: selection.size]

    def writes(self, packed: Packed, replace: bool) -> Iterable[Any]:
        selection, values = packed
        if values is self._deltas:
            return _dense_writes(self._arrays, self._delta_views, replace)
        views = dict(selection.split(values))
        sparse = [self._arrays[tensor] for tensor in selection.rows]
        rows = [self._arrays[t][indices] + views.pop(t) for t, indices in selection.rows.items()]
        dense = [self._arrays[tensor] for tensor in views]
        return chain(
            map(operator.setitem, sparse, selection.rows.values(), rows),
            _dense_writes(dense, views.values(), replace),
        )

    @cached_property
    def _delta_views(self) -> list[Array]:
        return list(self._layout.split(self._deltas).values())

    def _refuse_overlaps(self) -> None:
        """Refuse tied arrays: each would get the other's delta too, unlike the service's copies."""
        open_spans: list[tuple[int, int]] = []
        spans = [(*byte_bounds(array), t) for t, array in enumerate(self._arrays) if array.size]
        for start, stop, tensor in sorted(spans):
            open_spans = [(end, other) for end, other in open_spans if end > start]
            for _, other in open_spans:
                if np.shares_memory(self._arrays[other], self._arrays[tensor]):
                    first, second = (quoted(self._layout.names[t]) for t in (other, tensor))
                    raise Invalid(
                        f"The parameters {first} and {second} share memory. "
                        "List a tied tensor once, with the sum of its gradients."
                    )
            open_spans.append((stop, tensor))


class NewArrays:
    """A `Receiver` that builds a tree of new arrays, which the caller may keep.

    A skipped tensor's delta is zeros.
    """

    def __init__(
        self, layout: Layout, build: Callable[[list[Any], bool], Tree], given: Sequence[Any] = ()
    ) -> None:
        """`build` makes the tree from the tensors and a flag that says if they are parameters.

        `given` has the caller's gradients. Sparse rows are returned as a dict if they were given as
        one.
        """
        self._layout = layout
        self._build = build
        self._given = given
        self.tree: Tree = None
        self.error: Exception | None = None
        """The error that `step` must raise, if `tree` holds parameters in place of deltas."""

    def give_zeros(self) -> None:
        nothing = Selection(self._layout, np.empty(0, np.int64))
        self.writes(Packed(nothing, self.delta_buffer(nothing)), False)

    def delta_buffer(self, selection: Selection) -> Array:
        return buffers.empty(selection.size, self._layout.dtype)

    def writes(self, packed: Packed, replace: bool) -> Iterable[Any]:
        views: dict[int, Any] = dict(packed.selection.split(packed.values))
        for tensor, indices in packed.selection.rows.items():
            rows = Rows(indices, views[tensor])
            views[tensor] = rows._asdict() if isinstance(self._given[tensor], Mapping) else rows
        self.tree = self._build(
            [
                views[tensor] if tensor in views else np.zeros(shape, self._layout.dtype)
                for tensor, shape in enumerate(self._layout.shapes)
            ],
            replace,
        )
        return ()


_is_writable = operator.attrgetter("flags.writeable")


def _dense_writes(arrays: list[Array], values: Iterable[Array], replace: bool) -> Iterable[Any]:
    if replace:
        return map(operator.setitem, arrays, repeat(...), values)  # type: ignore[arg-type]
    return map(operator.iadd, arrays, values)


def _why_not_writable(leaf: Any, shape: tuple[int, ...], dtype: np.dtype[Any] | None) -> str | None:
    if leaf is None:
        return "it is missing"
    if not isinstance(leaf, np.ndarray):
        return f"it is a {type(leaf).__name__}, not a NumPy array"
    if np.ma.isMaskedArray(leaf):
        return "it is a masked array, whose hidden values would not move"
    if leaf.shape != shape:
        return f"its shape is {list(leaf.shape)}, not {list(shape)}"
    if not leaf.flags.writeable:
        return "it is read-only"
    if leaf.size and any(n > 1 and not by for n, by in zip(shape, leaf.strides, strict=True)):
        return "it is a broadcast view, so copy it first"
    if dtype is not None and leaf.dtype.newbyteorder("=") != dtype:
        return f"it is {leaf.dtype.name} and the session is {dtype.name}, so convert it first"
    return None if is_float(leaf) else f"it is {leaf.dtype.name}, not a float type"

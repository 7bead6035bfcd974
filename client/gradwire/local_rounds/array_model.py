"""A model that is NumPy arrays, alone or in lists, tuples and dicts."""

import operator
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from gradwire.local_rounds.model import (
    Model,
    changed_shape,
    checked_patterns,
    is_matched,
    patterns_to_average,
)
from gradwire.protocol.errors import Invalid, quoted
from gradwire.protocol.layout import Array
from gradwire.trees import Tree, is_float, name_leaves


class ArrayModel(Model):
    """Shares every float array, except `buffers` that are not finite, such as a mask."""

    def __init__(self, tree: Tree, buffers: str | Iterable[str]) -> None:
        self.source = tree
        leaves = name_leaves(tree)
        patterns = checked_patterns(buffers, leaves)
        floats = _float_arrays(leaves)
        self._masks = {
            name
            for name, array in floats.items()
            if is_matched(name, patterns) and not np.isfinite(array).all()
        }
        self._shapes = {name: a.shape for name, a in floats.items() if name not in self._masks}
        self.names = list(self._shapes)
        self.averaged = patterns_to_average(patterns, self._shapes)
        self._find(floats)

    def refresh(self, places: Container[int] | None = None) -> None:
        if not self._is_structure_unchanged():
            self._find(_float_arrays(name_leaves(self.source)))

    def _is_structure_unchanged(self) -> bool:
        """Whether each list and dict holds the same objects. This is far faster than `_find`."""
        branches, lengths, parents, keys, children = self._structure
        try:
            found = map(operator.getitem, parents, keys)
            return list(map(len, branches)) == lengths and all(map(operator.is_, found, children))
        except LookupError:
            return False

    def _find(self, floats: Mapping[str, Array]) -> None:
        """Check the arrays against the session's, and remember where in the tree each one is."""
        for name, shape in self._shapes.items():
            if name not in floats:
                raise Invalid(f"The model no longer has an array of floats named {quoted(name)}.")
            if floats[name].shape != shape:
                raise changed_shape(name, floats[name].shape, shape)
        if added := floats.keys() - self._shapes.keys() - self._masks:
            raise Invalid(f"{quoted(min(added))} is new, and a session's tensors are fixed.")
        arrays = [floats[name] for name in self.names]
        self.arrays, self.types = arrays, [array.dtype for array in arrays]
        branches = list(_branches(self.source))
        parents = [branch for branch in branches for _ in branch]
        keys = [key for branch in branches for key in _keys(branch)]
        children = list(map(operator.getitem, parents, keys))
        self._structure = branches, list(map(len, branches)), parents, keys, children


def _float_arrays(leaves: Mapping[str, Any]) -> dict[str, Array]:
    for name, leaf in leaves.items():
        if not isinstance(leaf, np.ndarray) or (is_float(leaf) and not leaf.flags.writeable):
            raise Invalid(
                f"{quoted(name)} must be a writable NumPy array, and is a "
                f"{'read-only one' if isinstance(leaf, np.ndarray) else type(leaf).__name__}. "
                "With torch, pass the module itself."
            )
        if not (is_float(leaf) or leaf.dtype.kind in "iub"):
            raise Invalid(f"{quoted(name)} holds {leaf.dtype.name} values; use real numbers.")
    return {name: array for name, array in leaves.items() if is_float(array)}


def _branches(node: Tree) -> Iterator[Any]:
    if isinstance(node, list | tuple | Mapping):
        yield node
        for key in _keys(node):
            yield from _branches(node[key])


def _keys(branch: Any) -> Iterable[Any]:
    return branch if isinstance(branch, Mapping) else range(len(branch))

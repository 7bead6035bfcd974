"""Which leaves of `x0` are variables, in what float type, and between which bounds."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gradwire.bounds import sides_for, to_setting
from gradwire.protocol.inward_rounding import rounded_inwards
from gradwire.protocol.layout import Array
from gradwire.trees import Tree, map_named_leaves, session_dtype, to_array


class Domain:
    def __init__(self, variables: Mapping[str, Any], dtype: Any, bounds: Any) -> None:
        arrays = {name: to_array(name, leaf) for name, leaf in variables.items()}
        self._dtype = np.dtype(dtype or session_dtype(arrays.values()))
        shapes = {name: array.shape for name, array in arrays.items()}
        self.bounds = None if bounds is None else to_setting(bounds, shapes, prefers_pairs=True)
        self.sides = {
            name: rounded_inwards(*sides_for(self.bounds, name, shape), self._dtype)
            for name, shape in shapes.items()
        }
        """The low and high side of each variable."""

    def start(self, x0: Tree) -> Tree:
        """A copy of `x0` in the session's dtype, and inside the bounds."""

        def converted(name: str, leaf: Any) -> Array:
            if name not in self.sides:
                return np.array(leaf)
            array = np.array(leaf, self._dtype)
            return np.clip(array, *self.sides[name], out=array) if self.bounds else array

        return map_named_leaves(converted, x0)

    def like_gradient(self, x: Tree, make: Callable[[str, Array], Array]) -> Tree:
        """A tree with `make(name, leaf)` for each variable, and None for the other leaves."""
        return map_named_leaves(
            lambda name, leaf: make(name, leaf) if name in self.sides else None, x
        )

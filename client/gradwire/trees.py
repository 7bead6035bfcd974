"""Between the caller's nested lists and dicts and the session's flat list of named tensors."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

from gradwire.protocol.errors import Invalid, quoted, suggestion
from gradwire.protocol.layout import Array, Layout, Rows

Tree = Any
"""An array, or a list, tuple or dict of trees."""

LONE_NAME = "w"
_LEAF_TYPES = {np.ndarray, Rows, type(None)}


def name_leaves(tree: Tree) -> dict[str, Any]:
    """The tensors of a new session's parameters. A list of plain numbers is one tensor."""
    if _is_numbers(tree) or not _is_branch(tree):
        return {LONE_NAME: tree}
    if type(tree) is list and set(map(type, tree)) == {np.ndarray}:
        return dict(zip(map(str, range(len(tree))), tree, strict=True))
    named = _collect(tree, lambda _, node: _is_numbers(node))
    return {name: leaf for name, leaf in named.items() if leaf is not None}


def map_leaves(change: Callable[[Any], Any], tree: Tree) -> Tree:
    """The same tree with each tensor changed."""
    return map_named_leaves(lambda _, leaf: change(leaf), tree)


def map_named_leaves(change: Callable[[str, Any], Any], tree: Tree) -> Tree:
    """`map_leaves`, where `change` also gets the name that `name_leaves` gives the tensor."""
    if _is_numbers(tree) or not _is_branch(tree):
        return None if tree is None else change(LONE_NAME, tree)
    return _map(
        tree,
        lambda name, leaf: None if leaf is None else change(name, leaf),
        lambda _, node: _is_numbers(node),
    )


def to_array(name: str, leaf: Any) -> Array:
    try:
        return np.asarray(leaf)
    except (ValueError, TypeError, RuntimeError) as error:
        raise Invalid(f"{quoted(name)} cannot be read as an array: {error}") from None


def is_float(array: Array) -> bool:
    return array.dtype.kind == "f" or array.dtype.name == "bfloat16"


def trained_leaves(tree: Tree) -> dict[str, Any]:
    """`name_leaves` without the integer and boolean arrays, such as counters, beside floats."""
    named = name_leaves(tree)
    others = {name: leaf for name, leaf in named.items() if not _is_integer_array(name, leaf)}
    has_floats = any(is_float(to_array(name, leaf)) for name, leaf in others.items())
    return others if has_floats else named


def session_dtype(arrays: Iterable[Array]) -> str:
    """The narrowest of the service's float types that holds all these arrays."""
    return "float32" if all(is_float(a) and a.itemsize <= 4 for a in arrays) else "float64"


class Structure:
    """Converts between the caller's trees and lists of tensors in a layout's order.

    It reads any tree that names the tensors, and builds results in the form that the caller uses.
    """

    def __init__(self, layout: Layout, ordered: bool) -> None:
        self._layout = layout
        self._names = names = layout.names
        numbered = names == [str(place) for place in range(len(names))]
        self._takes_flat_list = numbered or (ordered and not any(map(str.isdecimal, names)))
        self.skeleton: Tree = None
        """The first tree that named every tensor, with their places in the layout as leaves."""
        self.untrained: dict[str, Any] = {}
        """The integer and boolean arrays that the caller keeps beside the session's tensors."""

    def leaves(self, tree: Tree, *, are_params: bool) -> Sequence[Any]:
        """What `tree` has for each tensor, in layout order, with None for what it leaves out."""
        if self.skeleton is None:
            self.skeleton = self._skeleton_of(tree)
        if type(tree) is dict and len(tree) == len(self._names) + are_params * len(self.untrained):
            try:
                if are_params and self.untrained:
                    self.untrained = {name: tree[name] for name in self.untrained}
                return list(map(tree.__getitem__, self._names))
            except KeyError:
                pass
        elif self._is_flat_list(tree):
            return tree  # type: ignore[no-any-return]
        if self._is_lone(tree):
            return [tree]
        named = _collect(tree, self._is_tensor)
        leaves = [named.pop(name, None) for name in self._names]
        for name, leaf in named.items():
            if name and are_params and _is_integer_array(name, leaf):
                self.untrained[name] = leaf
            elif leaf is not None:
                self._check_stray(name, leaf, are_params)
        return leaves

    def build(self, leaves: Sequence[Any], are_params: bool, like: Tree = None) -> Tree:
        """A tree of `leaves`, shaped as `like` if that names every tensor, or as `skeleton`."""
        if type(like) is dict and like.keys() == self._layout.index.keys():
            return {name: leaves[self._layout.index[name]] for name in like}
        if type(like) is list and self._is_flat_list(like):
            return list(leaves)
        skeleton = None if like is None else self._skeleton_of(like)
        if skeleton is None:
            skeleton = self._layout.index if self.skeleton is None else self.skeleton
        if type(skeleton) is list and set(map(type, skeleton)) == {int}:
            return list(map(leaves.__getitem__, skeleton))
        if type(skeleton) is dict and set(map(type, skeleton.values())) == {int}:
            return dict(zip(skeleton, map(leaves.__getitem__, skeleton.values()), strict=True))

        def leaf_at(name: str, place: int | None) -> Any:
            if place is not None:
                return leaves[place]
            if name not in self.untrained:
                return None
            array = to_array(name, self.untrained[name])
            return array.copy() if are_params else np.zeros_like(array)

        return _map(skeleton, leaf_at)

    def _check_stray(self, name: str, leaf: Any, are_params: bool) -> None:
        """Refuse a leaf that is not in the session, except an untrained array's zero gradient."""
        if not name:
            advice = suggestion(name, self._names)
            raise Invalid(f"This session has several tensors, so name them: {advice}")
        if name not in self.untrained:
            raise Invalid(f"There is no tensor {quoted(name)}; {suggestion(name, self._names)}")
        if not are_params and to_array(name, leaf).any():
            raise Invalid(
                f"{quoted(name)} holds integers or booleans, so it is not trained. Leave its "
                "gradient out or, to train it, convert it to floats before creating the session."
            )

    def _skeleton_of(self, tree: Tree) -> Tree:
        if self._is_lone(tree):
            return 0
        if self._is_flat_list(tree):
            return type(tree)(range(len(tree)))
        unseen = dict(self._layout.index)
        skeleton = _map(tree, lambda name, _: unseen.pop(name, None), self._is_tensor)
        return None if unseen else skeleton

    def _is_tensor(self, name: str, _: Any) -> bool:
        return name in self._layout.index

    def _is_flat_list(self, tree: Tree) -> bool:
        return (
            type(tree) in (list, tuple)
            and self._takes_flat_list
            and len(tree) == len(self._names)
            and _LEAF_TYPES.issuperset(map(type, tree))
        )

    def _is_lone(self, tree: Tree) -> bool:
        """Whether `tree` is the session's only tensor, with nothing around it."""
        if len(self._names) > 1:
            return False
        if isinstance(tree, Mapping):
            return tree.keys() == set(Rows._fields)
        return not _is_branch(tree) or (_is_numbers(tree) and self._names != ["0"])


def _is_integer_array(name: str, leaf: Any) -> bool:
    """Whether this is an array of integers or booleans.

    Plain Python numbers do not count, since people write a starting value as 0, not 0.0.
    """
    return hasattr(leaf, "dtype") and to_array(name, leaf).dtype.kind in "iub"


def _is_branch(node: Any) -> bool:
    return type(node) not in _LEAF_TYPES and isinstance(node, dict | list | tuple | Mapping)


def _is_numbers(node: Any) -> bool:
    if type(node) not in (list, tuple) or not node:
        return False
    return all(isinstance(item, Number) or _is_numbers(item) for item in node)


def _collect(tree: Tree, is_leaf: Callable[[str, Any], bool]) -> dict[str, Any]:
    named: dict[str, Any] = {}

    def note(name: str, leaf: Any) -> None:
        if name in named:
            raise Invalid(
                f"Two tensors are both named {quoted(name)} once nested keys are joined "
                "with dots. Rename one."
            )
        named[name] = leaf

    _map(tree, note, is_leaf)
    return named


def _map(
    node: Tree,
    visit: Callable[[str, Any], Any],
    is_leaf: Callable[[str, Any], bool] | None = None,
    path: str = "",
) -> Tree:
    """The same tree with `visit(name, leaf)` for each leaf. `path` ends in a dot, or is empty."""
    if not _is_branch(node) or (path and is_leaf and is_leaf(path[:-1], node)):
        return visit(path[:-1], node)
    if isinstance(node, Mapping):
        return {key: _map(item, visit, is_leaf, f"{path}{key}.") for key, item in node.items()}
    keys = getattr(node, "_fields", range(len(node)))
    items = [
        _map(item, visit, is_leaf, f"{path}{key}.") for key, item in zip(keys, node, strict=True)
    ]
    return node._make(items) if hasattr(node, "_make") else type(node)(items)

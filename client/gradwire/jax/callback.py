"""Calls from JAX code to a function on NumPy arrays."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from gradwire.jax.primitive import call
from gradwire.protocol.layout import Layout
from gradwire.trees import Tree

T = TypeVar("T")
Shaped: Any = jax.ShapeDtypeStruct

_LARGE = 1 << 16  # Values. Smaller leaves are faster to join than to pass one by one.
_to_device = jax.jit(jnp.copy)  # Several times quicker than `jnp.array` for a small leaf.


def on_host(function: Callable[..., T], shapes: Tree, *arguments: Tree) -> T:
    """Call `function` now or, while tracing, each time that the traced code runs.

    `shapes` describes its result. It gets NumPy arrays that nothing changes later, so it may keep
    them.
    """
    if not _is_traced(arguments):
        result = function(*jax.tree.map(np.asarray, arguments))
        return jax.tree.map(_to_device, result)  # type: ignore[no-any-return]
    leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, arguments))
    bundles = _Bundles(leaves)

    def callback(*arrays: Any) -> list[Any]:
        # JAX passes copies in practice, but does not promise to.
        owned = [array if array.flags.owndata else array.copy() for array in arrays]
        return jax.tree.leaves(function(*jax.tree.unflatten(structure, bundles.split(owned))))

    # The calls run in order, because each takes the state that the previous one returned.
    results = call(callback, jax.tree.leaves(shapes), *bundles.join(leaves))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)  # type: ignore[no-any-return]


class _Bundles:
    """Packs many leaves into a few arrays: one for the small leaves of each dtype, and the rest.

    Results are not bundled, since XLA would compile a kernel for each slice of a bundle.
    """

    def __init__(self, leaves: Sequence[Any]) -> None:
        alike = defaultdict(list)
        for place, leaf in enumerate(leaves):
            alike[leaf.dtype.name if _can_share(leaf) else place].append(place)
        self._members = list(alike.values())
        self._layouts = [
            Layout({str(place): leaves[place].shape for place in places}, leaves[places[0]].dtype)
            for places in self._members
        ]

    def join(self, leaves: Sequence[Any]) -> list[Any]:
        return [
            jax.lax.concatenate([leaves[place].ravel() for place in places], 0)
            if len(places) > 1
            else leaves[places[0]]
            for places in self._members
        ]

    def split(self, bundles: Sequence[Any]) -> list[Any]:
        leaves: dict[int, Any] = {}
        for places, layout, bundle in zip(self._members, self._layouts, bundles, strict=True):
            leaves.update(
                zip(places, layout.split(np.asarray(bundle).ravel()).values(), strict=True)
            )
        return [leaves[place] for place in range(len(leaves))]


def _is_traced(arguments: Tree) -> bool:
    # The constant reveals tracing even if no argument is traced.
    leaves = [jnp.zeros(()), *jax.tree.leaves(arguments)]
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)


def _can_share(leaf: Any) -> bool:
    """Whether a leaf can be bundled. JAX refuses to join an array whose type is sharded."""
    return leaf.size < _LARGE and not any(jax.typeof(leaf).sharding.spec)

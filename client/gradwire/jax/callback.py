"""Calls from JAX code to a function on NumPy arrays."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from gradwire.jax.primitive import call
from gradwire.protocol import buffers
from gradwire.protocol.layout import Array
from gradwire.trees import Tree

T = TypeVar("T")
Shaped: Any = jax.ShapeDtypeStruct

_ALIGNMENT = 64
_to_device = jax.jit(jnp.copy)  # Several times quicker than `jnp.array` for a small leaf.


def on_host(function: Callable[..., T], shapes: Tree, *arguments: Tree, **lent: Tree) -> T:
    """Call `function` now or, while tracing, each time that the traced code runs.

    `shapes` describes its result. It gets NumPy arrays. Nothing changes those in `arguments` later,
    so it may keep them. Those in `lent` may be XLA's own memory, and freed when it returns.
    """
    if not _is_traced((arguments, lent)):
        arguments, lent = jax.tree.map(np.asarray, (arguments, lent))
        return jax.tree.map(_to_device, function(*arguments, **lent))  # type: ignore[no-any-return]
    leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, (arguments, lent)))
    kept = len(jax.tree.leaves(arguments))

    def callback(*arrays: Array) -> list[Any]:
        own, borrowed = jax.tree.unflatten(structure, [*_copies(arrays[:kept]), *arrays[kept:]])
        return jax.tree.leaves(function(*own, **borrowed))

    # The calls run in order, because each takes the state that the previous one returned.
    # Results are not bundled, since XLA would compile a kernel for each slice of a bundle.
    results = call(callback, jax.tree.leaves(shapes), *leaves)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)  # type: ignore[no-any-return]


def _copies(arrays: Sequence[Array]) -> list[Array]:
    """They share one buffer from the pool, since touching fresh pages costs more than copying."""
    if all(array.flags.owndata for array in arrays):  # JAX has copied them already.
        return list(arrays)
    starts = [0, *accumulate(array.nbytes + -array.nbytes % _ALIGNMENT for array in arrays)]
    memory, copies = buffers.empty(starts.pop()), []
    for array, start in zip(arrays, starts, strict=True):
        copies.append(copy := np.ndarray(array.shape, array.dtype, memory, start))
        copy[...] = array
    return copies


def _is_traced(arguments: Tree) -> bool:
    # The constant reveals tracing even if no argument is traced.
    leaves = [jnp.zeros(()), *jax.tree.leaves(arguments)]
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)

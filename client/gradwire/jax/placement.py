"""Puts what comes from the host on the devices that hold the parameters."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def placed_like(array: Any, like: Any) -> Any:
    """`array`, sharded as `like` is."""
    if jax.device_count() == 1:
        return array
    if not isinstance(array, jax.core.Tracer):
        return jax.device_put(array, like.sharding) if _is_placed(like) else array
    sharding = jax.typeof(like).sharding
    if sharding.mesh.manual_axes:
        return array
    if sharding.mesh.explicit_axes:
        return jax.sharding.reshard(array, sharding)  # type: ignore[no-untyped-call]
    # XLA puts the inner `where` on the callback's one device, and gives the outer one the sharding
    # of `like`. It then compiles both away.
    return jnp.where(False, like, jnp.where(False, like, array))


def varying_like(array: Any, *others: Any) -> Any:
    """Under `shard_map`, mark `array` as varying along the same mesh axes as `others`."""
    if not isinstance(array, jax.core.Tracer):
        return array
    axes = {axis for other in others for axis in jax.typeof(other).manual_axis_type.varying}
    return jax.lax.pcast(array, tuple(axes), to="varying") if axes else array


def copy_like(values: Any, like: Any) -> Any:
    """A new array of these values, with the type and devices of `like`."""
    return jax.device_put(np.array(values, like.dtype), like.sharding if like.committed else None)


def calling_devices() -> int:
    """How many devices make each call to the host: all under `pmap` or `shard_map`, else one."""
    mesh = jax.sharding.get_abstract_mesh()
    return int(mesh.size) if mesh.manual_axes else 1


def _is_placed(array: Any) -> bool:
    return not isinstance(array, jax.core.Tracer) and array.committed

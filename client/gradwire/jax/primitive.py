"""A JAX primitive that calls Python. Only this file and `dispatch.py` use JAX's internals.

It is `io_callback`, but for four things:

- The function gets NumPy arrays. `io_callback` makes JAX arrays of them on XLA's thread pool, and
  so waits for ever when the CPU devices hold every thread.
- On one CPU device, those arrays are XLA's own buffers, and the results go straight into others.
  `io_callback` copies each argument, and checks each result in Python.
- Under `vmap`, a `cond` or `while_loop` that holds it runs for one member at a time. JAX would run
  every branch for every member and discard the extra results, but a request cannot be discarded.
- Under a sharded `jit`, an error is raised on every device. Were it raised only on the one that
  calls, the others would wait for its results until XLA aborted the process.
"""

import operator
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.callback import IOEffect, _callback_op_sharding, _IOEffect
from jax.experimental.buffer_callback import Buffer
from jax.extend.core import Primitive, jaxprs_in_params, primitives
from jax.interpreters import batching, mlir

from gradwire.jax.dispatch import dispatch_directly

Function = Callable[..., Sequence[Any]]


class _RequestEffect(IOEffect):
    """Marks code that contains this primitive, so that `vmap` treats only that code specially."""


_REQUEST = _RequestEffect()
_EFFECTS = frozenset({_IOEffect, _REQUEST})
_call: Any = Primitive("gradwire_callback")
_call.multiple_results = True


def call(function: Function, shapes: Sequence[Any], *arrays: Any) -> list[Any]:
    """`function(*arrays)` in traced code. It must not keep the arrays, or change them."""
    if jax.device_count() == 1 or jax.sharding.get_abstract_mesh().manual_axes:
        return _bind(function, shapes, arrays)
    latest: list[BaseException] = []

    def attempt(*arrays: Any) -> list[Any]:
        try:
            return [*function(*arrays), np.False_]
        except BaseException as error:
            latest[:] = [error]
            return [*(np.zeros(shape.shape, shape.dtype) for shape in shapes), np.True_]

    def fail(*_: Any) -> list[Any]:
        raise latest[0]

    *results, has_failed = _bind(attempt, [*shapes, np.False_], arrays)
    raising = partial(_bind, fail, shapes, everywhere=True)
    return list(jax.lax.cond(has_failed, raising, list, results))


def _bind(function: Function, shapes: Any, arrays: Any, everywhere: bool = False) -> list[Any]:
    results = tuple(jax.core.ShapedArray(shape.shape, shape.dtype) for shape in shapes)
    return list(_call.bind(*arrays, function=function, results=results, everywhere=everywhere))


def _run(*arrays: Any, function: Function, **_: Any) -> list[Any]:
    return list(map(jnp.array, function(*map(np.asarray, arrays))))


def _describe(*_: Any, results: Any, **__: Any) -> Any:
    return results, _EFFECTS


def _lower(context: Any, *operands: Any, function: Function, everywhere: bool, **_: Any) -> Any:
    # One call for a sharded `jit`, and one for each device under `pmap` or `shard_map`.
    sharding = _callback_op_sharding(context.module_context.axis_context, None, context.avals_out)
    return mlir.emit_python_callback(
        context,
        function,
        None,
        list(operands),
        context.avals_in,
        context.avals_out,
        has_side_effect=not everywhere,  # XLA will not replicate a side effect.
        returns_token=False,
        sharding=None if everywhere else sharding,
    )[0]


def _lower_for_cpu(context: Any, *operands: Any, function: Function, **params: Any) -> Any:
    count, module = len(operands), context.module_context
    # XLA can place only the other kind of callback on one device among several.
    if getattr(module.axis_context, "num_devices", None) != 1:
        return _lower(context, *operands, function=function, **params)

    def fill(_: Any, *buffers: Any) -> None:
        arrays = list(map(Buffer.__array__, buffers))
        results: Any = function(*arrays[:count])
        deque(map(operator.setitem, arrays[count:], repeat(...), results), 0)

    module.add_host_callback(fill)
    lower = jax.ffi.ffi_lowering("xla_buffer_python_cpu_callback", has_side_effect=True)
    return lower(context, *operands, index=np.uint64(len(module.host_callbacks) - 1))


def _one_by_one(primitive: Any, axis: Any, arguments: Any, dims: Any, **params: Any) -> Any:
    """A batching rule: bind `primitive` for each member in turn."""
    mapped = {
        place: jnp.moveaxis(arguments[place], dim, 0)
        for place, dim in enumerate(dims)
        if dim is not None
    }

    def bind(member: dict[int, Any]) -> Any:
        return primitive.bind(*(member.get(*pair) for pair in enumerate(arguments)), **params)

    results = jax.lax.map(bind, mapped) if mapped else bind({})
    return results, [0 if mapped else None] * len(results)


def _map_requests_one_by_one(primitive: Any) -> None:
    usual = batching.fancy_primitive_batchers[primitive]

    def rule(axis: Any, arguments: Any, dims: Any, **params: Any) -> Any:
        effects = {effect for inner in jaxprs_in_params(params) for effect in inner.effects}
        # A collective needs all members at once, so it is left to JAX's rule. That raises rather
        # than discard an IOEffect.
        has_collective = any(getattr(effect, "name", None) == axis.name for effect in effects)
        if _REQUEST in effects and not has_collective:
            return _one_by_one(primitive, axis, arguments, dims, **params)
        return usual(axis, arguments, dims, **params)

    batching.fancy_primitive_batchers[primitive] = rule


_call.def_impl(_run)
_call.def_effectful_abstract_eval(_describe)
mlir.register_lowering(_call, _lower, cacheable=False)
mlir.register_lowering(_call, _lower_for_cpu, "cpu", cacheable=False)
dispatch_directly(_EFFECTS)
batching.fancy_primitive_batchers[_call] = partial(_one_by_one, _call)
_map_requests_one_by_one(primitives.cond_p)
_map_requests_one_by_one(primitives.while_p)

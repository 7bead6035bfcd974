"""Lets a `jit` with many arrays and a remote update use JAX's dispatch in C++.

JAX calls any computation that has an effect from Python, to keep a token for `effects_barrier`.
That costs about 6 microseconds for each array, which with thousands of leaves is most of a step.
A CPU runs one thread's computations in order, so the barrier can wait for a later one instead.

From C++, JAX reports a failure as `ValueError` in place of `JaxRuntimeError`. So computations with
few arrays, which have little to gain, are left as they are. This file leans on JAX's internals.
"""

from collections.abc import Set
from typing import Any

import jax
import numpy as np
from jax._src import core, dispatch
from jax._src.interpreters import pxla

FEWEST_ARRAYS = 512

_devices: set[Any] = set()
"""The devices that may be running a computation which has left no token."""
_later = jax.jit(lambda value: -value)


def dispatch_directly(effects: Set[Any]) -> None:
    """From now on, do so for a computation on one CPU device that has just these effects."""
    executable: Any = pxla.UnloadedMeshExecutable
    tokens: Any = dispatch.RuntimeTokenSet
    usual_build, usual_wait = executable.build_unsafe_call, tokens.block_until_ready

    def build(self: Any) -> Any:
        call = usual_build(self)
        if (
            set(self.unordered_effects) == effects
            and len(self.input_avals) + len(self.output_avals) >= FEWEST_ARRAYS
            and [device.platform for device in self.device_list] == ["cpu"]
        ):
            call.has_unordered_effects = False
            _devices.update(self.device_list)
        return call

    def wait(self: Any) -> None:
        for device in list(_devices):
            _wait_for(device)
        usual_wait(self)

    executable.build_unsafe_call, tokens.block_until_ready = build, wait


def _wait_for(device: Any) -> None:
    """JAX's own barrier computes nothing, so the caller's mesh and guards must not stop this."""
    with (
        core.eval_context(),
        jax.set_mesh(None),
        jax.disable_jit(False),
        jax.no_tracing(False),
        jax.transfer_guard("allow"),
    ):
        _later(jax.device_put(np.int32(0), device)).block_until_ready()

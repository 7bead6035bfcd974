"""Trees whose leaves travel in bundles, and computations that JAX dispatches from C++."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import io_callback

from gradwire.jax import remote
from gradwire.jax.dispatch import FEWEST_ARRAYS
from tests.jax_adapter.models import OPTIONS, assert_same

pytestmark = pytest.mark.slow

SHAPES = [(3, 2), (), (0, 2), (130, 130), (5,), (1,), (2, 2), (20_000,), (4,)]
TYPES = {"float32": ["float32"], "mixed": ["float32", "bfloat16", "float32", "float16"]}


def tree(types, seed):
    random = np.random.default_rng(seed)
    return {
        f"t{place}": jnp.asarray(random.normal(size=shape), types[place % len(types)])
        for place, shape in enumerate(SHAPES)
    }


def stepper(optimizer):
    def step(params, state, grads):
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


@pytest.mark.parametrize("types", TYPES.values(), ids=TYPES)
def test_a_leaf_has_the_bits_that_it_would_have_alone(client, types):
    def trained(names, wrap):
        params, *gradients = ({n: tree(types, seed)[n] for n in names} for seed in range(5))
        optimizer = remote("adamw", client=client, **OPTIONS)
        state, step = optimizer.init(params), wrap(stepper(optimizer))
        for grads in gradients:
            params, state = step(params, state, grads)
        session = optimizer.session(state)
        assert session.next_step == len(gradients)  # No parameters were uploaded again.
        return params, session.params()

    names = list(tree(types, 0))
    together, masters = trained(names, jax.jit)
    for name in set(names) - {"t2"}:
        alone, master = trained([name], lambda step: step)
        assert together[name].dtype == alone[name].dtype
        assert_same([together[name], masters[name]], [alone[name], master[name]])


@pytest.mark.parametrize("name", ["t0", "t1", "t3", "t6", "t7"])
def test_a_change_to_any_leaf_of_a_bundle_is_uploaded(client, name):
    optimizer, params = remote("sgd", client=client, lr=0.5), tree(TYPES["mixed"], 0)
    state, step = optimizer.init(params), stepper(optimizer)
    zeros = jax.tree.map(jnp.zeros_like, params)
    params, state = step(*step(params, state, zeros), zeros)
    params, state = step(params | {name: jnp.full_like(params[name], 7)}, state, zeros)
    assert (optimizer.session(state).params()[name] == 7).all()


def test_with_many_arrays_errors_arrive_and_the_barrier_waits(client):
    optimizer = remote("sgd", client=client, lr=0.5)
    params = jax.device_put([np.ones(2, np.float32)] * (FEWEST_ARRAYS // 3 + 1))
    state = optimizer.init(params)
    session = optimizer.session(state)

    @jax.jit
    def step(params, state, grads, scale):
        return stepper(optimizer)(params, state, [grads[0] * scale, *grads[1:]])

    slow_one = jax.jit(lambda ones: (ones @ ones @ ones)[0, 0] / len(ones) ** 2)
    ones = jnp.ones((512, 512))
    one = slow_one(ones).block_until_ready()
    after, state = step(params, state, params, one)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="holds NaN"):
        jax.block_until_ready(step(after, state, params, one * np.nan))

    # An input that is not ready makes the call return at once, and nothing here holds its result.
    with jax.no_tracing():  # It also forbids dispatch from Python.
        step(after, state, params, slow_one(ones))
    jax.effects_barrier()
    assert session.info()["updates"] == 2
    assert_same(list(session.params().values()), jax.tree.map(jnp.zeros_like, params))


def test_a_computation_without_a_remote_update_is_dispatched_as_before():
    @jax.jit
    def total(arrays):
        return io_callback(np.sum, jax.ShapeDtypeStruct((), np.float32), arrays)

    arrays = jax.device_put([np.ones(2, np.float32)] * FEWEST_ARRAYS)
    assert total(arrays) == 2 * FEWEST_ARRAYS
    with jax.no_tracing(), pytest.raises(RuntimeError, match="no_tracing"):
        total(arrays)

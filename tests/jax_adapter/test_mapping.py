"""Under `vmap`, the service steps just those members that Optax does."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from gradwire.jax import remote
from tests.jax_adapter.models import OPTIONS, adamw, assert_close

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
START = RANDOM.normal(size=(4, 3)).astype(np.float32)
GRADS = RANDOM.normal(size=(4, 5, 3)).astype(np.float32)  # Members, steps, values.
GRADS[0, 1, 0], GRADS[2, 1, 2], GRADS[2, 4, 1] = np.nan, np.inf, -np.inf
IS_FINITE = np.isfinite(GRADS).all(axis=2)


def step(optimizer, carry, grads):
    updates, state = optimizer.update(grads, carry[1], carry[0])
    return optax.apply_updates(carry[0], updates), state


def scanned(optimizer, params, grads, step=step):
    carry = params, optimizer.init(params)
    return jax.lax.scan(lambda *given: (step(optimizer, *given), None), carry, grads)[0]


def assert_counts(optimizer, states, expected):
    members = (jax.tree.map(lambda array, n=n: array[n], states) for n in range(len(START)))
    assert [optimizer.session(state).info()["updates"] for state in members] == list(expected)


@pytest.mark.parametrize("clips", [False, True])
def test_a_member_whose_gradient_is_not_finite_is_not_stepped(client, clips):
    def train(inner):
        # Clipped, an infinite gradient looks like any other by the time that it reaches us.
        guarded = optax.apply_if_finite(optax.chain(optax.clip(1), inner) if clips else inner, 9)
        return jax.vmap(lambda *given: scanned(guarded, *given))(START, GRADS)

    optimizer = remote("adamw", client=client, **OPTIONS)
    params, states = train(optimizer)
    assert_close(params, train(adamw())[0])
    assert_counts(optimizer, states, IS_FINITE.sum(axis=1))


def test_nested_maps_without_jit(client):
    def train(inner):
        guarded, twice = optax.apply_if_finite(inner, 9), lambda f: jax.vmap(jax.vmap(f))
        params = START.reshape(2, 2, 3)
        carry = params, twice(guarded.init)(params)
        for grads in GRADS.swapaxes(0, 1)[:2].reshape(2, 2, 2, 3):
            carry = twice(lambda *given: step(guarded, *given))(carry, grads)
        return jax.tree.map(lambda array: array.reshape(4, *array.shape[2:]), carry)

    optimizer = remote("adamw", client=client, **OPTIONS)
    params, states = train(optimizer)
    assert_close(params, train(adamw())[0])
    assert_counts(optimizer, states, IS_FINITE[:, :2].sum(axis=1))


def test_each_member_takes_its_own_branch(client):
    def if_positive(optimizer, carry, grads):
        return jax.lax.cond(grads[1] > 0, lambda: step(optimizer, carry, grads), lambda: carry)

    def train(optimizer):
        return jax.vmap(lambda *given: scanned(optimizer, *given, if_positive))(START, finite)

    optimizer, finite = (
        remote("adamw", client=client, **OPTIONS),
        np.nan_to_num(GRADS, False, 0, 1, 1),
    )
    params, states = train(optimizer)
    assert_close(params, train(adamw())[0])
    assert_counts(optimizer, states, (finite[..., 1] > 0).sum(axis=1))


def test_each_member_loops_its_own_number_of_times(client):
    def train(optimizer):
        def member(params, count):
            carry = params, optimizer.init(params)
            return jax.lax.fori_loop(0, count, lambda _, c: step(optimizer, c, c[0]), carry)

        return jax.vmap(member)(START, jnp.arange(4))

    optimizer = remote("adamw", client=client, **OPTIONS)
    params, states = train(optimizer)
    assert_close(params, train(adamw())[0])
    assert_counts(optimizer, states, range(4))


def test_a_collective_inside_a_branch_is_refused_before_any_step(proxied, proxy):
    mean = optax.stateless(lambda grads, _: jax.lax.pmean(grads, "members"))
    guarded = optax.apply_if_finite(optax.chain(mean, remote(client=proxied)), 9)
    with pytest.raises(NotImplementedError, match="vmap-of-cond"):
        jax.vmap(lambda *given: scanned(guarded, *given), axis_name="members")(START, GRADS)
    assert not proxy.count("/step")


def test_other_callbacks_are_mapped_as_before():
    def branch(x):
        return jax.lax.cond(x > 0, lambda: jax.experimental.io_callback(print, None), lambda: None)

    with pytest.raises(NotImplementedError, match="vmap-of-cond"):
        jax.vmap(branch)(jnp.ones(2))


@pytest.mark.parametrize("calls", ["unused", "twice", "mapped"])
def test_an_update_counts_once_however_often_it_is_compiled_in(client, calls):
    optimizer, params = remote("sgd", client=client, lr=0.5), jnp.ones(2)
    state = optimizer.init(params)

    @jax.jit
    def run(grads):
        if calls == "mapped":
            return jax.vmap(lambda grads: optimizer.update(grads, state)[0])(jnp.stack([grads] * 3))
        first = optimizer.update(grads, state)[0]
        return (first, optimizer.update(grads, state)[0]) if calls == "twice" else ()

    assert all((updates == -0.5).all() for updates in run(params))
    jax.effects_barrier()
    assert optimizer.session(state).info()["updates"] == 1

"""The same loops with Optax's optimizer and with the remote one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradwire
from gradwire.jax import remote
from tests.jax_adapter.models import (
    OPTIONS,
    adamw,
    assert_close,
    assert_same,
    batches,
    network,
    stepper,
    train,
)

pytestmark = pytest.mark.slow


def labels(params):
    return jax.tree.map(lambda array: "matrix" if array.ndim == 2 else "other", params)


WRAPPERS = {
    "clipped before": lambda inner: optax.chain(optax.clip_by_global_norm(0.1), inner),
    "scaled after": lambda inner: optax.chain(inner, optax.scale(0.5)),
    "projected after": lambda inner: optax.chain(inner, optax.clip(0.005)),
    "partitioned": lambda inner: optax.partition(
        {"matrix": inner, "other": optax.sgd(0.01), "unused": inner}, labels
    ),
}


@pytest.mark.parametrize("how", ["eager", "jit", "scan"])
def test_matches_optax_adamw_with_one_request_a_step(proxied, proxy, how):
    optimizer, data = remote("adamw", client=proxied, **OPTIONS), batches(50)
    if how == "scan":
        # Even `init` is traced.
        def run(params):
            return jax.lax.scan(stepper(optimizer), (params, optimizer.init(params)), data)[0]

        params, state = jax.jit(run)(network())
    else:
        params, state = train(optimizer, data, wrap=jax.jit if how == "jit" else lambda f: f)
    assert_close(params, train(adamw(), data)[0])
    assert (proxy.count("/step"), len(proxy.requests)) == (50, 52)
    assert_same(params, optimizer.session(state).params())


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_composes_as_optax_adamw_does(client, wrap):
    ours, _ = train(wrap(remote("adamw", client=client, **OPTIONS)), batches(30))
    assert_close(ours, train(wrap(adamw()), batches(30))[0])


def test_a_step_that_a_condition_skips_is_never_sent(proxied, proxy):
    data = batches(6)
    data[2] = np.nan
    ours, _ = train(optax.apply_if_finite(remote("adamw", client=proxied, **OPTIONS), 1), data)
    assert_close(ours, train(adamw(), np.delete(data, 2, 0))[0])
    assert proxy.count("/step") == 5


def test_an_optax_schedule_and_accumulation(client):
    rate = optax.warmup_cosine_decay_schedule(0, 0.05, 3, 10)
    options = {name: value for name, value in OPTIONS.items() if name != "lr"}
    optimizer = remote("adamw", client=client, accumulate=3, learning_rate=rate, **options)
    theirs, _ = train(optax.MultiSteps(adamw(rate), 3), batches(24))
    assert_close(train(optimizer, batches(24))[0], theirs)


def test_groups_match_the_paths_of_leaves(client):
    groups = [{"match": ["layers.*.b", "gain"], "weight_decay": 0}]
    ours, _ = train(remote("adamw", client=client, groups=groups, **OPTIONS), batches(10))
    matrices = jax.tree.map(lambda array: array.ndim == 2, network())
    assert_close(ours, train(adamw(mask=matrices), batches(10))[0])


def test_any_pytree_keeps_its_structure(client):
    class Layer(NamedTuple):
        weight: jax.Array
        absent: None = None

    optimizer = remote({"name": "sgd", "lr": 0.5}, client=client)
    for tree in jnp.ones(2), [jnp.ones(1)], {3: Layer(jnp.ones((0, 2))), 4: (2.0, jnp.ones(3))}:
        updates, _ = jax.jit(optimizer.update)(tree, optimizer.init(tree))
        assert jax.tree.structure(updates) == jax.tree.structure(tree)
        assert_same(updates, jax.tree.map(lambda leaf: jnp.asarray(leaf) / -2, tree))


def test_leaves_of_every_size_and_type_reach_their_own_tensors(client):
    random, types = np.random.default_rng(0), [jnp.float32, jnp.bfloat16, jnp.float16]
    shapes = [(), (3, 2), (70_000,), (1,), (0,), (2, 3), (300, 300), (5,)] * 3
    grads = [jnp.asarray(random.integers(1, 99, s), types[n % 3]) for n, s in enumerate(shapes)]
    params, optimizer = jax.tree.map(jnp.zeros_like, grads), remote("sgd", client=client, lr=0.5)
    updates, _ = jax.jit(optimizer.update)(grads, optimizer.init(params), params)
    for update, grad in zip(updates, grads, strict=True):
        np.testing.assert_array_equal(update, grad / -2, strict=True)


def test_a_rate_for_one_update_and_arguments_meant_for_others(client):
    optimizer = remote("sgd", client=client, lr=0.5, dtype=np.float64)
    first, state = optimizer.update(jnp.ones(1), optimizer.init(jnp.ones(1)), lr=4, grad=None)
    second, _ = optimizer.update(jnp.ones(1), state)
    assert (first, second) == (-4, -0.5)


def test_a_large_model_with_donated_arrays(client):
    optimizer = remote("sgd", client=client, lr=0.5)

    def halve(params, state):
        updates, state = optimizer.update(params, state, params)
        return optax.apply_updates(params, updates), state

    params = [jnp.full(1_000_000, 64.0), jnp.full((300, 300), 64.0)]
    state, step = optimizer.init(params), jax.jit(halve, donate_argnums=(0, 1))
    for _ in range(5):
        params, state = step(params, state)
    assert all((array == 2).all() for array in params)


def test_bfloat16_parameters_keep_updates_too_small_for_them(proxied, proxy):
    optimizer, params = remote("sgd", client=proxied, lr=2**-12), jnp.ones(2, jnp.bfloat16)

    def step(carry, _):
        updates, state = optimizer.update(jnp.ones(2, jnp.bfloat16), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    (params, _), _ = jax.lax.scan(step, (params, optimizer.init(params)), length=64)
    assert (params.dtype, params.tolist()) == (jnp.bfloat16, [1 - 2**-6] * 2)
    assert proxy.count("PUT") == 1


def test_the_loss_reaches_schedules_that_restart_the_run(client):
    optimizer = remote("sgd", client=client, schedule={"name": "hunt", "probe_steps": 8})
    params, state = train(optimizer, [batches(1)[0]] * 80)
    session = optimizer.session(state)
    assert session.info()["lr"] < 1 and session.history()[-1]["loss"] < 1
    assert_close(params, session.params())


def test_each_member_of_a_mapped_ensemble_has_a_session(client):
    optimizer, data = remote("adamw", client=client, **OPTIONS), batches(5)

    def run(optimizer):
        def member(params):
            return jax.lax.scan(stepper(optimizer), (params, optimizer.init(params)), data)[0][0]

        return jax.vmap(member)(jax.tree.map(lambda *a: jnp.stack(a), network(0), network(1)))

    assert_close(run(optimizer), run(adamw()))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"count": np.arange(2)}, "'count' holds int32"),
        ({"a.b": 1.0, "a": {"b": 1.0}}, r"both named 'a\.b'"),
    ],
)
def test_unfit_parameters_are_named(client, params, message):
    with pytest.raises(gradwire.Invalid, match=message):
        remote(client=client).init(params)


def test_trees_that_differ_from_the_first_are_named(client):
    optimizer, params = remote(client=client), {"w": jnp.ones(2)}
    state = optimizer.init(params)
    with pytest.raises(gradwire.Invalid, match="no tensor 'b'"):
        optimizer.update(params | {"b": 1.0}, state, params)
    with pytest.raises(gradwire.Invalid, match="differ from the session's at 'w'"):
        optimizer.update(params, state, {"w": jnp.ones(3)})


def test_a_tensor_without_a_gradient_stays_as_it_is(client):
    optimizer, params = remote("sgd", client=client, lr=0.5), {"a": jnp.ones(2), "b": jnp.ones(1)}
    updates, state = optimizer.update({"b": params["b"]}, optimizer.init(params), params)
    assert updates == {"b": -0.5}
    _, state = optimizer.update(params, state, params | {"b": jnp.full(1, 0.5)})
    assert_same(optimizer.session(state).params(), {"a": jnp.full(2, 0.5), "b": jnp.zeros(1)})


def test_narrow_gradients_do_not_round_wider_parameters(client):
    optimizer, params = remote("sgd", client=client, lr=2**-12), jnp.ones(1)
    updates, _ = optimizer.update(jnp.ones(1, jnp.bfloat16), optimizer.init(params))
    assert optax.apply_updates(params, updates) == 1 - 2**-12

"""`lbfgs`, `bounds` and `stop` through the Optax transformation."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from gradwire import Invalid
from gradwire.jax import remote


def points_of(optimizer, loss, params, steps, **patch):
    @jax.jit
    def step(params, state):
        value, grads = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(grads, state, params, value=value)
        return optax.apply_updates(params, updates), state

    state, points = optimizer.init(params), []
    if patch:
        optimizer.session(state).patch(**patch)
    for _ in range(steps):
        params, state = step(params, state)
        points.append(np.asarray(params, float))
    return np.array(points), state


def test_lbfgs_finds_a_minimum_on_a_bound(client):
    def rosenbrock(x):
        return 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2

    optimizer = remote("lbfgs", client=client, bounds=(-jnp.inf, 0.5), stop={"gtol": 1e-3})
    points, state = points_of(optimizer, rosenbrock, jnp.zeros(2), 40)
    assert optimizer.session(state).info()["status"]["converged"]
    assert points.max() <= 0.5 and points[-1] == pytest.approx([0.5, 0.25], abs=1e-4)


@pytest.mark.parametrize("is_patched", [False, True])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_way_back_to_a_best_point_on_a_bound_does_not_round_past_it(client, dtype, is_patched):
    low = 2.0**-5 + 2.0**-12 if dtype == jnp.bfloat16 else 0.1
    rates = jnp.linspace(1, 90, 50)

    @jax.custom_jvp
    def misleading(x):
        return x.astype(jnp.float32).sum()

    misleading.defjvp(lambda xs, ts: (misleading(*xs), -(rates * ts[0]).sum()))
    bounds = {"bounds": {"w": (low, None)}}
    at_first, later = ({}, bounds) if is_patched else (bounds, {})
    optimizer = remote("sgd", lr=1, client=client, stop={"max_steps": 2}, **at_first)
    points, _ = points_of(optimizer, misleading, jnp.full(50, low, dtype), 4, **later)
    assert points.min() >= low and points[0].max() > 50 and points[-1] == pytest.approx(low)


def test_what_lbfgs_cannot_work_with_is_refused(client):
    with pytest.raises(Invalid, match="Convert it to float32"):
        remote("lbfgs", client=client).init(jnp.zeros(2, jnp.bfloat16))
    optimizer = remote("adam", client=client)
    with pytest.raises(Invalid, match="Convert it to float32"):
        optimizer.session(optimizer.init(jnp.zeros(2, jnp.bfloat16))).patch(optimizer="lbfgs")
    with pytest.raises(Invalid, match="no schedule"):
        remote("lbfgs", client=client, lr=optax.constant_schedule(1))
    optimizer, params = remote("lbfgs", client=client), jnp.zeros(2)
    with pytest.raises(Invalid, match="needs a loss"):
        optimizer.update(params, optimizer.init(params), params)

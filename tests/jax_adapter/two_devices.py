"""Run by a test, since devices and float64 must be chosen before JAX starts."""

import sys

import jax
import numpy as np
import optax

from gradwire.jax import remote
from tests.jax_adapter.models import OPTIONS, adamw, batches, flat, loss, network, train

optimizer, data = remote("adamw", url=sys.argv[1], **OPTIONS), batches(10).astype(np.float64)
start = network(dtype=np.float64)
expected = flat(train(adamw(), data, (start, adamw().init(start)))[0])


def check(params):
    np.testing.assert_allclose(flat(params), expected, rtol=0, atol=1e-12, strict=True)


def replica(carry, x):
    params, state = carry
    grads = jax.lax.pmean(jax.grad(loss)(params, x), "rows")
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state


rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ["rows"]), jax.P("rows"))
sharded = [jax.device_put(x, rows) for x in data]
check(train(optimizer, sharded, (start, optimizer.init(start)))[0])

mesh = jax.make_mesh((2,), ("rows",), axis_types=(jax.sharding.AxisType.Explicit,))
with jax.set_mesh(mesh):
    halving = remote("sgd", url=sys.argv[1], lr=0.5)
    specs = jax.P(None, "rows"), jax.P(), jax.P()
    params = [jax.device_put(np.arange(16.0).reshape(4, 4), spec) for spec in specs]
    updates, state = jax.jit(halving.update)(params, halving.init(params), params)
    assert halving.load(state, params)[0].sharding == params[0].sharding
    np.testing.assert_array_equal(updates, np.array(params) / -2)

carry = jax.tree.map(lambda array: np.stack([array] * 2), (start, optimizer.init(start)))
step = jax.pmap(replica, "rows")
for x in data:
    carry = step(carry, x.reshape(2, 8, 4))
check(jax.tree.map(lambda array: np.asarray(array)[1], carry[0]))

"""A small network, and an Optax training loop that knows nothing of Gradwire."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

# Far from the defaults, so that an option that went missing would show.
OPTIONS = {"lr": 0.02, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.3}


def adamw(learning_rate=0.02, **options):
    return optax.adamw(learning_rate, b1=0.8, b2=0.95, eps=1e-3, weight_decay=0.3, **options)


def network(seed=0, dtype=jnp.float32):
    rng = np.random.default_rng(seed)
    layers = [{"w": rng.normal(size=(n, m)) / 2, "b": np.ones(m) / 4} for n, m in [(4, 8), (8, 1)]]
    return jax.tree.map(lambda array: jnp.asarray(array, dtype), {"layers": layers, "gain": 1.5})


def batches(count, seed=1):
    return np.random.default_rng(seed).normal(size=(count, 16, 4)).astype(np.float32)


def loss(params, x):
    hidden, output = params["layers"]
    guess = params["gain"] * jnp.tanh(x @ hidden["w"] + hidden["b"]) @ output["w"] + output["b"]
    return jnp.mean((guess[:, 0] - jnp.sin(x[:, 0]) * x[:, 1]) ** 2)


evaluate = jax.jit(jax.value_and_grad(loss))


def stepper(optimizer):
    def step(carry, x):
        params, state = carry
        value, grads = evaluate(params, x)
        updates, state = optimizer.update(grads, state, params, value=value)
        return (optax.apply_updates(params, updates), state), value

    return step


def train(optimizer, data, carry=None, wrap=jax.jit):
    """The parameters and the optimizer's state after a step on each batch."""
    carry = carry or (network(), optimizer.init(network()))
    step = wrap(stepper(optimizer))
    for x in data:
        carry, _ = step(carry, x)
    return jax.block_until_ready(carry)


def eagerly(optimizer, data, carry=None):
    return train(optimizer, data, carry, wrap=lambda step: step)


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def assert_close(ours, theirs):
    np.testing.assert_allclose(flat(ours), flat(theirs), rtol=0, atol=1e-5)


def assert_same(ours, theirs):
    np.testing.assert_array_equal(flat(ours), flat(theirs), strict=True)

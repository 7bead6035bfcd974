"""Checks on several devices. A test runs them, since devices must be chosen before JAX starts.

python -m tests.jax_adapter.devices URL SIZE [CHECK ...]
"""

import sys
import uuid

import jax
import numpy as np
import optax
from jax import P

import gradwire
from gradwire.jax import remote
from gradwire.jax.dispatch import FEWEST_ARRAYS
from gradwire.jax.primitive import call
from tests.jax_adapter.models import OPTIONS, adamw, flat

STEPS = 4
COUNT = jax.device_count()
AUTO = jax.sharding.Mesh(jax.devices(), ["rows"])
EXPLICIT = jax.make_mesh((COUNT,), ("rows",), axis_types=(jax.sharding.AxisType.Explicit,))
CHECKS = {}

client, size = gradwire.Client(sys.argv[1]), int(sys.argv[2]) // COUNT * COUNT
random = np.random.default_rng(0)
start = {"large": random.normal(size=size), "small": random.normal(size=COUNT)}
targets = random.normal(size=(STEPS, COUNT))


def check(function):
    CHECKS[function.__name__] = function
    return function


def ours(**options):
    return remote("adamw", client=client, **OPTIONS | options)


def stepper(optimizer, mean=lambda grads: grads):
    def step(carry, target):
        params, state = carry
        grads = mean(jax.tree.map(lambda array: array - target.mean(), params))
        updates, state = optimizer.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), None

    return step


def run(optimizer, params, targets, state=None, **how):
    state = optimizer.init(params) if state is None else state
    return jax.lax.scan(stepper(optimizer, **how), (params, state), targets)[0]


def pmean(grads):
    return jax.lax.pmean(grads, "rows")


def stacked(tree):
    return jax.tree.map(lambda array: np.stack([array] * COUNT), tree)


def last(tree):
    return jax.tree.map(lambda array: np.asarray(array)[-1], tree)


def agrees(optimizer, params, state, start=start, targets=targets):
    """With Optax to float64's precision, and with each update counted once."""
    expected = flat(run(adamw(), start, targets)[0])
    np.testing.assert_allclose(flat(params), expected, rtol=0, atol=1e-12, strict=True)
    assert optimizer.session(state).info()["updates"] == len(targets)


@check
def pmap():
    optimizer = ours()
    carry = stacked((start, optimizer.init(start)))
    step = jax.pmap(stepper(optimizer, pmean), "rows")
    for target in targets:
        carry, _ = step(carry, target)
    agrees(optimizer, *last(carry))


@check
def init_and_scan_inside_pmap():
    for optimizer in ours(), ours(id=uuid.uuid4().hex):
        train = jax.pmap(lambda *given, o=optimizer: run(o, *given, mean=pmean), "rows")
        agrees(optimizer, *last(train(stacked(start), targets.T)))


@check
def devices_that_never_wait_for_each_other():
    optimizer, params, many = ours(), {"w": np.ones(2)}, random.normal(size=(60, 1))
    train = jax.pmap(lambda params, state: run(optimizer, params, many, state))
    agrees(optimizer, *last(train(*stacked((params, optimizer.init(params))))), params, many)


@check
def sharded_jit_with_init_inside():
    optimizer, params = ours(), jax.device_put(start, jax.NamedSharding(AUTO, P("rows")))
    agrees(optimizer, *jax.jit(lambda params: run(optimizer, params, targets))(params))


@check
def many_leaves():
    optimizer, leaves = ours(), list(random.normal(size=(40, size // 40)))
    rows = jax.device_put(targets, jax.NamedSharding(AUTO, P(None, "rows")))
    agrees(optimizer, *jax.jit(lambda *given: run(optimizer, *given))(leaves, rows), leaves)


@check
def shard_map():
    optimizer = ours()

    @jax.jit
    @jax.shard_map(mesh=AUTO, in_specs=(P(), P(None, "rows"), P()), out_specs=P())
    def train(params, targets, state):
        return run(optimizer, params, targets, state, mean=pmean)

    agrees(optimizer, *train(start, targets, optimizer.init(start)))


@check
def a_session_for_each_shard():
    optimizer = ours()

    @jax.jit
    @jax.shard_map(mesh=AUTO, in_specs=P("rows"), out_specs=P("rows"))
    def train(params):
        return run(optimizer, params, targets)[0]

    expected = flat(run(adamw(), start, targets)[0])
    np.testing.assert_allclose(flat(train(start)), expected, rtol=0, atol=1e-12)


@check
def updates_are_sharded_like_the_parameters():
    for mesh in AUTO, EXPLICIT:
        optimizer = remote("sgd", client=client, lr=0.5)
        with jax.set_mesh(mesh):
            specs = P(None, "rows"), P(), P()
            params = [jax.device_put(random.normal(size=(3, COUNT)), spec) for spec in specs]
            for update in optimizer.update, jax.jit(optimizer.update):
                updates, state = update(params, optimizer.init(params), params)
                np.testing.assert_array_equal(updates, np.array(params) / -2)
                loaded = optimizer.load(state, params)
                for array, like in zip(updates + loaded, params * 2, strict=True):
                    assert array.sharding.is_equivalent_to(like.sharding, 2), array.sharding


@check
def an_error_reaches_the_caller_of_a_sharded_jit():
    optimizer, params = ours(), jax.device_put(start, jax.NamedSharding(AUTO, P("rows")))
    state, train = optimizer.init(params), jax.jit(lambda *given: run(optimizer, *given))
    try:
        jax.block_until_ready(train(params, targets * np.nan, state))
    except (ValueError, jax.errors.JaxRuntimeError) as error:
        assert "holds NaN" in str(error)
    else:
        raise AssertionError("A gradient of NaN was taken.")
    agrees(optimizer, *train(params, targets, state))


@check
def an_ensemble_skips_what_is_not_finite():
    inner, members = ours(), stacked(start)
    optimizer, spoiled = optax.apply_if_finite(inner, 1), stacked(targets)
    spoiled[-1, 0] = np.nan
    for over_members in jax.vmap, jax.pmap:
        trained = over_members(lambda *given: run(optimizer, *given))(members, spoiled)
        agrees(inner, *last(trained), targets=targets[1:])


@check
def the_barrier_waits_under_a_mesh_and_guards():
    calls, arrays = [], [np.ones(1)] * FEWEST_ARRAYS

    def note(*arrays):
        calls.append(None)
        return arrays[:1]

    jax.jit(lambda arrays: call(note, arrays[:1], *arrays))(arrays)
    with jax.set_mesh(EXPLICIT), jax.no_tracing(), jax.transfer_guard("disallow_explicit"):
        jax.effects_barrier()
    assert len(calls) == 1


for name in sys.argv[3:] or CHECKS:
    print(name, flush=True)
    CHECKS[name]()

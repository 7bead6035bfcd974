"""A script that is run again with the same `id`."""

import itertools
import uuid
from contextlib import suppress

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradwire
from gradwire.jax import RemoteState, remote
from tests.client.ctrl_c import CtrlC
from tests.jax_adapter.models import (
    OPTIONS,
    adamw,
    assert_close,
    assert_same,
    batches,
    eagerly,
    network,
    train,
)

pytestmark = pytest.mark.slow

DATA = batches(6)
RATE = optax.linear_schedule(0.05, 0.01, 6)


@pytest.fixture
def script(client):
    id = uuid.uuid4().hex
    return lambda **options: remote("adamw", client=client, id=id, **OPTIONS | options)


@pytest.fixture(scope="module")
def calm():
    return eagerly(adamw(), DATA)[0]


@pytest.mark.parametrize("resume", [None, True, False])
def test_init_changes_nothing_and_a_saved_state_then_wins(script, calm, resume):
    saved = jax.device_get(eagerly(script(), DATA[:3]))
    optimizer = script(resume=resume)
    optimizer.init(network(7))
    assert_same(optimizer.session(saved[1]).params(), saved[0])
    assert_close(eagerly(optimizer, DATA[3:], saved)[0], calm)


def test_a_state_that_release_0_1_0_saved(script, calm):
    optimizer = script()
    params, state = eagerly(optimizer, DATA[:3])
    id = np.frombuffer(optimizer.session(state).id.encode().ljust(128, b"\0"), np.uint8)
    saved = RemoteState(id, np.int32(3), np.int32(3), np.int32(1543888204))
    assert_close(eagerly(script(), DATA[3:], (params, saved))[0], calm)


def test_the_count_sets_a_loop_and_the_schedules_of_a_chain(script):
    def chain(inner):
        return optax.chain(optax.scale_by_schedule(lambda count: 1 + count), inner)

    eagerly(chain(script(lr=RATE)), DATA[:3])
    optimizer = script(lr=RATE, resume=True)
    state = chain(optimizer).init(network(7))
    count = optimizer.count(state)
    carry = optimizer.load(state, network(7)), optax.tree.set(state, count=jnp.int32(count))
    params, _ = eagerly(chain(optimizer), DATA[count:], carry)
    assert_close(params, eagerly(chain(adamw(RATE)), DATA)[0])


def test_without_load_the_first_update_brings_the_sessions_weights(script, calm, caplog):
    eagerly(script(), DATA[:3])
    assert_close(train(script(resume=True), DATA[2:])[0], calm)
    assert "skipped" in caplog.text


def test_a_chain_that_scales_that_update_cannot_spoil_the_session(script):
    trained, state = eagerly(script(), DATA[:3])
    optimizer = script(resume=True)
    with pytest.raises(gradwire.Conflict, match=r"optimizer\.load"):
        eagerly(optax.chain(optimizer, optax.scale(0.5)), DATA)
    assert_same(optimizer.session(state).params(), trained)


def test_starting_over_takes_the_scripts_weights_and_settings(script, calm):
    eagerly(script(eps=0.5), DATA[:3])
    optimizer = script(resume=False)
    state = optimizer.init(network())
    params, state = eagerly(optimizer, DATA, (optimizer.load(state, network()), state))
    assert_close(params, calm)
    assert optimizer.session(state).info()["updates"] == optimizer.count(state) == 6


def test_looking_at_the_sessions_weights_is_not_choosing_them(script):
    eagerly(script(), DATA[:3])
    optimizer = script()
    state = optimizer.init(network())
    optimizer.load(state, network())
    with pytest.raises(gradwire.Conflict, match=r"resume=True.*resume=False"):
        eagerly(optimizer, DATA, (network(), state))


def test_resuming_needs_an_id(client):
    with pytest.raises(gradwire.Invalid, match="give its `id`"):
        remote(client=client, resume=True).init(network())


@pytest.mark.parametrize("resume", [None, True])
def test_a_worker_must_load_its_teams_weights(script, calm, resume):
    team = {"workers": {"mode": "async"}}
    eagerly(script(worker="a", **team), DATA[:3])
    joiner = script(worker="b", resume=resume, **team)
    state = joiner.init(network())
    for params in network(), None:
        with pytest.raises(gradwire.Conflict, match=r"optimizer\.load"):
            joiner.update(network(), state, params)
    assert_close(eagerly(joiner, DATA[3:], (joiner.load(state, network()), state))[0], calm)


def test_a_team_that_has_stopped_can_start_over(script, calm):
    team = {"workers": {"mode": "async"}, "worker": "a"}
    eagerly(script(**team), DATA[:3])
    assert_close(eagerly(script(resume=False, **team), DATA)[0], calm)


def test_a_stack_of_states_must_be_of_one_session(client):
    optimizer = remote("sgd", client=client)
    states = [optimizer.init(jnp.ones(1)) for _ in range(2)]
    copies, members = (jax.tree.map(lambda *a: jnp.stack(a), states[0], s) for s in states)
    checkpoint = optimizer.session(copies).checkpoint()
    assert optimizer.restore(copies, checkpoint).calls.tolist() == [0, 0]
    with pytest.raises(gradwire.Invalid, match="one member's"):
        optimizer.session(members)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_ctrl_c_at_any_place_counts_an_update_once(client, dtype):
    optimizer, params = remote("sgd", client=client, lr=1), jnp.zeros(2, dtype)
    state, grads = optimizer.init(params), [jnp.full(2, sign, dtype) for sign in (1, 1, -1, -1)]
    for place in itertools.count():
        grad = grads[place % 4]  # Equal ones in a row must not be taken for repeats.
        with suppress(KeyboardInterrupt), CtrlC(place) as ctrl_c:
            optimizer.update(grad, state, params)
        updates, state = optimizer.update(grad, state, params)
        assert_same(updates, -grad)
        params += updates
        if not ctrl_c.pressed:
            break
    assert optimizer.session(state).info()["updates"] == optimizer.count(state) == place + 1


def test_a_session_without_a_name_can_be_resumed_by_its_id(client, calm):
    first = remote("adamw", client=client, **OPTIONS)
    id = first.session(eagerly(first, DATA[:3])[1]).id
    optimizer = remote("adamw", client=client, id=id, resume=True, **OPTIONS)
    state = optimizer.init(network())
    assert_close(eagerly(optimizer, DATA[3:], (optimizer.load(state, network()), state))[0], calm)


def test_a_first_state_does_not_load_the_template_of_a_trained_run(script):
    optimizer, params = script(), {"w": jnp.zeros(2)}
    first = optimizer.init(params)
    optimizer.update({"w": jnp.ones(2)}, first, params)
    with pytest.raises(gradwire.StepConflict, match="resume=True"):
        script().load(first, params)

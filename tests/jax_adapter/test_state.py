"""Each step counts once: through lost replies, reused states, resumes and other workers."""

import uuid
from concurrent.futures import ThreadPoolExecutor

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
    eagerly,
    network,
    stepper,
    train,
)
from tests.support import proxy as faults

pytestmark = pytest.mark.slow

DATA = batches(6)


def optimizer_on(client, **options):
    return remote("adamw", client=client, **OPTIONS | options)


@pytest.fixture(scope="module")
def calm(client):
    return eagerly(optimizer_on(client), DATA)[0]


def test_lost_replies_under_jit(client, proxied, proxy):
    for fault in faults.drop_reply, faults.cut_reply, faults.duplicate, faults.drop_request:
        proxy.once(fault, "/step")
    assert_same(train(optimizer_on(proxied), DATA)[0], train(optimizer_on(client), DATA)[0])


def test_an_update_that_failed_can_be_called_again(impatient, proxy, calm):
    optimizer = optimizer_on(impatient)
    carry = eagerly(optimizer, DATA[:2])
    proxy.choose = lambda _: faults.drop_reply
    with pytest.raises(gradwire.Unreachable):
        eagerly(optimizer, DATA[2:], carry)
    proxy.choose = lambda _: faults.relay
    assert_same(eagerly(optimizer, DATA[2:], carry)[0], calm)


def test_tracing_and_compiling_send_nothing(proxied, proxy):
    optimizer, params = optimizer_on(proxied), network()
    state = jax.eval_shape(lambda: optimizer.init(params))
    jax.jit(stepper(optimizer)).lower((params, state), DATA[0]).compile()
    assert not proxy.requests


def test_a_warm_up_call_counts_once(proxied, proxy, calm):
    optimizer = optimizer_on(proxied)
    carry = network(), optimizer.init(network())
    eagerly(optimizer, DATA[:1], carry)
    assert_same(eagerly(optimizer, DATA, carry)[0], calm)
    assert proxy.count("/step") == 6


def test_a_used_state_is_refused_and_the_run_goes_on(client, calm):
    optimizer = optimizer_on(client)
    first = eagerly(optimizer, DATA[:1])
    second = eagerly(optimizer, DATA[1:2], first)
    with pytest.raises(gradwire.StepConflict, match="used already"):
        eagerly(optimizer, DATA[5:], first)
    third = eagerly(optimizer, DATA[2:3], second)
    with pytest.raises(gradwire.StepConflict, match="used already"):
        eagerly(optimizer, DATA[1:2], first)
    assert_same(eagerly(optimizer, DATA[3:], third)[0], calm)


def test_a_token_beside_a_client_is_refused(client):
    with pytest.raises(gradwire.Invalid, match="Give either"):
        remote("sgd", client=client, token="another")


def test_multisteps_is_refused_by_name(client):
    with pytest.raises(Exception, match=r"optax\.MultiSteps, use accumulate="):
        train(optax.MultiSteps(optimizer_on(client), 3), DATA)


def test_a_refused_gradient_changes_nothing(client, calm):
    optimizer = optimizer_on(client)
    carry = eagerly(optimizer, DATA[:2])
    with pytest.raises(gradwire.Invalid, match="gain"):
        eagerly(optimizer, DATA[:1] * np.nan, carry)
    assert_same(eagerly(optimizer, DATA[2:], carry)[0], calm)


def test_a_saved_state_goes_on_elsewhere_unless_the_session_has_moved(client, calm):
    saved = jax.device_get(eagerly(optimizer_on(client), DATA[:3]))
    with pytest.raises(gradwire.Invalid, match="other settings"):
        eagerly(optimizer_on(client, lr=1), DATA[3:], saved)
    assert_same(eagerly(optimizer_on(client), DATA[3:], saved)[0], calm)
    with pytest.raises(gradwire.StepConflict, match=r"step 3 .* at step 6"):
        eagerly(optimizer_on(client), DATA[3:], saved)


@pytest.mark.parametrize("where", ["moved on", "gone", "new"])
def test_a_checkpoint_resumes_a_chain_and_its_schedule(client, where):
    optimizer = optimizer_on(client, lr=optax.linear_schedule(0.05, 0, 6))
    chain = optax.chain(optax.clip(0.1), optimizer)
    carry = eagerly(chain, DATA[:3])
    checkpoint = optimizer.session(carry[1]).checkpoint()
    expected, state = eagerly(chain, DATA[3:], carry)
    if where == "gone":
        optimizer.session(state).delete()
    elif where == "new":
        state = chain.init(network(7))
    state = optimizer.restore(state, checkpoint)
    params = optimizer.load(state, network(7))
    assert_same(eagerly(chain, DATA[3:], (params, state))[0], expected)


def test_a_joiner_never_overwrites_the_sessions_parameters(client, calm):
    id = uuid.uuid4().hex
    eagerly(optimizer_on(client, id=id), DATA[:3])
    joiner = optimizer_on(client, id=id)
    state = joiner.init(network())
    for params in network(), None:
        with pytest.raises(gradwire.Conflict, match=r"resume=True.*resume=False"):
            joiner.update(network(), state, params)
    assert_same(eagerly(joiner, DATA[3:], (joiner.load(state, network()), state))[0], calm)


@pytest.mark.parametrize("loads", [True, False])
@pytest.mark.parametrize("change", ["restore", "set_params"])
def test_parameters_changed_through_the_session_reach_the_caller(client, calm, change, loads):
    optimizer = optimizer_on(client)
    start = network(), optimizer.init(network())
    checkpoint = optimizer.session(start[1]).checkpoint()
    params, state = eagerly(optimizer, DATA[:3], start)
    argument = checkpoint if change == "restore" else jax.device_get(network(7))
    getattr(optimizer.session(state), change)(argument)
    if loads:
        params = optimizer.load(state, params)
    params, state = eagerly(optimizer, DATA, (params, state))
    assert_close(params, optimizer.session(state).params())
    if loads and change == "restore":
        assert_same(params, calm)


@pytest.mark.parametrize("takes", [True, False])
def test_load_gives_what_other_workers_have_made_of_the_parameters(client, takes):
    shared = {"id": uuid.uuid4().hex, "workers": {"mode": "async"}}
    idle, busy = (optimizer_on(client, worker=name, **shared) for name in "ab")
    state = idle.init(network())
    theirs, _ = eagerly(busy, DATA[:3])
    loaded = idle.load(state, network())
    assert_same(loaded, idle.session(state).params())
    assert_close(loaded, theirs)
    with pytest.raises(gradwire.Invalid, match="Give this update `params`"):
        idle.update(network(), state)
    params, state = eagerly(idle, DATA[3:4], (loaded if takes else network(), state))
    assert_close(params, idle.session(state).params())
    assert idle.session(state).history()[-1]["staleness"] == (0 if takes else 3)


def test_an_export_in_another_type_has_the_master_weights_and_changes_nothing(client):
    optimizer = remote("sgd", client=client, lr=2**-12, workers={"mode": "async"}, worker="a")
    params = jnp.ones(1, jnp.bfloat16)
    updates, state = optimizer.update(params, optimizer.init(params), params)
    params = optax.apply_updates(params, updates)
    optimizer.load(state, jnp.ones(1, jnp.float8_e4m3fn))
    assert optimizer.load(state, jnp.ones(1)) == 1 - 2**-12
    _, state = optimizer.update(params, state, params)
    assert optimizer.load(state, jnp.ones(1)) == 1 - 2**-11


def test_async_workers_share_one_count_for_an_optax_schedule(client):
    shared = {"id": uuid.uuid4().hex, "workers": {"mode": "async"}, "lr": lambda k: k / 1024}
    workers = [optimizer_on(client, worker=name, **shared) for name in "ab"]
    carries = [(network(), worker.init(network())) for worker in workers]
    for turn, x in enumerate(DATA):
        carries[turn % 2] = eagerly(workers[turn % 2], [x], carries[turn % 2])
    # Each has the count of its own last reply.
    history = workers[0].session(carries[0][1]).history()
    assert [1024 * point["lr"] for point in history] == [0, 0, 1, 2, 3, 4]


def test_a_restore_takes_every_workers_schedule_back(client):
    shared = {"id": uuid.uuid4().hex, "workers": {"mode": "async"}, "lr": lambda k: k / 1024}
    first, second = (optimizer_on(client, worker=name, **shared) for name in "ab")
    state = first.init(network())
    checkpoint = first.session(state).checkpoint()
    carry = eagerly(second, DATA)
    first.restore(state, checkpoint)
    eagerly(second, DATA[:3], carry)
    assert [1024 * point["lr"] for point in first.session(state).history()] == [0, 1]


def test_an_update_counts_once_if_asking_for_the_count_fails(client, impatient, proxy):
    shared = {"id": uuid.uuid4().hex, "workers": {"mode": "async"}}
    idle, busy = (
        optimizer_on(impatient, worker="a", **shared),
        optimizer_on(client, worker="b", **shared),
    )
    state = idle.init(network())
    eagerly(busy, DATA[:1])
    carry = idle.load(state, network()), state
    proxy.choose = lambda sent: faults.drop_reply if sent.command == "GET" else faults.relay
    with pytest.raises(gradwire.Unreachable):
        eagerly(idle, DATA[1:2], carry)
    proxy.choose = lambda _: faults.relay
    params, state = eagerly(idle, DATA[1:2], carry)
    assert idle.session(state).settings["updates"] == 2
    assert_close(params, idle.session(state).params())


def test_a_caller_that_is_alone_may_change_what_it_has_loaded(client):
    id = uuid.uuid4().hex
    eagerly(optimizer_on(client, id=id), DATA[:3])
    optimizer = optimizer_on(client, id=id)
    state = optimizer.init(network())
    halved = jax.tree.map(lambda array: array / 2, optimizer.load(state, network()))
    params, state = eagerly(optimizer, DATA[:1], (halved, state))
    assert_same(params, optimizer.session(state).params())


def test_only_sessions_without_a_name_expire(client):
    for id, days in (None, 30), (uuid.uuid4().hex, None):
        optimizer = optimizer_on(client, id=id)
        settings = optimizer.session(optimizer.init(network())).info()
        assert settings["ttl_seconds"] == (days and days * 86_400)


def test_the_eval_view(client):
    optimizer = optimizer_on(client, ema=0.5)
    params, state = eagerly(optimizer, DATA)
    shipped = optimizer.load(state, params, view="eval")
    assert_same(shipped, optimizer.session(state).params("eval"))
    assert shipped["gain"] != params["gain"]


def test_sync_workers_match_one_large_batch(client):
    shared = {"id": uuid.uuid4().hex, "workers": {"mode": "sync", "count": 2}}

    def work(rank):
        optimizer = optimizer_on(client, worker=rank, **shared)
        state = optimizer.init(network())
        return eagerly(optimizer, DATA[:, rank::2], (network(), state))[0]

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(work, range(2))
    assert_same(first, second)
    assert_close(first, train(adamw(), DATA)[0])


def test_a_look_at_the_session_does_not_undo_leaving(client):
    params = {"w": jnp.zeros(2)}
    optimizer = remote("sgd", client=client, worker="a", workers={"mode": "sync", "count": 2})
    state = optimizer.init(params)
    optimizer.session(state).leave()
    optimizer.load(state, params)
    (member,) = optimizer.session(state).info()["roster"]["members"]
    assert member["state"] == "left"


def test_async_workers_follow_the_session_and_may_not_change_it(client):
    shared = {"id": uuid.uuid4().hex, "workers": {"mode": "async"}}
    workers = [optimizer_on(client, worker=rank, **shared) for rank in range(2)]
    carries = [(network(), worker.init(network())) for worker in workers]
    for turn, x in enumerate(DATA):
        params, state = carries[turn % 2] = eagerly(workers[turn % 2], [x], carries[turn % 2])
        assert_close(params, workers[turn % 2].session(state).params())
    with pytest.raises(gradwire.Conflict, match="only by adding the updates"):
        workers[1].update(params, state, network())


def test_tags_are_a_setting_of_the_session(client):
    optimizer = optimizer_on(client, tags={"seed": 1})
    state = optimizer.init({"w": jnp.zeros(2)})
    assert optimizer.session(state).settings["tags"] == {"seed": 1}

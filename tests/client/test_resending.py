"""Lost replies, refusals, restarts and steps whose outcome is unknown."""

import asyncio
import json
import random
import signal
import threading
import time

import numpy as np
import pytest

import gradwire
from gradwire import AsyncClient, Client
from gradwire.transport.effects import Pause
from tests.client.models import ADAMW, HALVING, MIXED, SMALL, bits, draw, lose, run, start
from tests.support import proxy as faults
from tests.support.ports import free_port
from tests.support.service import Service

FAULTS = {
    "request dropped": faults.drop_request,
    "reply dropped": faults.drop_reply,
    "reply cut": faults.cut_reply,
    "duplicated": faults.duplicate,
    "chunked": faults.chunked,
    "closed": faults.close_after,
    "502": faults.answer(502),
    "504": faults.answer(504),
}
PROXY_REFUSALS = {
    "page": faults.answer(404),
    "problem": faults.answer(
        404,
        b'{"type":"about:blank","status":404,"detail":"No route."}',
        {"Content-Type": "application/problem+json"},
    ),
    "list": faults.answer(404, b"[]", {"Content-Type": "application/problem+json"}),
}
each_fault = pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
reached_or_not = pytest.mark.parametrize("reached", [True, False], ids=["applied", "lost"])


@pytest.fixture
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr(Pause, "block", lambda pause: taken.append(pause.seconds))
    return taken


@each_fault
def test_every_call_takes_effect_once(client, proxied, proxy, fault, tmp_path):
    def faulty(match):
        proxy.once(fault, match)

    faulty("POST /v1/sessions"), faulty("initial=true")
    schedule = {"name": "plateau", "patience": 1}
    session, params = start(proxied, MIXED, schedule=schedule)
    for seed in 1, 2:
        faulty("/step"), session.update(params, draw(MIXED, seed))
        faulty("/metric"), session.metric(1)
    faulty("/fork")
    copy = session.fork()
    faulty("/checkpoint"), copy.save(tmp_path / "file")
    faulty("DELETE"), copy.delete()
    faulty("/checkpoint")
    session = proxied.restore(tmp_path / "file")
    faulty("PUT"), session.set_params(params)
    assert session.update(params, draw(MIXED, 3)).step == 4
    assert bits(params) == run(client, [1, 2, 3], MIXED)


@pytest.mark.parametrize("parts", [False, True])
@pytest.mark.parametrize("wire", [None, "int8"])
def test_a_stormy_run_ends_on_the_calm_runs_bits(client, proxy, pauses, wire, parts):
    rng = random.Random(1)
    storm = [fault for fault in FAULTS.values() if fault is not faults.chunked]
    proxy.choose = lambda _: rng.choice(storm) if rng.random() < 0.25 else faults.relay
    with Client(proxy.url, parts=parts) as stormy:
        assert run(stormy, range(20), MIXED, wire=wire) == run(client, range(20), MIXED, wire=wire)
    assert pauses


def test_pauses_grow_and_honour_retry_after(proxied, proxy, pauses):
    for _ in range(12):
        proxy.once(faults.answer(503))
    proxied.optimizers()
    assert pauses[0] <= 0.02 and 1 <= pauses[-1] <= 2 and len(set(pauses)) == 12
    proxy.once(faults.answer(429, headers={"Retry-After": "7"}))
    proxied.optimizers()
    assert 7 <= pauses[-1] <= 7.02


@pytest.mark.parametrize(
    ("date", "seconds"),
    [
        ("Sun, 06 Nov 1994 08:49:37 GMT", 7),
        ("Sunday, 06-Nov-94 08:49:37 GMT", 7),
        ("Sun Nov  6 08:49:37 1994", 7),
        ("Sun, 06 Nov 1994 08:00:00 GMT", 0),
        ("soon", 0),
    ],
)
def test_retry_after_may_be_a_date_on_the_servers_clock(proxied, proxy, pauses, date, seconds):
    proxied.optimizers()
    headers = {"Date": "Sun, 06 Nov 1994 08:49:30 GMT", "Retry-After": date}
    proxy.once(faults.answer(503, headers=headers))
    proxied.optimizers()
    assert seconds <= pauses[0] <= seconds + 0.02


def test_jitter_leaves_the_callers_random_numbers_alone(proxied, proxy):
    state = random.getstate()
    proxy.once(faults.answer(502))
    start(proxied)
    assert random.getstate() == state


def test_a_service_that_never_answered_is_given_little_time():
    url = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(gradwire.Unreachable, match=f"{url}.*gradwire serve"):
        Client(url, patience=3600, first_patience=0.1).create(np.ones(1))


def test_silence_is_a_lost_reply(client, proxy):
    with Client(proxy.url, timeout=0.3, first_patience=120) as hasty:
        proxy.once(faults.Withhold(forward=True), "/step")
        assert run(hasty, [1, 2]) == run(client, [1, 2])


@pytest.mark.slow
@pytest.mark.parametrize("match", ["/step", "PUT", "GET"])
def test_a_service_that_is_always_slower_than_the_timeout_is_waited_for(client, proxy, match):
    def slow(exchange):
        reply = exchange.forward()
        time.sleep(0.3)
        exchange.reply(*reply)

    proxy.choose = lambda _: slow if match in proxy.requests[-1] else faults.relay
    with Client(proxy.url, timeout=0.1, patience=10, first_patience=10) as hasty:
        assert run(hasty, [1]) == run(client, [1])


@pytest.mark.parametrize("retry", ["by the client", "by the caller"])
def test_a_resent_delete_spares_a_later_session_of_that_id(client, proxy, retry):
    def make_another_and_drop_reply(exchange):
        faults.drop_reply(exchange)
        start(client, id=first.id)

    with Client(proxy.url, patience=120 if retry == "by the client" else 0) as own:
        first, _ = start(own)
        proxy.once(make_another_and_drop_reply, "DELETE")
        if retry == "by the caller":
            with pytest.raises(gradwire.Unreachable):
                first.delete()
        first.delete()
    assert client.session(first.id).settings["created_at"] > first.settings["created_at"]


def test_a_delete_that_arrives_late_spares_a_later_session_of_that_id(http, client, proxied, proxy):
    first, _ = start(proxied)
    proxy.once(faults.drop_request, "DELETE")
    first.delete()
    later, _ = start(client, id=first.id)
    held_up = next(each for each in proxy.requests if each.startswith("DELETE"))
    assert http.delete(held_up.removeprefix("DELETE ")).status_code == 404
    assert later.info()["created_at"] > first.settings["created_at"]


def test_a_handle_deletes_a_later_session_only_once_it_has_gone_over_to_it(client):
    first, params = start(client)
    client.session(first.id).delete()
    later, _ = start(client, id=first.id)
    first.delete()
    first.info()  # To look at the later one is not to go over to it.
    first.delete()
    assert later.info()["step"] == 0
    first.load(params)
    first.update(params, draw(SMALL, 1))
    first.delete()
    with pytest.raises(gradwire.NotFound):
        later.info()


def test_a_replica_of_the_first_release_is_asked_before_it_deletes(client, proxied, proxy):
    problem = json.dumps(gradwire.Invalid("This route takes no query string.").to_problem())
    refuse = faults.answer(422, problem.encode(), {"Content-Type": "application/problem+json"})
    proxy.choose = lambda exchange: refuse if "?created_at" in exchange.path else faults.relay
    first, _ = start(proxied)
    first.delete()
    later, _ = start(client, id=first.id)
    first.delete()
    assert later.info()["created_at"] > first.settings["created_at"]


def test_a_delete_that_never_arrived_is_resent(client, proxied, proxy):
    session, _ = start(proxied)
    proxy.once(faults.drop_request, "DELETE")
    session.delete()
    with pytest.raises(gradwire.NotFound):
        client.session(session.id)


@pytest.mark.parametrize("call", ["set_params", "restore", "import", "fork"])
def test_a_caller_whose_reply_was_lost_while_another_stepped_is_put_right(
    client, proxied, proxy, call
):
    def step_and_drop_reply(exchange):
        faults.drop_reply(exchange)
        other = client.session(id, worker="b")
        other.update(other.params(), draw(SMALL, 1))

    session, params = start(proxied, worker="a", workers={"mode": "async", "max_staleness": 0})
    id, saved = session.id + ("-copy" if call in ("import", "fork") else ""), session.checkpoint()
    proxy.once(step_and_drop_reply)
    session = {
        "set_params": lambda: session.set_params(params),
        "restore": lambda: session.restore(saved),
        "import": lambda: proxied.restore(saved, id=id, worker="a"),
        "fork": lambda: session.fork(id),
    }[call]() or session
    assert not session.update(params, draw(SMALL, 2)).applied
    assert bits(params) == bits(session.params()) == run(client, [1])


@reached_or_not
def test_a_failed_set_params_does_not_leave_the_caller_ahead(client, impatient, proxy, reached):
    session = impatient.create(params := np.zeros(1), optimizer=HALVING)
    params += 8
    lose(proxy, reached, session.set_params, params)
    assert session.update(params, [2]).applied is reached
    assert params == session.params() == (7 if reached else 0)


def test_a_gradient_from_before_others_moved_on_does_not_pass_for_fresh(client, impatient, proxy):
    settings = {"optimizer": HALVING, "workers": {"mode": "async", "max_staleness": 1}}
    session = impatient.create(params := np.zeros(1), worker="a", **settings)
    lose(proxy, True, session.update, params, [2])
    other = client.session(session.id, worker="b")
    for _ in range(3):
        other.update(other.params(), [2])
    assert not session.update(params, [100]).applied
    assert params == session.params() == -4


@pytest.mark.slow
def test_rides_out_a_restart(client):
    with Service() as service, Client(service.url) as own:
        session, params = start(own)
        session.update(params, draw(SMALL, 1))
        service.kill()
        service.start(wait=False)
        session.update(params, draw(SMALL, 2))
        assert bits(params) == bits(session.params()) == run(client, [1, 2])


@reached_or_not
@pytest.mark.parametrize("wire", [None, "bfloat16"])
@pytest.mark.parametrize(("next_seed", "applied"), [(1, [1]), (2, [1, 2])], ids=["same", "other"])
def test_the_next_update_settles_a_lost_one(
    client, impatient, proxy, reached, wire, next_seed, applied
):
    session, params = start(impatient, MIXED, wire=wire)
    grads = draw(MIXED, 1)
    lose(proxy, reached, session.update, params, grads)
    assert bits(params) == bits(draw(MIXED, 0))
    for name, array in draw(MIXED, next_seed).items():
        grads[name][...] = array
    lose(proxy, False, session.update, params, grads)
    assert session.update(params, grads).applied
    session.update(params, draw(MIXED, 3))
    assert bits(params) == run(client, [*applied, 3], MIXED, wire=wire)


@reached_or_not
@pytest.mark.parametrize(("gradient", "applied"), [(2, True), (10, False)], ids=["same", "other"])
def test_the_next_step_returns_the_lost_deltas(impatient, proxy, reached, gradient, applied):
    session = impatient.create(shapes={"w": [1]}, optimizer=HALVING)
    lose(proxy, reached, session.step, [2])
    assert (session.step([gradient]), session.last.applied) == (-1, applied)
    assert (session.step([4]), session.next_step) == (-2, 2)


@reached_or_not
@pytest.mark.parametrize("recovery", ["settle", "load", "params"])
def test_recovering_by_hand_applies_nothing_twice(client, impatient, proxy, reached, recovery):
    session, params = start(impatient)
    lose(proxy, reached, session.update, params, draw(SMALL, 1))
    if recovery == "params":
        params = session.params()
    else:
        getattr(session, recovery)(params)
        assert (bits(params), session.settle(params)) == (run(client, [1]), None)
    session.update(params, draw(SMALL, 2))
    assert bits(params) == run(client, [1, 2])


@pytest.mark.parametrize("refusal", PROXY_REFUSALS.values(), ids=PROXY_REFUSALS)
def test_a_proxys_refusal_of_a_resend_does_not_hide_the_first_try(client, proxied, proxy, refusal):
    session, params = start(proxied)
    proxy.once(faults.cut_reply), proxy.once(refusal)
    with pytest.raises(gradwire.Refused):
        session.update(params, draw(SMALL, 1))
    session.update(params, draw(SMALL, 2))
    assert bits(params) == run(client, [1, 2])


def test_a_proxys_refusal_of_a_resent_round_does_not_count_it_twice(proxied, proxy):
    rounds = gradwire.LocalRounds(proxied, model := np.zeros(1))
    model += 1
    proxy.once(faults.cut_reply), proxy.once(faults.answer(404))
    with pytest.raises(gradwire.Refused):
        rounds.sync()
    model += 0.5
    rounds.sync()
    assert model == rounds.session.params()["w"] == 1


def test_a_lost_step_that_is_refused_does_not_cost_the_next(client, impatient, proxy):
    session, params = start(impatient)
    lose(proxy, False, session.update, params, {"scale": np.nan})
    session.update(params, draw(SMALL, 1))
    assert bits(params) == run(client, [1])


@reached_or_not
def test_ctrl_c_leaves_the_session_usable(client, proxied, proxy, reached):
    session, params = start(proxied, MIXED)
    silence = proxy.once(faults.Withhold(forward=reached), "/step")

    def press():
        silence.reached.wait()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=press).start()
    with pytest.raises(KeyboardInterrupt):
        session.update(params, draw(MIXED, 1))
    signal.signal(signal.SIGINT, previous)
    session.update(params, draw(MIXED, 2))
    assert bits(params) == run(client, [1, 2], MIXED)


@reached_or_not
@pytest.mark.parametrize("parts", [False, True])
def test_a_cancelled_step_leaves_the_session_usable(client, proxy, reached, parts):
    params = draw(MIXED, 0)
    silence = proxy.once(faults.Withhold(forward=reached), "/step")

    async def train():
        async with AsyncClient(proxy.url, parts=parts) as twin:
            session = await twin.create(params, optimizer=ADAMW)
            task = asyncio.create_task(session.update(params, draw(MIXED, 1)))
            await asyncio.to_thread(silence.reached.wait)
            with pytest.raises(gradwire.Conflict, match="another step"):
                await session.update(params, draw(MIXED, 9))
            task.cancel()
            await asyncio.wait([task])
            assert bits(params) == bits(draw(MIXED, 0))
            await session.update(params, draw(MIXED, 2))
            copy = await twin.restore(await session.checkpoint())
            assert bits(await copy.params()) == bits(params)

    asyncio.run(train())
    assert bits(params) == run(client, [1, 2], MIXED)

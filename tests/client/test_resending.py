"""Lost replies, refusals, restarts and steps whose outcome is unknown."""

import asyncio
import random
import signal
import sys
import threading

import numpy as np
import pytest

import gradwire
from gradwire import AsyncClient, Client
from gradwire.transport.effects import Pause
from tests.client.models import ADAMW, HALVING, MIXED, SMALL, bits, draw, run, start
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
each_fault = pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
reached_or_not = pytest.mark.parametrize("reached", [True, False], ids=["applied", "lost"])


@pytest.fixture
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr(Pause, "block", lambda pause: taken.append(pause.seconds))
    return taken


def lose(proxy, reached, call, *arguments):
    """Make a call that gets no reply, however often it is sent."""
    proxy.choose = lambda _: faults.drop_reply if reached else faults.drop_request
    with pytest.raises(gradwire.Unreachable):
        call(*arguments)
    proxy.choose = lambda _: faults.relay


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


def test_a_proxys_refusal_of_a_resend_does_not_hide_the_first_try(client, proxied, proxy):
    session, params = start(proxied)
    proxy.once(faults.cut_reply), proxy.once(faults.answer(404))
    with pytest.raises(gradwire.Refused):
        session.update(params, draw(SMALL, 1))
    session.update(params, draw(SMALL, 2))
    assert bits(params) == run(client, [1, 2])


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


def test_ctrl_c_that_comes_as_the_deltas_are_added_does_not_count_them_twice(client):
    def press_once_moved(frame, event, _):
        if event == "return" and frame.f_code.co_name == "move":
            raise KeyboardInterrupt

    session, params = start(client)
    sys.setprofile(press_once_moved)  # Where Python handles a signal that came during the writes.
    try:
        with pytest.raises(KeyboardInterrupt):
            session.update(params, draw(SMALL, 1))
    finally:
        sys.setprofile(None)
    for seed in (1, 1, 2):
        session.update(params, draw(SMALL, seed))
    assert bits(params) == run(client, [1, 1, 2])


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

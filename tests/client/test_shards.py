"""Programs that use `shards` end with the bits of the same programs without."""

import asyncio
import multiprocessing
import random
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gradwire
from gradwire import AsyncClient, Invalid, LocalRounds, Study
from gradwire.protocol import media
from gradwire.session import new_id
from tests.client.ctrl_c import CtrlC
from tests.client.models import ADAMW, MIXED, SMALL, bits, draw, run, start
from tests.client.test_interruptions import SETTINGS, until_done
from tests.client.test_interruptions import pytestmark as after_ctrl_c

pytestmark = [pytest.mark.slow, after_ctrl_c]


@pytest.mark.parametrize("mode", ["alone", "sync"])
def test_a_step_that_ctrl_c_cuts_short_counts_once(client, any_client, mode):
    settings, rng = SETTINGS[mode] | {"wire": "int8", "clip": {"norm": 1}}, random.Random(0)
    session, params = start(any_client, MIXED, shards=3, **settings)
    until_done(calm := CtrlC(), session.update, params, draw(MIXED, 0))
    presses = 0
    for seed in range(1, 8):
        ctrl_c = CtrlC(rng.randrange(calm.places), rng.randrange(40))
        until_done(ctrl_c, session.update, params, draw(MIXED, seed))
        presses += len(ctrl_c.pressed)
    assert presses
    assert bits(params) == bits(session.params()) == run(client, range(8), MIXED, **settings)


def test_a_late_part_of_an_abandoned_attempt_costs_no_patience(client, http, impatient, proxy):
    def with_a_late_part(exchange):
        answer = exchange.forward()
        path = re.sub(r"/parts/\w+/", "/parts/abandoned/", exchange.path)
        late = http.put(path, content=exchange.body, headers={"Content-Type": media.RAW})
        exchange.reply(*answer if late.is_success else (500, {}, b""))

    session, params = start(impatient, shards=2)
    proxy.once(with_a_late_part, "PUT ")
    session.update(params, draw(SMALL, 0))
    assert proxy.count(f"POST /v1/sessions/{session.id}/step") == 2
    assert bits(params) == run(client, [0])


def test_a_team_of_tasks(client, urls):
    async def work(url, id, worker, shards):
        async with AsyncClient(url) as own:
            params, team = draw(MIXED, 0), {"mode": "sync", "count": 2}
            settings = {"optimizer": ADAMW, "workers": team, "shards": shards}
            session = await own.create(params, id=id, worker=worker, **settings)
            for step in range(3):
                await session.update(params, draw(MIXED, 2 * step + worker))
            assert bits(await session.params()) == bits(params)
            return bits(params)

    async def both(shards):
        id = new_id()
        return await asyncio.gather(work(urls, id, 0, shards), work(urls[1], id, 1, shards))

    assert asyncio.run(both(3)) == asyncio.run(both(1))


def test_threads_and_a_forked_child_share_a_client(client, any_client):
    def check(_=None):
        assert run(any_client, range(3), shards=3) == expected

    expected = run(client, range(3))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check, range(3)))
    (child := multiprocessing.get_context("fork").Process(target=check)).start()
    check()
    child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize(("before", "after"), [(4, 2), (2, 4), (3, 1), (1, 3)])
@pytest.mark.parametrize("by_itself", [False, True])
def test_a_caller_follows_a_session_that_is_cut_anew(client, before, after, by_itself):
    session, params = start(client, shards=before)
    session.update(params, draw(SMALL, 0))
    file = session.fork(shards=after).checkpoint()
    session.delete()
    if by_itself:
        session.restore(file)
    else:
        client.restore(file, id=session.id)
        with pytest.raises(gradwire.Refused):
            session.update(params, draw(SMALL, 1))
    session.load(params)
    session.update(params, draw(SMALL, 1))
    assert bits(params) == run(client, range(2))


def train_locally(rounds, params, seeds):
    for seed in seeds:
        for name, change in draw(MIXED, seed).items():
            params[name] += change
        rounds.step()


@pytest.mark.parametrize("timing", [{}, {"fragments": 2, "delay": 1, "wire": "int4"}], ids=str)
def test_local_rounds_go_on_with_their_own_shards_from_any_state(client, any_client, timing):
    def make(client, **settings):
        params = draw(MIXED, 0)
        return LocalRounds(client, params, "diloco", local_steps=2, **timing, **settings), params

    calm, expected = make(client)
    train_locally(calm, expected, range(9))
    id, state = new_id(), None
    for part, shards in enumerate([3, 1, 2]):
        rounds, params = make(any_client, id=id, shards=shards)
        if state:
            rounds.load_state_dict(state)
        train_locally(rounds, params, range(3 * part, 3 * part + 3))
        state = rounds.state_dict()
        assert rounds.session.info()["shards"] == shards
    assert bits(params) == bits(expected)


def test_a_study(client, any_client):
    def ending(client, **settings):
        def train(turn):
            for name, change in draw(SMALL, turn.seed).items():
                params[name] += change
            return {"weight": turn.client + 1}

        params, sampling = draw(SMALL, 0), {"clients": 6, "per_round": 3, "dropout": 0.3}
        study = Study(client, params, "fedadam", **sampling, **settings)
        return study.run(3, train, params["bias"].sum), bits(params)

    assert ending(any_client, shards=3) == ending(client)


def test_minimize_says_why_it_cannot(client):
    with pytest.raises(Invalid, match="minimize cannot be used with shards"):
        gradwire.minimize(lambda x: (x @ x, 2 * x), np.ones(4), client=client, shards=2)

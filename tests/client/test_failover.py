"""Several URLs: which replica a session uses, and what happens when that one fails."""

import asyncio
import itertools
import os
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import numpy as np
import pytest

import gradwire
from gradwire import AsyncClient, Client
from gradwire.session import new_id
from gradwire.transport.effects import Pause, blocking
from gradwire.transport.messages import Request
from gradwire.transport.placement import place, stable_hash
from gradwire.transport.tasks import Task
from tests.client.models import ADAMW, HALVING, MIXED, SMALL, bits, draw, run, start
from tests.support import proxy as faults
from tests.support.ports import free_port
from tests.support.proxy import Proxy
from tests.support.redis_relay import Relay
from tests.support.service import Service

FOREVER = 3600


@pytest.fixture(scope="module")
def spare(redis):
    with Service(redis=redis.url) as spare:
        yield spare


@pytest.fixture
def mortal(spare):
    """A second replica beside `service`, which a test may kill or pause."""
    if not spare.is_ready():
        spare.restart()
    return spare


@pytest.fixture
def fronts(service, mortal):
    """A proxy in front of each of the two replicas, by URL."""
    with Proxy(service.port) as one, Proxy(mortal.port) as other:
        yield {one.url: one, other.url: other}


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr(Pause, "block", lambda _: pytest.fail("The client paused."))


@pytest.fixture
def quick_checks(monkeypatch):
    monkeypatch.setattr("gradwire.transport.health._QUIET_SECONDS", 0.05)
    monkeypatch.setattr("gradwire.transport.health._CHECK_SECONDS", 0.3)
    monkeypatch.setattr("gradwire.transport.fleet._TICK_SECONDS", 0.02)


@contextmanager
def paused(replica):
    os.killpg(replica.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.killpg(replica.pid, signal.SIGCONT)


def where(client, id, offset=0):
    return client.link.pinned(id, offset).endpoint.url


def id_on(client, url):
    """A new id whose session belongs on this replica."""
    unused = Client(client.url)
    return next(id for id in iter(new_id, None) if where(unused, id) == url)


def wait_until(is_so):
    while not is_so():
        time.sleep(0.01)


def nowhere():
    return f"http://127.0.0.1:{free_port()}"


@pytest.mark.parametrize(
    "urls",
    ["a:1,b:2", " b:2 , http://a:1/v1/, ", "a:1,,A:1,b:2", ["b:2", "a:1"], ("a:1,b:2", "b:2")],
)
def test_the_forms_of_a_list(urls, monkeypatch):
    assert Client(urls).url == Client(Client(urls).url).url == "http://a:1,http://b:2"
    monkeypatch.setenv("GRADWIRE_URL", urls if isinstance(urls, str) else ",".join(urls))
    assert AsyncClient().url == "http://a:1,http://b:2"


@pytest.mark.parametrize("urls", [[], " , ", [""], "a,ftp://b", ["a", None], b"a", 8000])
def test_a_bad_list_is_refused(urls):
    with pytest.raises(gradwire.Invalid, match="URL"):
        Client(urls)


def test_every_process_and_release_places_a_name_alike():
    assert stable_hash("abc") == 0xBA7816BF8F01CFEA
    places = [where(Client("c,a,b"), "abc", offset) for offset in range(4)]
    assert places == [f"http://{'abc'[(0xBA7816BF8F01CFEA + k) % 3]}" for k in range(4)]


def test_only_the_displaced_move_and_they_spread_evenly():
    for alive, key in itertools.product(itertools.product([True, False], repeat=4), range(12)):
        if any(alive):
            homes = {offset: (key + offset) % 4 for offset in range(11)}
            assert all(place(key, k, alive) == home for k, home in homes.items() if alive[home])
            moved = Counter(place(key, k, alive) for k, home in homes.items() if not alive[home])
            shares = [moved.pop(number, 0) for number in range(4) if alive[number]]
            assert not moved and max(shares) - min(shares) <= 1
    assert {place(key, 0, [False, True, True]) for key in range(0, 12, 3)} == {1, 2}


def test_a_session_keeps_to_its_replica(fronts):
    with Client(list(fronts)) as both:
        for home in fronts.values():
            session, params = start(both, id=(id := id_on(both, home.url)))
            session.update(params, draw(SMALL, 1))
            both.restore(both.session(id).checkpoint(), id=id, replace=True).delete()
            assert [front for front in fronts.values() if front.count("/v1/")] == [home]
            home.requests.clear()


def test_dead_urls_use_up_no_patience(client, service, no_pauses):
    with Client([nowhere(), service.url, nowhere()], patience=0) as some:
        dead = next(url for url in some.url.split(",") if url != service.url)
        assert run(some, [1, 2], id=id_on(some, dead)) == run(client, [1, 2])


def test_the_error_names_every_url():
    with Client(urls := [nowhere(), nowhere(), nowhere()], patience=0.1) as lost:
        with pytest.raises(gradwire.Unreachable, match="gradwire serve") as raised:
            lost.sessions()
        assert all(f"{url} (" in str(raised.value) for url in urls)


def test_refusals_and_missing_workers_move_nothing(fronts):
    with Client(list(fronts), patience=0) as both:
        workers = {"mode": "sync", "count": 2, "timeout_seconds": 0.05}
        session, params = start(both, workers=workers, worker="a")
        with pytest.raises(gradwire.Invalid):
            session.patch(optimizer={"lr": -1})
        with pytest.raises(gradwire.WorkersMissing):
            session.update(params, draw(SMALL, 1))
        assert sum(front.count("/v1/") > 0 for front in fronts.values()) == 1


@pytest.mark.parametrize("parts", [False, True], ids=["whole", "in parts"])
@pytest.mark.parametrize("fault", [faults.drop_reply, faults.answer(502)], ids=["lost", "502"])
def test_each_call_counts_once_though_another_replica_gets_the_resend(client, fronts, fault, parts):
    def fail_once(match):
        """Wherever the next such request goes, it fails, however often it is sent there."""
        victim = []

        def choose(exchange):
            if match in f"{exchange.command} {exchange.path}":
                victim.append(exchange.server)
                if victim[0] is exchange.server:
                    return fault
            return faults.relay

        for front in fronts.values():
            front.choose = choose
        return victim

    def across(match, call, *arguments, **options):
        reached = fail_once(match)
        result = call(*arguments, **options)
        assert len(set(reached)) == 2
        return result

    with Client(list(fronts), parts=parts, first_patience=FOREVER) as both:
        session, params = across("POST /v1/sessions", start, both, MIXED)
        across("/step", session.update, params, draw(MIXED, 1))
        checkpoint = across("/checkpoint", session.checkpoint)
        restored = across("/checkpoint", both.restore, checkpoint)
        fork = across("/fork", restored.fork)
        across("/step", fork.update, params, draw(MIXED, 2))
        assert bits(params) == bits(fork.params()) == run(client, [1, 2], MIXED)
        for each in session, restored, fork:
            across(each.id, each.delete)
            assert not client.sessions(each.id)


def test_a_failure_in_one_view_moves_all_views_at_once(service, no_pauses):
    with Client([service.url, nowhere(), nowhere()], patience=0) as some:
        link, request = some.link.pinned("x"), Request("GET", "/schedules", {})

        def attempt(scale):
            with ExitStack() as stack:
                sendings = [link.pinned("x", k).pipeline([request], scale) for k in range(3)]
                tasks = [stack.enter_context(closing(Task(each))) for each in sendings]
                for task in tasks:
                    yield from task.run_to_socket()
                for task in tasks:
                    assert (yield from task.finish()).status == 200

        blocking(link.resend)(attempt)
        assert {where(some, "x", k) for k in range(3)} == {service.url}


def train_team(clients, id, disturb=lambda: None):
    """Two sync workers. `disturb` runs while the first waits in the second round."""
    settings = {"id": id, "workers": {"mode": "sync", "count": 2, "timeout_seconds": FOREVER}}
    (a, mine), (b, theirs) = (
        start(client, MIXED, worker=name, **settings)
        for name, client in zip("ab", clients, strict=True)
    )
    with ThreadPoolExecutor(1) as pool:
        for seed in 1, 2, 3:
            waiting = pool.submit(a.update, mine, draw(MIXED, seed))
            if seed == 2:
                wait_until(lambda: b.info()["roster"]["waiting_for"] == ["b"])
                disturb()
            b.update(theirs, draw(MIXED, 10 + seed))
            waiting.result()
    assert bits(mine) == bits(theirs) == bits(a.params())
    return bits(mine)


@pytest.fixture(scope="module")
def calm_team(client):
    return train_team([client, client], new_id())


@pytest.mark.parametrize("parts", [False, True], ids=["whole", "in parts"])
def test_a_team_leaves_a_paused_replica_and_returns(
    service, mortal, calm_team, quick_checks, parts
):
    urls, options = [service.url, mortal.url], {"parts": parts, "timeout": FOREVER}
    with Client(urls, **options) as one, Client(urls[::-1], **options) as other:
        id = id_on(one, mortal.url)
        with ExitStack() as stack:
            ended = train_team([one, other], id, lambda: stack.enter_context(paused(mortal)))
        assert ended == calm_team
        wait_until(lambda: where(one, id) == where(other, id) == mortal.url)
        # The replica has now read the requests that were given up on, too.
        assert bits(one.session(id).params()) == calm_team


def test_asyncio_leaves_a_paused_first_url(client, service, mortal, quick_checks):
    async def train():
        async with AsyncClient([service.url, mortal.url], timeout=FOREVER) as both:
            params, id = draw(SMALL, 0), id_on(both, mortal.url)
            session = await both.create(params, id=id, optimizer=ADAMW)
            await session.update(params, draw(SMALL, 1))
            return bits(params)

    with paused(mortal):
        assert asyncio.run(train()) == run(client, [1])


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_leaves_a_paused_replica(service, mortal, quick_checks):
    with Client([service.url, mortal.url], timeout=FOREVER) as both:
        session = both.create(params := np.zeros(1), id=id_on(both, mortal.url), optimizer=HALVING)
        with paused(mortal):
            if not (child := os.fork()):
                try:
                    session.update(params, [2])
                finally:
                    os._exit(0)
            os.waitpid(child, 0)
        assert session.params() == -1


def test_killing_a_replica_changes_no_bit(client, service, mortal, calm_team):
    """A team and two lone callers, one of them in parts, are all on the replica when it dies."""
    urls, seeds, under_way = [service.url, mortal.url], range(1, 30), threading.Barrier(3)

    def train(parts):
        with Client(urls, parts=parts) as both:
            session, params = start(both, MIXED, id=id_on(both, mortal.url))
            for seed in seeds:
                if seed == 3:
                    under_way.wait()
                session.update(params, draw(MIXED, seed))
            assert bits(session.params()) == bits(params)
            return bits(params)

    def kill():
        under_way.wait()
        time.sleep(0.01)
        mortal.kill()

    with Client(urls) as both, ThreadPoolExecutor(2) as pool:
        alone = pool.map(train, [False, True])
        assert train_team([both, both], id := id_on(both, mortal.url), kill) == calm_team
        assert list(alone) == [run(client, seeds, MIXED)] * 2
        assert where(both, id) == service.url


def test_a_waiting_worker_leaves_a_replica_that_shuts_down(service, mortal, calm_team, no_pauses):
    with Client([service.url, mortal.url]) as both:
        assert train_team([both, both], id_on(both, mortal.url), mortal.terminate) == calm_team


def test_a_replica_without_its_store_is_left(client, service, redis):
    with ExitStack() as stack:
        relay = stack.enter_context(Relay(redis))
        cut_off = stack.enter_context(Service(redis=relay.url))
        both = stack.enter_context(Client([service.url, cut_off.url], patience=0))
        session, params = start(both, id=id_on(both, cut_off.url))
        session.update(params, draw(SMALL, 1))
        relay.__exit__()
        session.update(params, draw(SMALL, 2))
        assert (bits(params), where(both, session.id)) == (run(client, [1, 2]), service.url)

"""A round's deltas, or an async worker's parameters, come down while gradients still go up."""

import asyncio
import secrets
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest

from gradwire import AsyncClient, Client
from tests.client.models import ADAMW, MIXED, bits, draw
from tests.support.proxy import Proxy, answer, cut_reply, drop_reply, relay
from tests.support.redis_servers import wait_until
from tests.workers.team import FOREVER, together

PART, SIZE = 256, 700
RAW = {"Content-Type": "application/octet-stream"}
GRADIENTS = {name: np.arange(SIZE) * factor for name, factor in zip("abc", (1, 8, 64), strict=True)}


class Round:
    """The first round of a session in which a delta is minus the sum of the gradients."""

    def __init__(self, form, http, pool, settings=None, **workers):
        shapes = {"shapes": [{"name": "w", "shape": [SIZE]}], "reduce": "sum"}
        self.team = form("sync", {"w": [0] * SIZE}, shapes | (settings or {}), **workers)
        self._http, self._pool, self.path = http, pool, f"/v1/sessions/{self.team.id}"

    def put(self, worker, *indices, upload="first", factor=1.0, **fields):
        for index in indices:
            values = factor * GRADIENTS[worker][index * PART : (index + 1) * PART]
            query = {"step": 0, "worker": worker, "part_size": PART, **fields}
            route = f"{self.path}/parts/{upload}/{index}"
            reply = self._http.put(route, params=query, content=values.tobytes(), headers=RAW)
            assert reply.status_code == 204, reply.text

    def commit(self, worker, upload="first", **fields):
        query = {"step": 0, "worker": worker, "part_size": PART, "upload": upload, **fields}
        query["previewed"] = True
        return self._pool.submit(self._http.post, f"{self.path}/step", params=query)

    def ask(self, index, url="", **fields):
        query = {"step": 0, "part_size": PART, **fields}
        return self._pool.submit(self._http.get, f"{url}{self.path}/deltas/{index}", params=query)

    def get(self, index, **fields):
        """The part's basis, and its second value over the first worker's."""
        reply = self.ask(index, **fields).result()
        assert reply.status_code == 200, reply.text
        values, start = np.frombuffer(reply.content), index * fields.get("part_size", PART)
        return reply.headers["gradwire-basis"], values[1] / (start + 1)


@pytest.fixture
def open_round(form, http):
    with ThreadPoolExecutor(8) as pool:
        rounds = []
        yield lambda **options: rounds.append(Round(form, http, pool, **options)) or rounds[-1]
        for each in rounds:
            each.team.call("DELETE")  # This ends any wait.


def final_bases(*commits):
    (headers,) = {
        tuple(commit.result().headers[f"gradwire-{name}"] for name in ("body", "basis", "stamp"))
        for commit in commits
    }
    assert headers[0] == "previews"
    return headers[1:]


def test_a_part_comes_once_every_workers_is_in_and_before_any_commit(open_round):
    round = open_round(count=2)
    round.put("a", 0, 1, 2)
    round.put("b", 2)
    waiting = round.ask(1)
    basis, delta = round.get(2)
    assert delta == -9 and not waiting.done()
    round.put("b", 1)
    assert waiting.result().headers["gradwire-basis"] == basis
    assert round.team.call("GET")["step"] == 0 and not any(round.team.params()["w"])
    round.put("b", 0)
    assert final_bases(round.commit("a"), round.commit("b"))[0] == basis
    assert round.team.params()["w"] == (-9 * GRADIENTS["a"]).tolist()


def test_workers_may_cut_their_gradients_differently_or_not_at_all(open_round):
    round = open_round(count=2)
    whole = round.team.enter("b", 0, {"w": GRADIENTS["b"].tolist()}, weight=2)
    round.put("a", 0, 1)
    (basis, delta), (other_basis, _) = round.get(1), round.get(0, part_size=2 * PART)
    assert (delta, other_basis) == (-17, basis)
    round.put("a", 2)
    assert final_bases(round.commit("a"))[0] == basis
    assert whole.result()["deltas"]["w"] == (-17 * GRADIENTS["a"]).tolist()


def test_a_quorum_closes_without_a_worker_that_died_halfway(open_round):
    round = open_round(count=3, quorum=2, grace_seconds=0.1)
    round.put("c", 2)
    for worker in "ab":
        round.put(worker, 0, 1, 2)
    (early_basis, early_delta), waiting = round.get(2), round.ask(0)
    bases = final_bases(round.commit("a"), round.commit("b"))
    assert early_delta == -73 and early_basis not in bases
    assert waiting.result().headers["gradwire-basis"] in bases
    assert round.get(2) == (bases[1], -9)


def test_a_worker_that_has_left_is_not_waited_for(open_round):
    round = open_round(count=3)
    round.team.leave("c")
    for worker in "ab":
        round.put(worker, 0)
    assert round.get(0)[1] == -9


@pytest.mark.parametrize("change", ["upload", "weight", "lr", "patch", "params"])
def test_previews_do_not_survive_a_change_to_what_they_were_made_of(open_round, change):
    round, own = open_round(count=2), {"weight": {"weight": 2}, "lr": {"lr": 2}}.get(change, {})
    for worker in "ab":
        round.put(worker, 0, 1, 2)
    basis, _ = round.get(0)
    if change == "upload":
        round.put("a", 0, 1, 2, upload="second", factor=2.0)
        own = {"upload": "second"}
    elif change == "patch":
        round.team.patch(optimizer={"lr": 2})
    elif change == "params":
        round.team.call("PUT", "/params", params={"w": [1] * SIZE})
    commits = round.commit("a", **own), round.commit("b")
    if change == "params":
        assert {commit.result().headers["gradwire-body"] for commit in commits} == {"params"}
        assert round.ask(0).result().status_code == 204
    else:
        assert basis not in (bases := final_bases(*commits))
        assert round.get(0) == (bases[1], -18 if change in ("lr", "patch") else -10)


@pytest.mark.parametrize(("bound", "holds"), [(1e9, True), (1, False)])
def test_a_clip_by_norm_keeps_the_previews_unless_it_bites(open_round, bound, holds):
    round = open_round(count=2, settings={"clip": {"norm": bound}})
    for worker in "ab":
        round.put(worker, 0, 1, 2)
    basis, _ = round.get(0)
    assert (basis in final_bases(round.commit("a"), round.commit("b"))) == holds
    assert np.linalg.norm(round.team.params()["w"]) <= bound


def test_another_replica_serves_the_parts_once_the_round_has_closed(open_round, replica_url):
    round = open_round(count=2)
    for worker in "ab":
        round.put(worker, 0, 1, 2)
    elsewhere = round.ask(1, replica_url)
    bases = final_bases(round.commit("a"), round.commit("b"))
    assert elsewhere.result().headers["gradwire-basis"] in bases
    assert elsewhere.result().content == (-9.0 * GRADIENTS["a"][PART : 2 * PART]).tobytes()


def test_a_part_that_cannot_be_had_ends_its_wait(open_round):
    round = open_round(count=2, timeout_seconds=0.1, grace_seconds=0)
    assert round.ask(0).result().status_code == round.ask(0, step=5).result().status_code == 204
    assert "There is no part 3" in round.ask(3).result().json()["detail"]
    assert round.ask(0, part_size=100).result().status_code == 422
    assert open_round(count=2, settings={"accumulate": 2}).ask(0).result().status_code == 204


AVERAGED = [{"match": ["[bf]"], "average": True}]
SETTINGS = {
    "plain": {},
    "int4": {"wire": "int4"},
    "buffers": {"wire": "int8", "groups": AVERAGED, "clip": {"value": 0.5, "norm": 1e4}},
    "down only": {"wire": {"down": "bfloat16"}, "groups": AVERAGED},
    "float64 sum": {"dtype": "float64", "reduce": "sum", "ema": 0.5},
}
WITHOUT_PREVIEWS = {
    "biting clip": {"clip": {"norm": 1}},
    "buffers in a sum": {"reduce": "sum", "groups": AVERAGED},
    "low_rank down": {"wire": {"up": "int4", "down": "low_rank"}},
    "top_k": {"wire": "top_k"},
    "lamb": {"optimizer": "lamb"},
    "accumulate": {"accumulate": 2},
}


def train(url, parts, settings, skips=lambda rank, step: {}):
    """The parameters of three sync workers after three rounds. `parts` has one choice for each."""

    def work(id, rank):
        with Client(url, parts=parts[rank], patience=30) as client:
            params = draw(MIXED, 0, settings.get("dtype", "float32"))
            workers = {"mode": "sync", "count": 3, "timeout_seconds": FOREVER}
            given = {"optimizer": ADAMW, "workers": workers, **settings}
            session = client.create(params, id=id, worker=rank, **given)
            for step in range(3):
                grads = draw(MIXED, 10 * step + rank) | skips(rank, step)
                assert session.update(params, grads, weight=1 + rank, lr=0.1 / (1 + step)).applied
            assert bits(session.params()) == bits(params)
            return bits(params)

    first, *others = together(work, 3)
    assert others == [first, first]
    return first


@pytest.fixture
def proxy(service):
    with Proxy(service.port) as proxy:
        yield proxy


@pytest.mark.parametrize("name", SETTINGS | WITHOUT_PREVIEWS)
def test_the_client_gets_the_bits_of_a_plain_round(url, proxy, name):
    settings = (SETTINGS | WITHOUT_PREVIEWS)[name]
    plain = train(url, [False] * 3, settings)
    assert train(proxy.url, [True] * 3, settings) == plain
    assert proxy.count("/step") == 9
    if name in SETTINGS:  # Nothing came down twice.
        assert proxy.count("/deltas/") == proxy.count("/parts/") >= 18
    assert train(url, [True, False, True], settings) == plain


def test_the_clients_download_does_not_wait_for_its_commit(url, proxy):
    def after_the_previews(exchange):
        step = exchange.path.partition("step=")[2].partition("&")[0]
        wait_until(lambda: f"step={step}&" in "".join(delivered), "a preview has come down")
        relay(exchange)

    def deliver(exchange):
        relay(exchange)
        delivered.append(exchange.path)

    def choose(exchange):
        is_part, is_commit = ("/deltas/" in exchange.path), ("/step" in exchange.path)
        return deliver if is_part else after_the_previews if is_commit else relay

    delivered, proxy.choose = [], choose
    assert train(proxy.url, [True] * 3, {}) == train(url, [False] * 3, {})


@pytest.mark.parametrize("skipper", [{0}, {0, 1, 2}])
def test_workers_may_skip_different_tensors(url, skipper):
    def skips(rank, step):
        return {"b": None} if rank in skipper and step != 1 else {}

    settings = {"wire": "int8"}
    assert train(url, [True] * 3, settings, skips) == train(url, [False] * 3, settings, skips)


FAULTS = [
    *product(["/deltas/1", "/parts/", "/step"], [drop_reply, cut_reply, answer(503)]),
    ("/deltas/", answer(404)),
]


@pytest.mark.parametrize(("route", "fault"), FAULTS)
def test_a_fault_on_either_connection_changes_no_bit(url, proxy, route, fault):
    for _ in range(4):
        proxy.once(fault, route)
    settings = {"wire": "int4"}
    assert train(proxy.url, [True] * 3, settings) == train(url, [False] * 3, settings)


def test_a_resend_needs_no_download(url, proxy):
    proxy.choose = lambda exchange: answer(404) if "/deltas/" in exchange.path else relay
    proxy.once(answer(503), "/parts/")
    for _ in range(3):
        proxy.once(lambda exchange: (exchange.forward(), answer(503)(exchange)), "/step")
    assert train(proxy.url, [True] * 3, {}) == train(url, [False] * 3, {})


def test_workers_in_one_event_loop(url):
    async def work(client, id, rank):
        params, workers = draw(MIXED, 0), {"mode": "sync", "count": 3}
        session = await client.create(params, id=id, worker=rank, optimizer=ADAMW, workers=workers)
        for step in range(3):
            grads = draw(MIXED, 10 * step + rank)
            await session.update(params, grads, weight=1 + rank, lr=0.1 / (1 + step))
        return bits(params)

    async def main():
        async with AsyncClient(url, parts=True) as client:
            id = secrets.token_hex(8)
            return await asyncio.gather(*(work(client, id, rank) for rank in range(3)))

    assert asyncio.run(main()) == [train(url, [False] * 3, {})] * 3


@pytest.mark.parametrize("is_overtaken", [False, True])
def test_an_async_worker_gets_previews_of_its_parameters(client, proxy, is_overtaken):
    def run(own_client, on_second_part):
        workers = {"mode": "async", "staleness_scaling": "inverse"}
        params, theirs = draw(MIXED, 0), draw(MIXED, 0)
        session = own_client.create(params, worker="a", optimizer=ADAMW, workers=workers)
        other = client.session(session.id, worker="b")
        other.update(theirs, draw(MIXED, 1))
        if is_overtaken:
            on_second_part(lambda: other.update(theirs, draw(MIXED, 2)))
        reply = session.update(params, draw(MIXED, 3))
        assert (reply.replaced, reply.staleness) == (True, 1 + is_overtaken)
        assert bits(params) == bits(session.params())
        return bits(params)

    def note(exchange):
        status, headers, body = exchange.forward()
        commits.append(headers["gradwire-body"])
        exchange.reply(status, headers, body)

    commits = []
    proxy.choose = lambda exchange: note if "/step" in exchange.path else relay
    with Client(proxy.url, parts=True) as in_parts:
        result = run(in_parts, lambda act: proxy.once(lambda e: (act(), relay(e)), "/1?"))
    assert result == run(client, lambda act: act())
    assert commits == ["params" if is_overtaken else "previews"]

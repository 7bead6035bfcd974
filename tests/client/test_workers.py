"""Several callers on one session, and local training rounds."""

import asyncio
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gradwire
from gradwire import AsyncClient, Client, LocalRounds, Rows
from tests.client.models import HALVING, SMALL, bits, draw
from tests.support.proxy import drop_reply

PAIR = {"mode": "sync", "count": 2}


@pytest.fixture
def id():
    return uuid.uuid4().hex


def together(work, count=2):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, range(count)))


@pytest.mark.parametrize("wire", [None, "int8"])
def test_workers_that_start_at_once_end_on_one_set_of_weights(service, id, wire):
    async def work(client, rank):
        params = draw(SMALL, rank)
        workers = {"mode": "sync", "count": 4}
        session = await client.create(
            params, id=id, worker=f"é &{rank}", workers=workers, wire=wire
        )
        for step in range(3):
            await session.update(params, draw(SMALL, 10 * rank + step))
        assert bits(params) == bits(await session.params())
        return session.joined

    async def everyone():
        async with AsyncClient(service.url) as client:
            return await asyncio.gather(*(work(client, rank) for rank in range(4)))

    assert sorted(asyncio.run(everyone())) == [False, True, True, True]


def test_deltas_cover_what_only_another_worker_sent(client, id):
    grads = [{"a": np.full(2, 4.0)}, {"b": np.full(2, 8.0), "table": Rows([1], [[12.0]])}]

    def work(rank):
        params = {"a": np.zeros(2), "b": np.zeros(2), "table": np.zeros((2, 1))}
        session = client.create(params, id=id, worker=rank, workers=PAIR, optimizer=HALVING)
        session.update(params, grads[rank])
        return [array.tolist() for array in params.values()]

    assert together(work) == [[[-1, -1], [-2, -2], [[0], [-3]]]] * 2


def test_a_waiting_worker_outlasts_the_socket_timeout(proxy, id):
    def work(rank):
        params = np.zeros(1)
        with Client(proxy.url, timeout=0.4, first_patience=120) as client:
            session = client.create(params, id=id, worker=rank, workers=PAIR, optimizer=HALVING)
            time.sleep(0.8 * rank)
            session.update(params, [2 + 4 * rank])
        return params[0]

    assert (together(work), proxy.count("/step")) == ([-2, -2], 2)


def test_a_round_that_timed_out_can_be_finished_after_the_other_leaves(impatient, id):
    params = np.zeros(1)
    settings = {"id": id, "workers": PAIR, "optimizer": HALVING}
    sessions = [impatient.create(params, worker=name, **settings) for name in ("a", "b/c")]
    together(lambda rank: sessions[rank].step([0]))
    sessions[0].patch(workers={"timeout_seconds": 0.2})
    with pytest.raises(gradwire.WorkersMissing, match="b/c"):
        sessions[0].update(params, [2])
    sessions[1].leave()
    assert (sessions[0].update(params, [2]).step, params[0]) == (2, -1)


def states(session):
    return {member["name"]: member["state"] for member in session.info()["roster"]["members"]}


@pytest.mark.parametrize("name", ["b", "line\nbreak", "a/b", "..", "50% é?#"])
@pytest.mark.parametrize("way", ["create", "shapes", "session"])
def test_a_worker_that_comes_back_joins_before_it_reads(proxied, proxy, id, way, name):
    def arrive():
        if way == "session":
            return proxied.session(id, worker=name)
        form = {"params": np.zeros(1)} if way == "create" else {"shapes": {"w": 1}}
        return proxied.create(**form, id=id, worker=name, workers=PAIR)

    proxied.create(np.zeros(1), id=id, worker="a", workers=PAIR)
    session = arrive()
    assert proxy.count("/workers/") == 0
    session.leave()
    assert states(proxied.session(id, worker=name, join=False)) == {name: "left"}
    proxy.requests.clear()
    assert "left" not in states(arrive()).values()
    assert [request.split()[0] for request in proxy.requests[1:3]] == ["PUT", "GET"]


def test_a_resent_leave_does_not_undo_a_later_join(client, proxied, proxy, id):
    def join_and_drop_reply(exchange):
        drop_reply(exchange)
        client.session(id, worker="a")

    session = proxied.create(np.zeros(1), id=id, worker="a", workers=PAIR)
    proxy.once(join_and_drop_reply)
    session.leave()
    assert "left" not in states(session).values()


def test_a_resent_join_does_not_undo_a_later_leave(client, proxied, proxy, id):
    def leave_and_drop_reply(exchange):
        drop_reply(exchange)
        session.leave()

    session = client.create(np.zeros(1), id=id, worker="a", workers=PAIR)
    session.leave()
    proxy.once(leave_and_drop_reply, "PUT")
    assert (states(proxied.session(id, worker="a")), proxy.count("PUT")) == ({"a": "left"}, 2)


def test_async_workers_get_parameters(client, id):
    params = [np.zeros(1), np.zeros(1)]
    settings = {"id": id, "workers": {"mode": "async"}, "optimizer": HALVING}
    a, b = (client.create(params[rank], worker=rank, **settings) for rank in range(2))
    a.update(params[0], [2])
    b.params()
    reply = b.update(params[1], [4])
    assert (reply.staleness, reply.replaced, params[1][0]) == (1, True, -3)


@pytest.mark.parametrize(
    ("method", "moved"),
    [
        ("fedavg", 5),
        ("diloco", 0.7 * 1.9 * 5),
        ("FedAdam", 0.01 * 0.5 / ((0.99e-6 + 0.25) ** 0.5 + 0.001)),
        ("fedyogi", 0.01 * 0.5 / ((1e-6 + 0.25) ** 0.5 + 0.001)),
        ("fedadagrad", 0.01 * 5 / ((1e-6 + 25) ** 0.5 + 0.001)),
    ],
)
def test_a_round_optimizes_weights_and_averages_statistics(client, id, method, moved):
    def work(rank):
        model = {
            "weight": np.zeros(2, np.float32),
            "bn": {"running_var": np.ones(1, np.float32), "count": np.array(rank)},
            "center": np.zeros((), np.float32),
        }
        rounds = LocalRounds(
            client, model, method, buffers="cent*", id=id, worker=rank, workers=PAIR
        )
        for array in model["weight"], model["bn"]["running_var"], model["center"]:
            array += 2 + 4 * rank
        rounds.sync(weight=1 + 2 * rank)
        return model

    for rank, model in enumerate(together(work)):
        assert model["weight"] == pytest.approx(moved, rel=1e-5)
        assert (model["bn"]["running_var"], model["center"], model["bn"]["count"]) == (6, 5, rank)


def test_a_joiner_of_rounds_starts_from_the_sessions_weights(client, id):
    first, second = np.ones(2), np.zeros(2)
    for rank, model in enumerate([first, second]):
        LocalRounds(client, model, id=id, worker=rank, workers=PAIR)
    assert second.tolist() == [1, 1]


def test_a_narrow_model_keeps_outer_steps_too_small_for_it(client):
    model = np.ones(1, np.float16)
    rounds = LocalRounds(client, model, optimizer={"lr": 2**-14})
    for _ in range(32):
        model += 1
        rounds.sync()
    assert model[0] == 1 + 2**-9


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        ({"w": np.ones(1)}, {"method": "fedavgg"}, "did you mean 'fedavg'"),
        ({"mean": np.ones(1)}, {"buffers": ["maen"]}, "did you mean 'mean'"),
        ({"w": [1.0]}, {}, "writable NumPy array"),
    ],
)
def test_rounds_refuse_slips(client, params, options, message):
    with pytest.raises(gradwire.Invalid, match=message):
        LocalRounds(client, params, **options)


@pytest.mark.parametrize("wire", ["bfloat16", "int8"])
def test_a_wire_never_takes_a_variance_below_zero(client, wire):
    model = {"running_var": np.ones(2, np.float32)}
    rounds = LocalRounds(client, model, wire=wire)
    model["running_var"][:] = 80, 0.001
    rounds.sync()
    assert model["running_var"] == pytest.approx([80, 0.001], rel=1e-3)


@pytest.mark.parametrize("team", [{}, {"workers": {"mode": "sync", "count": 1}, "worker": 0}])
@pytest.mark.parametrize("change", ["restore", "set_params"])
def test_rounds_follow_what_is_done_through_their_session(client, change, team):
    model = {"w": np.zeros(2)}
    rounds = LocalRounds(client, model, **team)
    start = rounds.session.checkpoint() if change == "restore" else {"w": np.zeros(2)}
    model["w"] += 5
    rounds.sync()
    getattr(rounds.session, change)(start)
    rounds.session.load(model)
    model["w"] += 1
    rounds.sync()
    assert model["w"].tolist() == rounds.session.params()["w"].tolist() == [1, 1]


def test_loading_into_the_model_does_not_resend_the_others_progress(client, id):
    models = np.zeros(1), np.zeros(1)
    shared = {"id": id, "workers": {"mode": "async"}}
    team = [(LocalRounds(client, m, worker=n, **shared), m) for n, m in enumerate(models)]
    for done, (rounds, model) in enumerate(team * 2, 1):
        rounds.session.load(model)
        model += 1
        rounds.sync()
        assert model == done


def test_rounds_take_an_optimizer_by_name_and_refuse_complex_arrays(client):
    rounds = LocalRounds(client, {"w": np.zeros(2)}, optimizer="lion")
    assert rounds.session.settings["optimizer"]["name"] == "lion"
    with pytest.raises(gradwire.Invalid, match="complex"):
        LocalRounds(client, {"w": np.zeros(2, complex)})


def test_a_look_at_the_shared_model_in_mid_round_undoes_nobodys_progress(client):
    shared = {"id": uuid.uuid4().hex, "workers": {"mode": "async"}}
    models = np.zeros(1), np.zeros(1)
    first, second = (LocalRounds(client, m, worker=n, **shared) for n, m in enumerate(models))
    models[0][:], models[1][:] = 1, 10
    second.sync()
    first.session.load({"w": np.zeros(1)})
    first.sync()
    assert models[0].tolist() == [11]


def test_a_look_at_the_eval_view_does_not_make_a_stale_gradient_fresh(client):
    shared = {"id": uuid.uuid4().hex, "workers": {"mode": "async", "max_staleness": 1}}
    models = np.zeros(1), np.zeros(1)
    slow, fast = (client.create(m, worker=n, **shared) for n, m in enumerate(models))
    slow.update(models[0], [1])
    slow.load(models[0], "eval")
    for _ in range(3):
        fast.update(models[1], [1])
    assert not slow.update(models[0], [1]).applied

"""Features that are each right alone, used together."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from tests.support.redis_servers import wait_until
from tests.support.service import Service

RAW = {"Content-Type": "application/octet-stream"}


def create(http, **settings):
    return (
        f"/v1/sessions/{http.post('/v1/sessions', json=settings).raise_for_status().json()['id']}"
    )


@pytest.mark.slow
def test_averaging_a_buffer_leaves_the_stored_gradient_as_it_was(http, redis):
    path = create(
        http,
        params={"w": [0] * 5000, "b": [0]},
        optimizer="sgd",
        reduce="sum",
        groups=[{"match": ["b"], "average": True}],
        workers={"mode": "async", "staleness_scaling": "inverse"},
    )
    for worker in "ab":  # The second one's weight and staleness cancel.
        step = {"step": 0, "worker": worker, "weight": 2, "grads": {"w": [1] * 5000, "b": [1]}}
        params = http.post(f"{path}/step", json=step).json()["params"]
    assert params["b"] == [-1.5]
    with Service(redis=redis.url) as cold:
        assert httpx.get(f"{cold.url}{path}/params", trust_env=False).json()["params"] == params


@pytest.mark.slow
def test_a_waiting_json_step_leaves_room_for_the_worker_that_it_awaits():
    with (
        Service("--max-in-flight-bytes", "4000000") as service,
        httpx.Client(base_url=service.url, trust_env=False, timeout=120) as http,
        ThreadPoolExecutor(1) as thread,
    ):
        path = create(http, params={"w": [0] * 5000}, workers={"mode": "sync", "count": 2})
        step = {"step": 0, "grads": {"w": np.random.default_rng(0).random(5000).tolist()}}
        first = thread.submit(http.post, f"{path}/step", json=step | {"worker": "a"})
        wait_until(lambda: http.get(path).json()["roster"]["members"], "the first one waits")
        second = http.post(f"{path}/step", json=step | {"worker": "b"})
        assert (second.status_code, first.result().status_code) == (200, 200)


def test_previews_of_another_weight_are_not_vouched_for(http):
    path = create(http, params={"w": [0, 0]}, optimizer={"name": "sgd", "lr": 1}, reduce="sum")
    query = "step=0&part_size=256"
    preview = http.put(f"{path}/parts/u/0?{query}", content=np.ones(2).tobytes(), headers=RAW)
    assert np.frombuffer(preview.content).tolist() == [-1, -1]
    commit = http.post(f"{path}/step?{query}&upload=u&previewed=true&weight=2")
    assert commit.headers["gradwire-basis"] != preview.headers["gradwire-basis"]
    resend = http.post(f"{path}/step?{query}&upload=u&weight=2")
    assert np.frombuffer(resend.content).tolist() == [-2, -2]


def test_a_caller_from_before_a_put_and_a_restore_gets_the_params(http):
    path = create(http, params={"w": [3]})
    stamp, checkpoint = http.get(path).json()["stamp"], http.get(f"{path}/checkpoint").content
    http.put(f"{path}/params", json={"params": {"w": [1]}}).raise_for_status()
    http.put(f"{path}/checkpoint?replace=true", content=checkpoint).raise_for_status()
    reply = http.post(f"{path}/step", json={"step": 0, "stamp": stamp, "grads": {"w": [1]}}).json()
    assert (reply["applied"], reply["params"]) == (False, {"w": [3]})


def test_a_hunt_that_begins_in_mid_run_returns_to_the_trained_state(http):
    def step(path, loss):
        return http.post(f"{path}/step", json={"grads": {"w": [1]}, "loss": loss}).json()

    path = create(http, params={"w": [0]}, optimizer={"name": "sgd", "lr": 1, "momentum": 0.5})
    step(path, 1)
    http.patch(path, json={"schedule": {"name": "hunt", "divisor": 2}}).raise_for_status()
    assert step(path, 1)["deltas"] == {"w": [-1.5]}
    fork = f"/v1/sessions/{http.post(f'{path}/fork').json()['id']}"
    moved = f"{path}-moved"
    http.put(f"{moved}/checkpoint", content=http.get(f"{path}/checkpoint").content)
    for each in (path, fork, moved):
        assert step(each, 100)["params"] == {"w": [-1]}
        assert step(each, 1)["deltas"] == {"w": [-0.75]}

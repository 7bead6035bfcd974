"""The limits count all that requests and sessions hold, and the dead do not keep their share."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import psutil
import pytest

from tests.operations import tools
from tests.operations.tools import RAW, SAFETENSORS, begun, create, head, in_flight, problem
from tests.service.calls import Parts, Rows, Session, ok
from tests.support.redis_servers import wait_until
from tests.support.service import Service

pytestmark = pytest.mark.slow

MB = 1_000_000
IN_FLIGHT, CACHE = 40 * MB, 400 * MB
TABLE = {"w": [2000, 1000]}  # 16 MB, which is more than a socket buffers.
ROW = {"w": Rows(np.array([0]), np.ones((1, 1000)))}


def limited_service(redis):
    limits = ["--max-in-flight-bytes", str(IN_FLIGHT), "--max-cache-bytes", str(CACHE)]
    return Service(*limits, "--max-stall-seconds", "20", redis=redis.url)


@pytest.fixture(scope="module")
def limited(own_redis):
    with limited_service(own_redis) as service:
        yield service


@pytest.fixture
def http(limited):
    with tools.connect_and_clean_up(limited) as http:
        yield http


def zeros(http, shapes=TABLE, **settings):
    session = Session.create(http, shapes=shapes, optimizer={"name": "sgd", "lr": 1}, **settings)
    ok(session.send_params({"w": np.zeros(shapes["w"])}, RAW["Content-Type"]))
    return session


def unread(service, session, query, accept=SAFETENSORS["Content-Type"], grads=ROW):
    """A connection that has sent a step, and reads no more of the reply than it is asked to."""
    body = session.body("grads", grads, SAFETENSORS["Content-Type"])
    path, headers = f"/v1/sessions/{session.id}/step?{query}", SAFETENSORS | {"Accept": accept}
    return begun(service, head("POST", path, len(body), headers) + body)


def status_of(line):
    return int(line.recv(12, socket.MSG_PEEK | socket.MSG_WAITALL).split()[1])


@pytest.mark.parametrize(
    ("settings", "query", "accept"),
    [
        ({"workers": {"mode": "async"}}, "step=0&worker={}", SAFETENSORS),
        ({"workers": {"mode": "async", "max_staleness": 0}}, "step=0&worker={}", SAFETENSORS),
        ({"workers": {"mode": "async"}}, "step=0&worker=resender", SAFETENSORS),
        ({}, "", RAW),
    ],
    ids=["async", "late", "resent", "filled-out"],
)
def test_large_replies_to_small_steps_count(limited, http, settings, query, accept):
    session, statuses = zeros(http, **settings), []
    with ExitStack() as stack:
        for worker in range(6):
            line = unread(limited, session, query.format(worker), accept["Content-Type"])
            statuses.append(status_of(stack.enter_context(line)))
        assert statuses == [200] * 2 + [429] * 4
        assert session.show()["step"] <= 2
        assert 32 * MB <= in_flight(http) <= IN_FLIGHT


def test_a_rounds_deltas_count_once_for_all_its_workers(limited, http):
    session = zeros(http, workers={"mode": "sync", "count": 5})
    with ExitStack() as stack:
        lines = [
            stack.enter_context(unread(limited, session, f"step=0&worker={worker}"))
            for worker in range(4)
        ]
        wait_until(lambda: len(session.show()["roster"]["members"]) == 4, "they wait")
        dense = {"w": np.ones(TABLE["w"])}
        assert session.step(dense, RAW["Content-Type"], step=0, worker="dense")["applied"]
        assert [status_of(line) for line in lines] == [200] * 4
        wait_until(lambda: in_flight(http) == 16 * MB, "only the deltas are held")


@pytest.mark.parametrize("mode", [{"mode": "sync"}, {"mode": "ssp", "max_lead": 1}], ids=str)
@pytest.mark.parametrize("shards", [1, 2])
def test_waiting_resends_do_not_pile_up_unseen(mode, shards, own_redis):
    # A new process, since memory that earlier tests freed would hide the growth.
    with limited_service(own_redis) as service, tools.connect_and_clean_up(service) as http:
        session = zeros(http, workers=mode | {"count": 2}, shards=shards)
        grads, step = {"w": np.ones(TABLE["w"])}, 0
        if mode["mode"] == "ssp":
            step = session.step(ROW, SAFETENSORS["Content-Type"], step=0, worker="a")["step"]
        path, body = f"/v1/sessions/{session.id}/step?step={step}&worker=a", grads["w"].tobytes()
        process = psutil.Process(service.pid)
        before = process.memory_info().rss
        with ExitStack() as stack:
            for _ in range(30):
                stack.enter_context(begun(service, head("POST", path, len(body), RAW) + body))
                session.show()
            assert process.memory_info().rss - before < 15 * len(body)


def test_hessians_that_wait_in_a_round_count(http):
    body = {"shapes": {"w": [1000]}, "optimizer": "newton"}
    for count, status in [(40, 201), (60, 413)]:  # Each Hessian has 8 MB.
        reply = http.post("/v1/sessions", json=body | {"workers": {"mode": "sync", "count": count}})
        assert reply.status_code == status
    assert reply.json()["limit"] == "max_cache_bytes"


def test_adafactors_squares_count(http):
    for shape, status in [([4000, 5000], 201), ([20_000_000], 413)]:  # A vector's are not factored.
        reply = http.post("/v1/sessions", json={"shapes": {"w": shape}, "optimizer": "adafactor"})
        assert reply.status_code == status


def test_solving_counts(http):
    session = Session.create(http, shapes={"w": [1500]}, optimizer="newton")
    grads = {"w": np.ones(1500), "__hessian__": np.eye(1500, dtype=np.float32)}
    refusal = problem(session.send(grads, SAFETENSORS["Content-Type"]), 413)
    assert refusal["limit"] == "max_in_flight_bytes"


def test_the_parts_of_dead_workers_keep_nobody_out_and_are_not_lost(http):
    shapes, workers = {"w": [500_000]}, {"mode": "async"}
    session, other = zeros(http, shapes, workers=workers), zeros(http)
    grads = {"w": np.arange(500_000.0)}
    uploads = [Parts(session, grads, 256 * 500, step=0, worker=str(n)) for n in range(8)]
    for upload in uploads:
        ok(upload.put(0), 204)
    assert other.step({"w": np.ones(TABLE["w"])}, RAW["Content-Type"])["applied"]
    for index in range(1, 4):
        ok(uploads[0].put(index), 204)
    np.testing.assert_array_equal(session.read(uploads[0].commit())["params"]["w"], -grads["w"])


@pytest.mark.parametrize(("weight", "models"), [(1, 2), (3, 3)])
def test_the_scaled_copy_behind_a_preview_counts(http, weight, models):
    session = zeros(http, {"w": [500_000]}, reduce="sum")
    ok(Parts(session, {"w": np.ones(500_000)}, 256 * 500, step=0, weight=weight).put(0))
    wait_until(lambda: in_flight(http) == models * 4 * MB, "the upload is counted")


def test_uploads_that_take_each_others_memory_all_finish(http):
    grads = {"w": np.random.default_rng(0).random(TABLE["w"])}
    sessions = [zeros(http) for _ in range(3)]
    uploads = [Parts(session, grads, 256 * 2000, step=0) for session in sessions]

    def put(upload, index):
        wait_until(lambda: upload.put(index).is_success, "the part is taken")

    for index in range(4):
        for upload in uploads:
            put(upload, index)
    for session, upload in zip(sessions, uploads, strict=True):
        np.testing.assert_array_equal(session.read(upload.commit())["deltas"]["w"], -grads["w"])


def test_a_body_that_has_stopped_gives_way(limited, http):
    dead, other = (create(http, shapes=TABLE) for _ in range(2))
    body = np.ones(TABLE["w"]).tobytes()
    with (
        begun(limited, head("POST", f"{dead}/step", len(body), RAW) + body[:4096]) as line,
        ThreadPoolExecutor(1) as thread,
    ):
        wait_until(lambda: in_flight(http) == 2 * len(body), "it is admitted")
        refusal = thread.submit(tools.read_reply, line)
        asking = head("POST", f"{other}/step", len(body), RAW | {"Expect": "100-continue"})

        def is_admitted():
            with begun(limited, asking) as attempt:
                return status_of(attempt) == 100

        wait_until(is_admitted, "the other is admitted")
        assert "needed its memory" in problem(refusal.result(), 408)["detail"]

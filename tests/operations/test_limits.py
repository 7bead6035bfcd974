"""Each limit holds at its bound, and is named in the refusal, before the body has come."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import ml_dtypes
import numpy as np
import pytest

from gradwire import Client
from gradwire.protocol import safetensors
from gradwire.protocol.errors import Overloaded, TooLarge
from tests.operations import tools
from tests.operations.tools import RAW, SAFETENSORS, STEP, begun, create, head, in_flight, problem
from tests.support.redis_servers import wait_until
from tests.support.service import Service

MB = 1_000_000
LIMITS = {
    "max_body_bytes": 8 * MB,
    "max_json_bytes": 50_000,
    "max_parameters": 4 * MB,
    "max_tensors": 10,
    "max_name_length": 20,
    "max_sessions": 4,
    "max_workers": 2,
    "max_in_flight_bytes": 10 * MB,
    "max_cache_bytes": 70 * MB,
    "max_stall_seconds": 600,
}


@pytest.fixture(scope="module")
def limited(own_redis):
    env = {f"GRADWIRE_{name.upper()}": str(bound) for name, bound in LIMITS.items()}
    with Service(redis=own_redis.url, env=env) as service:
        yield service


@pytest.fixture
def http(limited):
    with tools.connect_and_clean_up(limited) as http:
        yield http


def assert_names(limit, reply):
    refusal = problem(reply, 413)
    assert refusal["limit"] == limit
    assert f"{LIMITS[limit]:,}" in refusal["detail"]
    assert f"GRADWIRE_{limit.upper()}" in refusal["detail"]


@pytest.mark.parametrize(
    ("limit", "tensors"),
    [
        ("max_parameters", {"w": np.zeros(4 * MB + 1, ml_dtypes.float8_e5m2)}),
        ("max_tensors", {f"w{i}": np.zeros(1) for i in range(11)}),
        ("max_name_length", {"w" * 21: np.zeros(1)}),
        ("max_body_bytes", {"w": np.zeros(MB + 1)}),
        ("max_json_bytes", {"w" * 50_000: np.zeros(1)}),
        ("max_in_flight_bytes", {"w": np.zeros(2 * MB, np.float16)}),
    ],
)
def test_a_file_of_weights_is_refused_by_its_header(limited, http, limit, tensors):
    header, *data = safetensors.dump(tensors)
    length = len(header) + sum(map(len, data))
    start = head("POST", "/v1/sessions?optimizer=sgd", length, SAFETENSORS) + bytes(header)
    with begun(limited, start) as line:
        assert_names(limit, tools.read_reply(line))


CREATIONS = {
    "max_parameters": lambda n: {"shapes": {"w": [n - 1], "b": []}, "optimizer": "sgd"},
    "max_tensors": lambda n: {"shapes": {f"w{i}": [1] for i in range(n)}},
    "max_name_length": lambda n: {"shapes": {"é" * n: [1]}},
    "max_workers": lambda n: {"shapes": {"w": [1]}, "workers": {"mode": "sync", "count": n}},
}


@pytest.mark.parametrize("limit", CREATIONS)
def test_a_session_may_reach_a_limit_and_not_pass_it(limited, http, limit):
    too_much = CREATIONS[limit](LIMITS[limit] + 1)
    assert_names(limit, http.post("/v1/sessions", json=too_much))
    with Client(limited.url) as client, pytest.raises(TooLarge, match=limit):
        client.create(**too_much)
    assert http.get("/v1/sessions").json()["sessions"] == []
    create(http, **CREATIONS[limit](LIMITS[limit]))


@pytest.mark.parametrize("limit", CREATIONS)
def test_a_checkpoint_is_held_to_the_same_limits(http, limit):
    settings = json.dumps(CREATIONS[limit](LIMITS[limit] + 1))
    file = b"".join(safetensors.dump({}, {"gradwire_format": "1", "settings": settings}))
    assert_names(limit, http.put("/v1/sessions/a/checkpoint", content=file))


def test_a_change_or_fork_cannot_outgrow_the_cache(http):
    path, adam = create(http, shapes={"w": [4 * MB]}), {"optimizer": "adam"}
    assert_names("max_cache_bytes", http.post("/v1/sessions", json={"shapes": {"w": 4 * MB}}))
    assert_names("max_cache_bytes", http.patch(path, json=adam))
    problem(http.post(f"{path}/fork", json=adam), 413)


def test_a_burst_of_creations_stops_at_the_limit(limited, http):
    body = b'{"shapes":{"w":1}}'
    with ExitStack() as stack:
        all_but_a_byte = head("POST", "/v1/sessions", len(body), {}) + body[:-1]
        lines = [stack.enter_context(begun(limited, all_but_a_byte)) for _ in range(16)]
        for line in lines:
            line.sendall(body[-1:])
        statuses = [line.recv(64).split()[1] for line in lines]
    assert sorted(statuses) == [b"201"] * 4 + [b"413"] * 12


def test_a_full_store_still_lets_callers_join_and_delete(limited, http):
    path, *_ = [create(http, id=f"s{n}", optimizer="sgd") for n in range(LIMITS["max_sessions"])]
    checkpoint = http.get(f"{path}/checkpoint").content
    creation = {"optimizer": "sgd", "params": {"w": [1, 2]}}

    assert_names("max_sessions", http.post("/v1/sessions", json=creation))
    assert_names("max_sessions", http.post(f"{path}/fork", json={}))
    assert_names("max_sessions", http.put("/v1/sessions/new/checkpoint", content=checkpoint))
    assert http.post("/v1/sessions", json=creation | {"id": "s0"}).status_code == 200
    http.delete(path).raise_for_status()
    create(http)


def test_workers_are_limited_in_number_and_name(http):
    step = f"{create(http, workers={'mode': 'ssp', 'count': 2, 'max_lead': 9})}/step"
    assert_names("max_name_length", http.post(step, json=STEP | {"worker": "a" * 21}))
    for worker in ("a", "b" * 20):
        http.post(step, json=STEP | {"worker": worker}).raise_for_status()
    assert_names("max_workers", http.post(step, json=STEP | {"worker": "c"}))


@pytest.mark.parametrize(
    ("method", "route", "headers", "limit"),
    [
        *(("POST", route, {}, "max_json_bytes") for route in ("/step", "/metric", "/fork")),
        ("PATCH", "", {}, "max_json_bytes"),
        ("PUT", "/params", {}, "max_json_bytes"),
        *(("POST", "/step", kind, "max_body_bytes") for kind in (RAW, SAFETENSORS)),
        *(("PUT", "/params", kind, "max_body_bytes") for kind in (RAW, SAFETENSORS)),
        ("PUT", "/parts/a/0?step=0&part_size=256", RAW, "max_body_bytes"),
        ("PUT", "/checkpoint", SAFETENSORS, "max_body_bytes"),
    ],
)
def test_a_long_body_is_refused_from_its_length_alone(limited, http, method, route, headers, limit):
    asking = headers | {"Expect": "100-continue"}
    with begun(limited, head(method, create(http) + route, LIMITS[limit] + 1, asking)) as line:
        assert line.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 413"
        assert_names(limit, tools.read_reply(line))


def test_a_body_in_chunks_is_refused_as_it_passes_the_limit(http):
    step, padded = f"{create(http)}/step", json.dumps(STEP).encode().ljust(50_000)
    assert_names("max_json_bytes", http.post(step, content=iter([padded, b" "])))
    assert http.post(step, content=iter([padded])).json()["step"] == 1


def test_a_request_that_could_never_fit_is_not_told_to_resend(http):
    file = iter([bytes(MB)] * 7)  # Chunks are gathered and then joined, so it is held twice.
    kind = {"content-type": "application/x-safetensors"}
    reply = http.put(f"{create(http)}/params", content=file, headers=kind)
    assert_names("max_in_flight_bytes", reply)


def test_a_checkpoint_in_chunks_goes_to_the_disk_only_up_to_the_limit(http):
    file = iter([bytes(MB)] * 40)
    assert_names("max_body_bytes", http.put("/v1/sessions/a/checkpoint", content=file))


def test_deep_json_is_refused_by_its_depth(http):
    reply = http.post("/v1/sessions", content='{"params":{"w":' + "[" * 40_000)
    assert "200 deep" in problem(reply, 400)["detail"]


def test_a_json_reply_that_would_be_too_long_is_refused_before_the_step(http):
    path = create(http, shapes={"w": [10_000]})
    headers = RAW | {"Accept": "application/json"}
    assert_names(
        "max_json_bytes", http.post(f"{path}/step", content=bytes(80_000), headers=headers)
    )
    assert http.get(path).json()["step"] == 0


@pytest.mark.parametrize("parts", [False, True])
def test_the_client_shows_the_limit_in_place_of_a_broken_pipe(limited, http, parts):
    values = np.zeros(4 * MB)
    with Client(limited.url, parts=parts) as client:
        with pytest.raises(TooLarge, match=r"max_(body|in_flight)_bytes"):
            client.create(values, optimizer="sgd")
        session = client.create(shapes={"w": values.shape}, optimizer="sgd")
        with pytest.raises(TooLarge, match=r"max_(body|in_flight)_bytes") as refusal:
            session.step({"w": values})
    assert refusal.value.facts["limit"] in LIMITS


def test_overload_says_when_to_resend_and_keeps_no_small_step_out(limited, http):
    grads = np.arange(400_000.0)  # A step holds twice its 3.2 MB, so only one fits.
    slow, other = (create(http, shapes={"w": grads.shape}) for _ in range(2))
    body = grads.tobytes()
    with begun(limited, head("POST", f"{slow}/step", len(body), RAW) + body[:100]) as line:
        wait_until(lambda: in_flight(http) == 2 * len(body), "the first is admitted")

        reply = http.post(f"{other}/step", content=body, headers=RAW)
        assert problem(reply, 429)["limit"] == "max_in_flight_bytes"
        assert reply.headers["Retry-After"] == "1"
        assert http.post(f"{create(http)}/step", json=STEP).status_code == 200
        id = other.rpartition("/")[2]
        with Client(limited.url, patience=0) as client, pytest.raises(Overloaded, match="flight"):
            client.session(id).step({"w": grads})

        with Client(limited.url) as client, ThreadPoolExecutor() as pool:
            refusals = tools.read_metrics(http)["refusals_total overloaded"]
            patient = pool.submit(client.session(id).step, {"w": grads})
            wait_until(
                lambda: tools.read_metrics(http)["refusals_total overloaded"] > refusals,
                "the client is turned away",
            )
            line.sendall(body[100:])
            np.testing.assert_array_equal(np.frombuffer(tools.read_reply(line).content), -grads)
            np.testing.assert_array_equal(patient.result()["w"], -grads)
    assert http.get(other).json()["step"] == 1


def test_a_session_that_is_evicted_while_its_gradient_arrives_still_takes_the_step(http):
    body = np.ones(400_000).tobytes()
    path, large = create(http, shapes={"w": [400_000]}), create(http, shapes={"w": [4 * MB]})
    http.put(f"{path}/params", content=bytes(len(body)), headers=RAW).raise_for_status()
    query = f"step=0&part_size={1 << 18}"
    first, second = body[: 8 << 18], body[8 << 18 :]

    assert http.put(f"{path}/parts/a/0?{query}", content=first, headers=RAW).status_code == 200
    row = {"grads": {"w": {"indices": [0], "values": [1]}}}
    evicting = f"{large}/step"
    wait_until(lambda: http.post(evicting, json=row).is_success, "the other session is loaded")
    assert tools.read_metrics(http)["hot_sessions"] == 1
    wait_until(
        lambda: http.put(f"{path}/parts/a/1?{query}", content=second, headers=RAW).is_success,
        "the first session is loaded again",
    )
    deltas = http.post(f"{path}/step?{query}&upload=a").raise_for_status().content

    params = http.get(f"{path}/params", headers={"Accept": RAW["Content-Type"]}).content
    assert set(np.frombuffer(params)) == set(np.frombuffer(deltas)) == {-1}


@pytest.mark.slow
def test_twenty_thousand_tensors_need_no_setting(client):
    params = {f"model.layers.{n}.mlp.experts.weight": np.zeros(3) for n in range(20_000)}
    grads = {name: np.full(3, float(n)) for n, name in enumerate(params)}
    session = client.create(params, optimizer={"name": "sgd", "lr": 1})
    session.update(params, grads)
    session.delete()
    np.testing.assert_array_equal(list(params.values()), np.negative(list(grads.values())))

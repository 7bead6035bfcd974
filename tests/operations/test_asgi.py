"""Under a plain ASGI server, the service gives the same answers and keeps its limits."""

import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import httpx
import numpy as np
import pytest

from gradwire import Client
from tests.operations.hosting import COMMANDS, UVICORN, Hosted
from tests.operations.tools import (
    RAW,
    STEP,
    begun,
    connect,
    connect_and_clean_up,
    create,
    head,
    in_flight,
    problem,
    read_reply,
)
from tests.support.redis_servers import RedisServer, wait_until
from tests.support.server import clean_environment

pytestmark = pytest.mark.slow

SGD = {"name": "sgd", "lr": 1}
STALL_SECONDS = 4
FACTORY = "uvicorn --port {port} --factory tests.operations.hosting"


@pytest.fixture(scope="module", params=COMMANDS.values(), ids=COMMANDS)
def hosted(request):
    limits = {"MAX_STALL_SECONDS": STALL_SECONDS, "MAX_IN_FLIGHT_BYTES": 100 << 20}
    with Hosted(request.param, **{f"GRADWIRE_{k}": str(v) for k, v in limits.items()}) as server:
        yield server
        server.terminate()
        assert "Traceback" not in server.log


@pytest.fixture
def http(hosted):
    with connect_and_clean_up(hosted) as http:
        yield http


def assert_steps(http):
    reply = http.post(f"{create(http)}/step", json=STEP)
    assert reply.json()["deltas"] == {"w": [-0.5, 0.5]}


def test_json_steps(http):
    assert_steps(http)


@pytest.mark.parametrize("parts", [False, True], ids=["whole", "in parts"])
@pytest.mark.parametrize("size", [10, 4_000_000])
def test_the_client_gets_the_same_bits_as_from_gradwire_serve(hosted, http, client, size, parts):
    def train(client):
        params = np.zeros(size, np.float32)
        session = client.create(params, optimizer="adam")
        for seed in range(3):
            session.update(params, np.random.default_rng(seed).normal(size=size).astype("f4"))
        np.testing.assert_array_equal(session.params(), params)
        session.delete()
        return params

    with Client(hosted.url, parts=parts, patience=0) as plain:
        np.testing.assert_array_equal(train(plain), train(client))


def test_a_body_in_chunks_must_have_the_right_length(http):
    path, grads = create(http, shapes={"w": [100_000]}, dtype="float32"), np.ones(100_000, "f4")
    pieces = [grads[:7].tobytes(), grads[7:].tobytes()]
    for wrong in (pieces[:1], [*pieces, b"more"]):
        problem(http.post(f"{path}/step", content=iter(wrong), headers=RAW), 422)
    reply = http.post(f"{path}/step", content=iter(pieces), headers=RAW)
    assert reply.content == (-grads).tobytes()
    assert http.post("/v1/sessions", content=iter([b'{"shapes":', b'{"w":[1]}}'])).is_success


def test_sync_workers_wait_for_each_other(hosted, http):
    def work(rank):
        params, team = np.zeros(3), {"mode": "sync", "count": 2}
        with Client(hosted.url, patience=0) as client:
            session = client.create(params, id="team", worker=rank, workers=team, optimizer=SGD)
            for _ in range(5):
                session.update(params, np.full(3, 2.0 * rank))
        return params.tolist()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, range(2))) == [[-5.0] * 3] * 2


@pytest.mark.parametrize("hangs_up", [False, True], ids=["connected", "gone"])
def test_a_waiting_step_answers_a_roll_call_only_while_connected(hosted, http, hangs_up):
    def act(worker, action):
        http.post(f"{path}/roll", json={"worker": worker, "token": worker, "action": action})

    def is_called():
        return http.get(f"{path}/roll?worker=a&token=a").json()["is_called"]

    path = create(http, workers={"mode": "sync", "count": 2})
    act("a", "start")
    act("b", "start")
    body = json.dumps(STEP | {"worker": "a"}).encode()
    with begun(hosted, head("POST", f"{path}/step", len(body)) + body) as line:
        wait_until(lambda: http.get(path).json()["roster"]["members"], "the step waits")
        if hangs_up:
            line.close()
            time.sleep(0.5)
        act("b", "call")
        if hangs_up:
            time.sleep(1)
            assert is_called()
        else:
            wait_until(lambda: not is_called(), "the waiting step has answered")


def test_a_checkpoint_goes_out_and_comes_back(http):
    path = create(http, shapes={"w": [500_000]}, optimizer="adam")
    file = http.get(f"{path}/checkpoint").raise_for_status().content
    assert http.put("/v1/sessions/copy/checkpoint", content=file).status_code == 201
    assert http.get("/v1/sessions/copy").json()["optimizer"]["name"] == "adam"


def test_errors_are_problems(http):
    path = create(http)
    problem(http.get("/absent"), 404)
    problem(http.put(f"{path}/step"), 405)
    problem(http.post(f"{path}/step", content=b"{"), 400)
    problem(http.put(f"{path}/workers/%FF"), 422)
    problem(http.get(path, headers={"Host": "elsewhere.example"}), 403)


def test_a_caller_that_reads_only_after_sending_all_still_gets_its_refusal(hosted):
    with pytest.raises(HTTPError) as refusal:
        build_opener(ProxyHandler({})).open(f"{hosted.url}/v1/sessions", bytes(70_000_000))
    assert json.load(refusal.value)["limit"] == "max_json_bytes"


@pytest.mark.parametrize("path", ["/", "/assets/main.js", "/docs", "/openapi.json", "/metrics"])
def test_pages_answer_get_and_head(http, path):
    got, headed = http.get(path), http.head(path)
    assert (got.status_code, headed.status_code, headed.content) == (200, 200, b"")
    assert len(got.content) == int(got.headers["Content-Length"]) > 0


def half_a_step(http, values):
    path = create(http, shapes={"w": [values]}, dtype="float32")
    return path, head("POST", f"{path}/step", 4 * values, RAW) + bytes(2 * values)


def test_a_stalled_or_truncated_upload_changes_nothing(hosted, http):
    path, request = half_a_step(http, 100_000)
    with begun(hosted, request) as line:
        assert problem(read_reply(line), 408)["limit"] == "max_stall_seconds"
    with begun(hosted, request):
        wait_until(lambda: in_flight(http), "the upload has begun")
    wait_until(lambda: not in_flight(http), "its memory is back")
    assert http.get(path).json()["step"] == 0


def test_a_stalling_upload_gives_its_memory_to_another(hosted, http):
    values = 7_000_000  # Two such steps do not fit in flight.
    path, request = half_a_step(http, values)
    with begun(hosted, request) as line:
        time.sleep(STALL_SECONDS / 3)
        assert http.post(f"{path}/step", content=bytes(4 * values), headers=RAW).is_success
        problem(read_reply(line), 408)


def test_a_caller_that_stops_reading_gives_its_memory_back(hosted, http):
    path = create(http, shapes={"w": [4_000_000]}, optimizer="adam")
    with begun(hosted, head("GET", f"{path}/checkpoint")) as line:
        assert line.recv(12) == b"HTTP/1.1 200"
        assert in_flight(http)
        wait_until(lambda: not in_flight(http), "its memory is back")


def test_http_2():
    with (
        Hosted(COMMANDS["hypercorn"]) as server,
        httpx.Client(base_url=server.url, http1=False, http2=True, trust_env=False) as http,
    ):
        assert_steps(http)
        assert http.get("/").http_version == "HTTP/2"


def test_mounted_under_a_prefix_without_a_lifespan():
    with Hosted(f"{FACTORY}:mounted", "/optim") as server, connect(server) as http:
        assert_steps(http)
        assert http.get("/").is_success
        with Client(server.url) as client:
            session = client.create(np.zeros(2), optimizer=SGD)
            np.testing.assert_array_equal(session.step(np.ones(2)), [-1, -1])
        server.terminate()


@pytest.mark.parametrize(
    ("command", "env"),
    [
        (f"{UVICORN} --root-path /optim", {}),
        ("tests.operations.hosting {port}", {}),
        (f"{FACTORY}:with_minimal_scopes", {"GRADWIRE_ALLOW_ANONYMOUS": "true"}),
    ],
    ids=["root path", "in a thread", "minimal scopes"],
)
def test_other_ways_of_hosting(command, env):
    with Hosted(command, **env) as server, connect(server) as http:
        assert_steps(http)
        path = create(http, workers={"mode": "async"})
        assert http.put(f"{path}/workers/é").status_code == 204


def test_without_a_lifespan_a_store_that_comes_late_is_still_opened():
    with RedisServer() as redis:
        redis.kill()
        server = Hosted(f"{UVICORN} --lifespan off", GRADWIRE_REDIS=redis.url)
        server.is_ready = lambda: server.status_of("/readyz") == 500
        with server, connect(server) as http:
            redis.start()
            assert_steps(http)


@pytest.mark.parametrize(
    ("env", "status"),
    [
        ({}, 403),
        ({"GRADWIRE_ALLOW_ANONYMOUS": "true"}, 200),
        ({"GRADWIRE_TOKENS": "ada:a-long-enough-secret"}, 401),
    ],
    ids=["by default", "allowed", "tokens"],
)
def test_anonymous_callers_are_refused_beyond_loopback(env, status):
    server = Hosted(f"{UVICORN} --uds socket", **env)
    server.is_ready = (socket := server.folder / "socket").exists
    with server, httpx.Client(transport=httpx.HTTPTransport(uds=str(socket), retries=5)) as http:
        assert http.get("http://localhost/healthz").status_code == 200
        assert http.get("http://localhost/v1/sessions").status_code == status


@pytest.mark.parametrize(
    ("name", "words"),
    [("GRADWIRE_MAX_SESSIONS", "GRADWIRE_MAX_SESSIONS"), ("GRADWIRE_TOKNES", "GRADWIRE_TOKENS")],
)
def test_a_mistaken_variable_stops_the_start(name, words):
    server = Hosted(UVICORN, **{name: "many"})
    env = clean_environment(**server.env)
    ended = subprocess.run(server.command, env=env, capture_output=True, text=True, timeout=60)
    assert ended.returncode != 0
    assert words in ended.stderr.splitlines()[-1]

"""`gradwire backup` and `gradwire restore`, between real services on each kind of store."""

import hashlib
import io
import json
import signal
import stat
import subprocess
import sys
import threading
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

from gradwire import Client, LostData
from gradwire.protocol import safetensors
from tests.stored.runs import (
    LONG_LOSSES,
    PLUGIN,
    RUNS,
    STORED_STEPS,
    advance,
    values,
)
from tests.stored.write import fill
from tests.support.proxy import Proxy, Withhold, answer, drop_reply, relay
from tests.support.redis_servers import Cluster, RedisServer, wait_until
from tests.support.server import clean_environment
from tests.support.service import Service

pytestmark = pytest.mark.slow

SECRETS = {name: f"secret-of-{name}" for name in ("root", "vision", "Vision", "speech")}
ADMIN = SECRETS["root"]
KINDS = [
    *("window", "groups", "hunt", "int8", "sync", "async", "lbfgs", "private", "whiten"),
    *("labelled", "long", "population", "shards-window", "shards-int8", "trimmed-window"),
]
# A restored session counts its traffic anew, and has no open round.
NOT_KEPT = {"bytes_in", "bytes_out", "round_began_at", "roster"}


def tokens(*names, more=""):
    entries = [f"root:{ADMIN} admin", *(f"{name}:{SECRETS[name]}" for name in names)]
    return {"GRADWIRE_TOKENS": ",".join(entries) + more}


@pytest.fixture(scope="module")
def running():
    """`source` is on Redis, `target` on SQLite, and `open` on a Cluster and without tokens."""
    with ExitStack() as stack:
        redis, cluster = stack.enter_context(RedisServer()), stack.enter_context(Cluster())
        services = {
            "source": Service(*PLUGIN, redis=redis.url, env=tokens("vision", "Vision", "speech")),
            "target": Service(*PLUGIN, env=tokens("vision", "Vision", more=" max_sessions=2")),
            "open": Service(*PLUGIN, redis=cluster.url),
        }
        for service in services.values():
            service.start(wait=False)
            stack.push(service)
        for service in services.values():
            service.wait_until_ready()
        yield SimpleNamespace(**services, redis=redis, cluster=cluster)


@pytest.fixture
def on(running, gradwire, monkeypatch):
    """The services, empty. Commands and clients have the admin's token unless given another."""
    monkeypatch.setenv("GRADWIRE_TOKEN", ADMIN)
    yield running
    for service in (running.source, running.target, running.open):
        for place in places(service):
            owner, id = place.split("/")
            assert call(service, "DELETE", f"/owners/{owner}/v1/sessions/{id}").status_code == 204


def call(service, method, path, headers={}, **more):  # noqa: B006
    headers = {"Authorization": f"Bearer {ADMIN}", **headers}
    options = {"trust_env": False, "verify": False, "timeout": 120}
    return httpx.request(method, service.url + path, headers=headers, **options, **more)


def places(service):
    page = call(service, "GET", "/v1/admin/sessions?limit=1000").json()
    return [f"{each['owner']}/{each['id']}" for each in page["sessions"]]


def client_of(service, owner):
    return Client(f"{service.url}/owners/{owner}", ADMIN)


def make(service, *wanted, size=2, **settings):
    """Each session has taken one step, from weights of its own."""
    for number, place in enumerate(wanted):
        owner, id = place.split("/")
        with client_of(service, owner) as client:
            params = np.full(size, float(number))
            session = client.create(params, id=id, optimizer="sgd", **settings)
            session.update(params, np.ones(size))


def step(service, place):
    owner, id = place.split("/")
    with client_of(service, owner) as client:
        params = (session := client.session(id)).params()
        session.update(params, params)


def contents(service, place):
    """All that can be read of a session."""
    owner, id = place.split("/")
    path = f"/owners/{owner}/v1/sessions/{id}"
    shown = call(service, "GET", path).json()
    arrays, _ = safetensors.load(call(service, "GET", f"{path}/checkpoint").content)
    return {
        **{key: value for key, value in shown.items() if key not in NOT_KEPT},
        "members": shown["roster"] and [each["name"] for each in shown["roster"]["members"]],
        "arrays": {name: array.tobytes() for name, array in arrays.items()},
        "history": call(service, "GET", f"{path}/history").json(),
    }


def copy(gradwire, source, target, *flags):
    assert (taken := gradwire("backup", "b.zip", "-f", "--url", source.url)).code == 0, taken.err
    return gradwire("restore", "b.zip", "--url", target.url, *flags)


def manifest_of(path="b.zip"):
    return json.loads(zipfile.ZipFile(path).read("manifest.json"))


def files():
    return sorted(path.name for path in Path().iterdir())


def test_every_kind_of_session_goes_round_the_stores_and_trains_on_to_the_same_bits(on, gradwire):
    fill(f"{on.source.url}/owners/-", {run: RUNS[run] for run in KINDS})
    with client_of(on.source, "-") as client:
        client.create(shapes={"w": [3]}, id="bare", ttl_seconds=3600, tags={"seed": 1})
        client.create(shapes={"w": [3]}, id="unseen", optimizer="adam").step({"w": np.ones(3)})
    expected = {place: contents(on.source, place) for place in places(on.source)}
    assert len(expected) == len(KINDS) + 2
    assert expected["-/private"]["privacy_spent"]["epsilon"] > 0
    assert expected["-/long"]["step"] > len(LONG_LOSSES)

    assert copy(gradwire, on.source, on.open).code == 0
    restored = copy(gradwire, on.open, on.target)
    assert restored.code == 0, restored.err
    assert "The epsilon of -/private leaves out" in restored.err
    assert {place: contents(on.target, place) for place in places(on.target)} == expected

    for run in set(KINDS) - {"private"}:  # That one draws noise.
        for service in (on.source, on.target):
            advance(f"{service.url}/owners/-", run, range(STORED_STEPS, STORED_STEPS + 2))
        ours, theirs = (contents(service, f"-/{run}") for service in (on.source, on.target))
        assert (ours["arrays"], ours["step"]) == (theirs["arrays"], theirs["step"]), run
        assert ours["step"] > expected[f"-/{run}"]["step"] or run == "population"


def test_names_and_ids_that_collide_as_file_names_stay_apart(on, gradwire):
    wanted = ["Vision/run", "vision/Run", "vision/a..", "vision/con", "vision/run", "vision/run."]
    make(on.source, *wanted, "vision/" + "x" * 128)
    restored = copy(gradwire, on.source, on.target)
    assert (restored.code, restored.err) == (0, "")
    assert restored.out.splitlines()[0] == "Vision/run: restored, at step 1"
    assert places(on.target) == places(on.source)
    assert all(contents(on.target, place) == contents(on.source, place) for place in wanted)

    assert files() == ["b.zip"]
    assert stat.S_IMODE(Path("b.zip").stat().st_mode) == 0o600
    archive, listed = zipfile.ZipFile("b.zip"), manifest_of()["sessions"]
    assert len({name.lower() for name in archive.namelist()}) == len(listed) + 1 == 8
    assert all(hashlib.sha256(archive.read(s["file"])).hexdigest() == s["sha256"] for s in listed)
    archive.extract(listed[0]["file"])
    assert gradwire("import", listed[0]["file"], "alone", "--url", on.open.url).code == 0


def test_only_an_admin_gets_a_whole_backup_and_others_must_ask_for_their_own(on, gradwire):
    make(on.source, "speech/theirs", "vision/mine")
    vision = "--token", SECRETS["vision"]
    refused = gradwire("backup", "b.zip", "--url", on.source.url, *vision)
    assert (refused.code, files()) == (5, [])
    assert "Only an admin" in refused.err and "--own" in refused.err
    refused = gradwire("backup", "b.zip", "--url", f"{on.source.url}/owners/vision")
    assert (refused.code, files()) == (1, [])
    assert "/owners/vision" in refused.err

    assert gradwire("backup", "b.zip", "--own", "--url", on.source.url, *vision).code == 0
    assert gradwire("restore", "b.zip", "--url", on.target.url, *vision).code == 0
    assert gradwire("restore", "b.zip", "--url", f"{on.target.url}/owners/Vision").code == 0
    assert places(on.target) == ["Vision/mine", "vision/mine"]


def test_a_restore_says_when_a_name_is_missing_from_the_target(on, gradwire):
    make(on.source, "-/old", "speech/run", "vision/run")
    refused = copy(gradwire, on.source, on.open)
    assert (refused.code, places(on.open)) == (5, [])
    assert "--move speech=NAME" in refused.err
    again = "restore", "b.zip", "--url", on.open.url, "--move", "speech=-"
    assert "two sessions -/run" in gradwire(*again, "--move", "vision=-").err
    assert "did you mean 'speech'" in gradwire(*again, "--only", "speach").err
    assert gradwire(*again, "--only", "speech", "--only", "-/old").code == 0
    assert contents(on.open, "-/run") == contents(on.source, "speech/run")

    as_vision = "restore", "b.zip", "--url", on.target.url, "--token", SECRETS["vision"]
    as_name = {"Authorization": f"Bearer {SECRETS['vision']}"}
    assert call(on.target, "GET", "/v1/admin/names", as_name).status_code == 403
    assert (gradwire(*as_vision).code, places(on.target)) == (5, [])
    assert gradwire(*as_vision, "--only", "vision").code == 0
    restored = gradwire("restore", "b.zip", "--url", on.target.url)
    assert (restored.code, places(on.target)) == (0, places(on.source))
    assert restored.err.count("Only an admin will see") == 2
    assert "of no name" in restored.err and "of speech, which has no token" in restored.err


def test_an_existing_session_is_replaced_only_when_asked(on, gradwire):
    make(on.source, "vision/a", "vision/b", "vision/c")
    make(on.target, "vision/b")
    make(on.target, "vision/c", size=5)
    before = contents(on.target, "vision/b")
    restored = copy(gradwire, on.source, on.target, "--json")
    assert restored.code == 4
    assert [row["result"] for row in json.loads(restored.out)] == ["restored", "exists", "exists"]
    assert "at the backup's step, 1, but is another run" in restored.out + restored.err
    assert contents(on.target, "vision/b") == before

    for _ in range(2):  # The second is no resend of the first.
        step(on.target, "vision/b")
        replaced = gradwire("restore", "b.zip", "--url", on.target.url, "--replace")
        ours, theirs = (contents(service, "vision/b") for service in (on.source, on.target))
        assert ours["arrays"] == theirs["arrays"]
    assert replaced.code == 1
    assert "vision/c: failed" in replaced.err and "delete it" in replaced.err


def test_nobody_is_told_to_delete_a_session_that_has_spent_privacy(on, gradwire):
    make(on.source, "vision/a")
    make(on.target, "vision/a", clip={"each": 1}, privacy={"noise_multiplier": 2, "delta": 1e-5})
    replaced = copy(gradwire, on.source, on.target, "--replace")
    assert (replaced.code, "delete it" in replaced.err) == (1, False)
    assert "record of privacy spent" in replaced.err


def test_an_interrupted_restore_finishes_and_keeps_what_has_trained_since(on, gradwire):
    make(on.source, "vision/a", "vision/b", "vision/c", "vision/d")
    with Proxy(on.target.port) as proxy:

        def fail_from_c_on(exchange):
            if exchange.command == "PUT" and "/c/" in exchange.path:
                proxy.choose = lambda _: lambda exchange: exchange.hang_up()
                return drop_reply
            return relay

        proxy.choose = fail_from_c_on
        assert copy(gradwire, on.source, proxy, "--patience", 0).code == 6
    assert places(on.target) == ["vision/a", "vision/b", "vision/c"]
    step(on.target, "vision/a")
    finished = gradwire("restore", "b.zip", "--url", on.target.url)
    assert finished.code == 0
    assert finished.out.splitlines() == [
        "vision/a: already there, at step 2",
        "vision/b: already there, at step 1",
        "vision/c: already there, at step 1",
        "vision/d: restored, at step 1",
    ]


def test_sessions_that_change_during_a_backup_are_followed(on, gradwire):
    make(on.source, "vision/a", "vision/b", "vision/c")

    def meddle(exchange):
        call(on.source, "DELETE", "/owners/vision/v1/sessions/b")
        step(on.source, "vision/c")
        make(on.source, "speech/new")
        relay(exchange)

    with Proxy(on.source.port) as proxy:
        proxy.once(meddle, "/a/checkpoint")
        proxy.once(drop_reply, "/c/checkpoint")
        taken = gradwire("backup", "b.zip", "--url", proxy.url, "--json")
    assert taken.code == 0
    assert "vision/b was deleted" in taken.err
    steps = {each["id"]: each["position"]["step"] for each in json.loads(taken.out)["sessions"]}
    assert steps == {"a": 1, "c": 2, "new": 1}


@pytest.mark.parametrize("shards", [1, 3])
def test_a_session_that_trains_meanwhile_is_saved_at_one_commit(on, gradwire, shards):
    params, is_done = np.zeros(6000), threading.Event()
    with client_of(on.source, "vision") as client, ThreadPoolExecutor(1) as threads:
        session = client.create(params, id="run", optimizer={"name": "sgd", "lr": 1}, shards=shards)

        def train():
            while not is_done.is_set():
                session.update(params, -np.ones(6000), loss=1)

        training = threads.submit(train)
        try:
            wait_until(params.any, "training has begun", 120)
            assert copy(gradwire, on.source, on.target).code == 0
        finally:
            is_done.set()
        training.result()
    with client_of(on.target, "vision") as client:
        restored = client.session("run")
        steps = restored.info()["step"]
        assert set(restored.params()["w"]) == {steps} == {restored.history()[-1]["step"]}


def test_a_proxy_that_answers_404_does_not_pass_for_deletions(on, gradwire):
    make(on.source, "vision/a")
    with Proxy(on.source.port) as proxy:
        proxy.choose = lambda exchange: answer(404) if "/owners/" in exchange.path else relay
        taken = gradwire("backup", "b.zip", "--url", proxy.url)
    assert (taken.code, files()) == (1, ["b.incomplete.zip"])


def test_a_damaged_session_is_named_and_the_last_backup_brings_it_back(on, gradwire):
    make(on.source, "vision/a", "vision/c")
    make(on.source, "vision/large", size=10_000)
    assert gradwire("backup", "b.zip", "--url", on.source.url).code == 0
    good, expected = Path("b.zip").read_bytes(), contents(on.source, "vision/large")
    call(on.source, "POST", "/owners/vision/v1/sessions/large/fork", json={"id": "b"})
    store = on.redis.client()
    assert store.delete(*store.keys("gradwire:{vision:b}:chunk:*"))

    taken = gradwire("backup", "b.zip", "--force", "--url", on.source.url)
    assert (taken.code, taken.out) == (1, "b.incomplete.zip\n")
    assert "vision/b is not saved" in taken.err
    assert Path("b.zip").read_bytes() == good
    restored = gradwire("restore", "b.incomplete.zip", "--url", on.target.url)
    assert (restored.code, places(on.target)) == (1, ["vision/a", "vision/c", "vision/large"])
    assert "vision/b: not in the backup" in restored.err

    call(on.source, "DELETE", "/owners/vision/v1/sessions/large")
    again = "restore", "b.zip", "--url", on.source.url, "--only", "vision/large"
    assert gradwire(*again).code == 0
    assert store.delete(*store.keys("gradwire:{vision:large}:chunk:*"))
    assert "cannot be read" in gradwire(*again).err
    replaced = gradwire(*again, "--replace")
    assert (replaced.code, "delete it" in replaced.err) == (1, True), replaced
    call(on.source, "DELETE", "/owners/vision/v1/sessions/large")
    assert gradwire(*again).code == 0
    assert contents(on.source, "vision/large") == expected


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_backup_leaves_the_last_one(on, gradwire, number):
    make(on.source, "vision/a", "vision/b", size=10_000)
    Path("b.zip").write_bytes(b"the last one")
    with Proxy(on.source.port) as proxy:
        proxy.once(held := Withhold(forward=False), "/b/checkpoint")
        command = [sys.executable, "-m", "gradwire_service", "backup", "b.zip", "--force"]
        variables = clean_environment(GRADWIRE_URL=proxy.url, GRADWIRE_TOKEN=ADMIN)
        with subprocess.Popen(command, env=variables) as process:
            was_reached = held.reached.wait(120)
            process.send_signal(number)
        assert was_reached and process.returncode != 0
    assert Path("b.zip").read_bytes() == b"the last one"
    drafts = [name for name in files() if name != "b.zip"]
    assert len(drafts) == (number == signal.SIGKILL)
    assert all("cut short" in gradwire("restore", draft, "--check").err for draft in drafts)


def test_a_file_is_replaced_only_when_asked_and_never_by_an_empty_backup(on, gradwire):
    Path("b.zip").write_bytes(b"the last one")
    assert gradwire("backup", "b.zip", "--url", on.source.url).code == 4
    assert "no sessions" in gradwire("backup", "b.zip", "--force", "--url", on.source.url).err
    assert (files(), Path("b.zip").read_bytes()) == (["b.zip"], b"the last one")
    assert "nowhere: No such file" in gradwire("backup", "nowhere/", "--url", on.source.url).err
    dated = gradwire("backup", ".", "--url", on.source.url).out.strip()
    assert dated.startswith("gradwire-20") and gradwire("restore", dated, "--check").code == 0


def test_a_backup_goes_through_a_pipe(on, gradwire, monkeypatch):
    class Pipe(io.BytesIO):
        def seekable(self):
            return False

    make(on.source, "vision/a")
    piped = gradwire("backup", "-", "--url", on.source.url).out.encode(errors="surrogateescape")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(Pipe(piped)))
    assert gradwire("restore", "-", "--url", on.target.url).code == 0
    assert contents(on.target, "vision/a") == contents(on.source, "vision/a")


def test_a_damaged_checkpoint_is_named_and_not_restored(on, gradwire):
    make(on.source, "vision/a", "vision/b")
    assert gradwire("backup", "b.zip", "--url", on.source.url).code == 0
    with zipfile.ZipFile("b.zip") as old, zipfile.ZipFile("new.zip", "w") as new:
        for name in old.namelist():  # The zip file's own checksums are right.
            data = old.read(name)
            new.writestr(name, data[:-1] + b"\x01" if "_a." in name else data)
    for flags in (["--check"], ["--url", on.target.url]):
        restored = gradwire("restore", "new.zip", *flags)
        assert restored.code == 1
        assert "vision/a: failed" in restored.err and "checksum" in restored.err
    assert places(on.target) == ["vision/b"]


def test_a_large_session_is_never_held_whole_and_a_full_store_takes_the_others(on, gradwire):
    size = 3_000_000
    with client_of(on.source, "-") as client:
        client.create(np.zeros(size), id="large", optimizer="sgd")
    make(on.source, "-/small")
    copy(gradwire, on.target, on.target)  # So that the imports are not counted.
    tracemalloc.start()
    try:
        assert copy(gradwire, on.source, on.target).code == 0
        assert tracemalloc.get_traced_memory()[1] < 8 * size / 3
    finally:
        tracemalloc.stop()

    def cap(nbytes):
        for node in on.cluster.nodes:
            node.client().config_set("maxmemory", nbytes)

    cap(20 << 20)
    try:
        full = gradwire("restore", "b.zip", "--url", on.open.url)
    finally:
        cap(0)
    assert (full.code, places(on.open)) == (6, ["-/small"])
    assert "-/large: no room" in full.err


def test_a_full_quota_stops_only_that_name_and_a_second_run_finishes(on, gradwire):
    make(on.source, "Vision/a", "Vision/b", "vision/a")
    make(on.target, "Vision/other")
    restored = copy(gradwire, on.source, on.target)
    assert (restored.code, places(on.target)) == (1, ["Vision/a", "Vision/other", "vision/a"])
    assert "Vision/b: failed" in restored.err and "max_sessions" in restored.err
    call(on.target, "DELETE", "/owners/Vision/v1/sessions/other")
    assert gradwire("restore", "b.zip", "--url", on.target.url).code == 0
    assert places(on.target) == places(on.source)


def test_a_caller_that_is_at_the_backup_goes_on_and_one_that_is_ahead_is_told(on, gradwire):
    params, twin_params = values("int8", 0), values("int8", 0)
    with Proxy(on.source.port) as proxy, client_of(proxy, "vision") as client:
        session = client.create(params, id="run", wire="int8")
        with client_of(on.open, "-") as elsewhere:
            twin = elsewhere.create(twin_params, wire="int8")
            for number in range(6):
                if number == 3:
                    assert copy(gradwire, on.source, on.target).code == 0
                    proxy.upstream_port = on.target.port
                    proxy.cut_connections()
                session.update(params, values("int8", number))
                twin.update(twin_params, values("int8", number))
        assert all(params[name].tobytes() == twin_params[name].tobytes() for name in params)

        # The source goes on from the same backup, and reaches the same step by other gradients.
        advance(f"{on.source.url}/owners/vision", "int8", range(7, 10), id="run")
        proxy.upstream_port = on.source.port
        proxy.cut_connections()
        with pytest.raises(LostData):
            session.update(params, params)


@pytest.mark.parametrize(
    ("settings", "fields"),
    [
        ({}, {}),
        ({"clip": {"each": 1}, "privacy": {"noise_multiplier": 1, "delta": 1e-5}}, {}),
        ({"workers": {"mode": "async"}}, {"worker": "a", "step": 0}),
        (
            {"workers": {"mode": "ssp", "count": 1, "max_lead": 1}, "shards": 2},
            {"worker": "a", "step": 0},
        ),
    ],
    ids=["only-a-key", "private", "async", "ssp"],
)
def test_a_resend_that_outlives_a_restore_counts_once(on, gradwire, settings, fields):
    def send(service):
        body, key = {"grads": {"w": [1, 1]}, **fields}, {"Idempotency-Key": "one"}
        return call(service, "POST", "/v1/sessions/run/step", key, json=body)

    created = {"id": "run", "params": {"w": [0, 0]}, "optimizer": "sgd", **settings}
    assert call(on.source, "POST", "/v1/sessions", json=created).status_code == 201
    assert send(on.source).json()["applied"]
    assert copy(gradwire, on.source, on.target).code == 0
    reply = send(on.target).json()
    if "privacy" in settings:
        assert "applied already" in reply["detail"]
    else:
        assert reply["applied"]
    assert contents(on.target, "root/run") == contents(on.source, "root/run")


def test_gradients_that_a_backup_leaves_out_are_counted_and_can_be_sent_again(on, gradwire):
    def send(service, id, **fields):
        body = {"grads": {"w": [1.0]}, **fields}
        return call(service, "POST", f"/v1/sessions/{id}/step", json=body).json()

    private = {"clip": {"each": 1}, "privacy": {"noise_multiplier": 1, "delta": 1e-5}}
    for id, settings in {
        "round": {"workers": {"mode": "population", "count": 2}, "reduce": "sum"},
        "noise": {"accumulate": 3, **private},
    }.items():
        created = {"id": id, "params": {"w": [0]}, "optimizer": {"name": "sgd", "lr": 1}}
        assert call(on.source, "POST", "/v1/sessions", json=created | settings).status_code == 201
    send(on.source, "round", worker="a", step=0, wait=False)
    told = send(on.source, "noise")
    taken = gradwire("backup", "b.zip", "--url", on.source.url)
    assert taken.err.count("is saved without 1 gradient") == 2
    assert gradwire("restore", "b.zip", "--url", on.target.url).code == 0

    for worker in "aab":
        send(on.target, "round", worker=worker, step=0, wait=False)
    assert call(on.target, "GET", "/v1/sessions/round/params").json()["params"] == {"w": [-2]}
    lost = send(on.target, "noise", step=told["step"], stamp=told["stamp"])
    assert lost["type"].endswith("lost-data")

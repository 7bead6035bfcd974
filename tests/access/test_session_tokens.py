"""A token for one session opens that session alone, for its role alone, while it lasts."""

import json
import secrets
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import save

from tests.access.conftest import ADMIN, OTHER, OWNER, bearing, mint
from tests.operations.tools import (
    RAW,
    SAFETENSORS,
    STEP,
    begun,
    connect,
    create,
    head,
    problem,
    read_log,
    read_reply,
)
from tests.support.redis_servers import RedisServer, wait_until
from tests.support.service import Service

ASYNC = {"workers": {"mode": "async"}}
ORDERED = {"shapes": [{"name": "w", "shape": [2]}], "dtype": "float32"}
SESSION = "/v1/sessions/{id}"
FOR_ALL = {"GET /healthz", "GET /readyz", "GET /v1/optimizers", "GET /v1/schedules"}
FOR_ALL |= {f"GET {SESSION}", f"GET {SESSION}/params", f"GET {SESSION}/shards/{{shard}}"}
OPEN = {
    "viewer": FOR_ALL | {f"GET {SESSION}/history"},
    "worker": FOR_ALL
    | {
        *("POST /v1/sessions", f"POST {SESSION}/step", f"GET {SESSION}/deltas/{{index}}"),
        *(
            f"PUT {SESSION}/parts/{{upload}}/{{index}}",
            f"GET {SESSION}/roll",
            f"POST {SESSION}/roll",
        ),
        *(f"PUT {SESSION}/workers/{{worker}}", f"DELETE {SESSION}/workers/{{worker}}"),
    },
}


def every_route(http, id):
    for template, operations in http.get("/openapi.json").json()["paths"].items():
        path = template.format(id=id, upload="a", index=0, worker="a", shard=0, token="a")
        yield from ((f"{method.upper()} {template}", method, path) for method in operations)


def id_of(path):
    return path.rpartition("/")[2]


@pytest.mark.parametrize("role", OPEN)
def test_a_role_has_its_routes_and_no_other(owner, role):
    path, sibling = create(owner, **ASYNC), create(owner, **ASYNC)
    guest = bearing(mint(owner, path, role))

    def open_routes(id, prefix=""):
        return {
            name
            for name, method, url in every_route(owner, id)
            if owner.request(method, prefix + url, headers=guest).status_code != 403
        }

    assert open_routes(id_of(path)) == OPEN[role]
    of_no_session = {name for name in OPEN[role] if "{id}" not in name}
    assert open_routes(id_of(sibling)) == open_routes("absent") == of_no_session
    assert open_routes(id_of(path), "/owners/rival") == {"GET /healthz", "GET /readyz"}
    assert "owner's token" in problem(owner.get("/metrics", headers=guest), 403)["detail"]
    assert owner.head(path, headers=guest).status_code == 200


OPTIONS = [{"lr": 1e6}, {"lr": 0}, {"optimizer": {"lr": 1e6}}, {"groups": [{"lr": 1e6}]}]


@pytest.mark.parametrize("options", OPTIONS)
def test_a_worker_sends_no_options_in_any_encoding(owner, options):
    path = create(owner, **ORDERED, groups=[{"match": ["w"], "lr": 2}])
    guest, raw = bearing(mint(owner, path)), np.ones(2, "f4").tobytes()
    query = "step=0&" + "&".join(f"{key}={json.dumps(value)}" for key, value in options.items())
    in_header = guest | RAW | {"Gradwire-Fields": query}
    file = save({"w": np.ones(2, "f4")})
    part = owner.put(f"{path}/parts/u/0?step=0&part_size=256", content=raw, headers=guest | RAW)
    part.raise_for_status()
    replies = [
        owner.post(f"{path}/step", json=STEP | options, headers=guest),
        owner.post(f"{path}/step?{query}", content=raw, headers=guest | RAW),
        owner.post(f"{path}/step?fields=header", content=raw, headers=in_header),
        owner.post(f"{path}/step?{query}", content=file, headers=guest | SAFETENSORS),
        owner.put(f"{path}/parts/u/0?{query}&part_size=256", content=raw, headers=guest | RAW),
        owner.post(f"{path}/step?{query}&upload=u&part_size=256", headers=guest),
    ]
    for reply in replies:
        assert f"cannot send {next(iter(options))}" in problem(reply, 403)["detail"]
    plain = STEP | {"loss": 3, "weight": 2, "lr": None, "optimizer": {}, "groups": [{}]}
    assert owner.post(f"{path}/step", json=plain, headers=guest).json()["deltas"] == {"w": [-1, 1]}


def test_a_session_without_workers_has_no_name_to_bind(owner):
    reply = owner.post(f"{create(owner)}/tokens", json={"role": "worker", "worker": "a"})
    assert "has no workers" in problem(reply, 422)["detail"]


def test_a_bound_token_has_one_name(owner):
    path = create(owner, **ORDERED, workers={"mode": "sync", "count": 1})
    owner.put(f"{path}/params", json={"params": {"w": [0, 0]}})
    guest, raw = bearing(mint(owner, path, worker=7)), {"content": bytes(8)}

    def attempts(name):
        yield "PUT", f"/workers/{name}", {}
        yield "POST", "/roll", {"json": {"worker": name, "token": "t", "action": "start"}}
        yield "GET", f"/roll?worker={name}&token=t", {}
        yield "POST", "/step", {"json": STEP | {"worker": name}}
        yield "POST", f"/step?step=1&worker={name}", raw
        yield "PUT", f"/parts/u/0?step=2&part_size=256&worker={name}", raw
        yield "POST", f"/step?step=2&part_size=256&upload=u&worker={name}", {}
        yield "DELETE", f"/workers/{name}", {}

    def send(method, suffix, body):
        return owner.request(
            method, path + suffix, headers=guest | RAW if body is raw else guest, **body
        )

    for attempt in [*attempts("8"), *attempts("07"), ("POST", "/step", {"json": STEP})]:
        assert "for the worker '7'" in problem(send(*attempt), 403)["detail"]
    for attempt in attempts("7"):
        send(*attempt).raise_for_status()
    assert owner.get(path).json()["step"] == 3


def test_a_worker_joins_and_neither_creates_nor_tags(owner):
    creation = {"params": {"w": [1, 2]}, "optimizer": {"name": "sgd", "lr": 1}}
    path = create(owner, tags=["own"])
    guest, before = bearing(mint(owner, path)), owner.get(path).json()
    joining = creation | {"id": id_of(path), "tags": ["theirs"], "ttl_seconds": 1}
    assert owner.post("/v1/sessions", json=joining, headers=guest).json() == before
    problem(owner.post("/v1/sessions", json=joining | {"optimizer": "adam"}, headers=guest), 409)
    for others in ({}, {"id": "new"}):
        problem(owner.post("/v1/sessions", json=creation | others, headers=guest), 403)
    assert owner.get(path).json() == before


@pytest.mark.parametrize("shards", [1, 2])
def test_it_passes_to_no_fork_checkpoint_or_later_session(owner, shards):
    settings = {"shards": shards, "params": {"w": [0] * 600}}
    path = create(owner, **settings)
    revoked, token = mint(owner, path), mint(owner, path)
    checkpoint = owner.get(f"{path}/checkpoint").content
    assert token["id"].encode() not in checkpoint
    copies = [f"/v1/sessions/{secrets.token_hex(4)}" for _ in range(2)]
    owner.post(f"{path}/fork", json={"id": id_of(copies[0])}).raise_for_status()
    owner.put(f"{copies[1]}/checkpoint", content=checkpoint).raise_for_status()
    for copy in copies:
        assert owner.get(f"{copy}/tokens").json() == {"tokens": []}
        edited = {"token": token["token"].replace(id_of(path), id_of(copy))}
        problem(owner.get(copy, headers=bearing(edited)), 401)

    owner.delete(f"{path}/tokens/{revoked['id']}").raise_for_status()
    owner.put(f"{path}/checkpoint?replace=true", content=checkpoint).raise_for_status()
    assert owner.get(f"{path}/params", headers=bearing(token)).status_code == 200
    problem(owner.get(path, headers=bearing(revoked)), 401)

    owner.delete(path)
    problem(owner.get(path, headers=bearing(token)), 401)
    owner.put(f"{path}/checkpoint", content=checkpoint).raise_for_status()
    problem(owner.get(path, headers=bearing(token)), 401)


def test_a_near_miss_learns_nothing(owner):
    token = mint(owner, path := create(owner))["token"]
    misses = [
        token[:-1] + "01"[token[-1] == "0"],
        *(token.replace("~lab~", name) for name in ("~rival~", "~nobody~", "~~")),
        token.replace(id_of(path), "absent"),
    ]
    replies = [owner.get(path, headers=bearing({"token": miss})) for miss in misses]
    assert len({problem(reply, 401)["detail"] for reply in replies}) == 1


def test_it_expires(owner):
    path = create(owner)
    brief, lasting = mint(owner, path, ttl_seconds=0.05), mint(owner, path, ttl_seconds=3600)
    assert lasting["expires_at"] == lasting["created_at"] + 3600
    wait_until(lambda: owner.get(path, headers=bearing(brief)).status_code == 401, "it expires")
    assert (
        "expired"
        in problem(owner.post(f"{path}/step", json=STEP, headers=bearing(brief)), 401)["detail"]
    )
    assert owner.post(f"{path}/step", json=STEP, headers=bearing(lasting)).json()["step"] == 1
    del lasting["token"]
    assert owner.get(f"{path}/tokens").json() == {"tokens": [lasting]}


def test_a_resend_makes_one_token_and_brings_no_revoked_one_back(owner):
    path, key = create(owner), {"Idempotency-Key": "k"}

    def ask(role="worker"):
        return owner.post(f"{path}/tokens", json={"role": role}, headers=key)

    both = ask().json(), ask().json()
    assert [owner.get(path, headers=bearing(each)).status_code for each in both] == [200, 200]
    assert [each["id"] for each in owner.get(f"{path}/tokens").json()["tokens"]] == [both[1]["id"]]
    problem(ask("viewer"), 422)
    for _ in range(2):
        assert owner.delete(f"{path}/tokens/{both[0]['id']}", headers=key).status_code == 204
    problem(owner.delete(f"{path}/tokens/{both[0]['id']}"), 404)
    problem(ask(), 409)
    assert [owner.get(path, headers=bearing(each)).status_code for each in both] == [401, 401]


@pytest.mark.parametrize("ending", ["revoked", "made anew"])
@pytest.mark.parametrize(
    ("route", "body"),
    [("step", STEP | {"worker": "a"}), ("roll", {"worker": "a", "token": "t", "action": "start"})],
)
def test_a_body_that_arrives_after_its_token_has_ended_changes_nothing(
    guarded, owner, ending, route, body
):
    token, text = mint(owner, path := create(owner, **ASYNC)), json.dumps(body).encode()
    headers = bearing(token) | {"Expect": "100-continue"}
    with begun(guarded, head("POST", f"{path}/{route}", len(text), headers)) as line:
        assert line.recv(100).startswith(b"HTTP/1.1 100")  # It has been let in.
        if ending == "revoked":
            owner.delete(f"{path}/tokens/{token['id']}").raise_for_status()
        else:
            owner.delete(path)
            create(owner, id=id_of(path), **ASYNC)
        line.sendall(text)
        problem(read_reply(line), 401)
    assert owner.get(path).json()["roster"]["members"] == []


def test_a_revoked_worker_that_waits_gets_no_deltas(owner):
    path = create(owner, workers={"mode": "sync", "count": 2})
    token = mint(owner, path)
    with ThreadPoolExecutor() as pool:
        step = {"json": STEP | {"worker": "a"}, "headers": bearing(token)}
        waiting = pool.submit(owner.post, f"{path}/step", **step)
        wait_until(lambda: owner.get(path).json()["round_began_at"], "it is in the round")
        owner.delete(f"{path}/tokens/{token['token']}").raise_for_status()
        problem(waiting.result(), 401)
    # Its gradient is still in the round, and a resend with a new token counts once.
    closed = owner.post(f"{path}/step", json=STEP | {"worker": "b"}).json()
    resent = owner.post(f"{path}/step", **step | {"headers": bearing(mint(owner, path))}).json()
    assert (resent["step"], resent["applied"], resent["deltas"]) == (1, True, closed["deltas"])


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "role"),
        ({"role": "admin"}, "role"),
        ({"role": "viewer", "worker": "a"}, "Leave worker out"),
        ({"role": "worker", "worker": ""}, "worker"),
        ({"role": "worker", "expires_in": 5}, "expires_in"),
        *(({"role": "worker", "ttl_seconds": ttl}, "ttl_seconds") for ttl in (0, -1, "1h", True)),
    ],
)
def test_a_doubtful_request_makes_none(owner, body, cause):
    path = create(owner)
    assert cause in problem(owner.post(f"{path}/tokens", json=body), 422)["detail"]
    assert owner.get(f"{path}/tokens").json() == {"tokens": []}


def test_a_service_without_tokens_makes_none_but_an_admin_can_for_its_sessions(guarded, http):
    path = create(http)
    refusal = http.post(f"{path}/tokens", json={"role": "worker"})
    assert "GRADWIRE_TOKENS" in problem(refusal, 409)["detail"]
    with connect(guarded, ADMIN) as admin:
        assert admin.get(path, headers=bearing(mint(admin, f"/owners/-{path}"))).status_code == 200


def test_no_secret_is_stored_or_logged(guarded, owner, redis):
    token = mint(owner, path := create(owner))
    owner.get(path, headers=bearing(token))
    owner.get(f"{path}/tokens/{token['token']}", headers={"X-Request-Id": token["id"]})
    wait_until(
        lambda: token["id"] in {line.get("request_id") for line in read_log(guarded)},
        "it is logged",
    )
    assert token["id"] in {line.get("token") for line in read_log(guarded)}
    with redis.client() as store:
        stored = b"".join(store.hvals(f"gradwire:{{lab:{id_of(path)}}}"))
    secret = token["token"].rpartition("~")[2]
    assert token["id"].encode() in stored
    assert secret.encode() not in stored
    assert secret not in guarded.log


@pytest.mark.slow
def test_every_replica_knows_of_a_token_and_of_its_end(tmp_path):
    (names := tmp_path / "tokens").write_text(f"lab:{OWNER}\n")
    with (
        RedisServer() as redis,
        Service("--tokens-file", str(names), redis=redis.url) as first,
        Service("--tokens-file", str(names), redis=redis.url) as replica,
        connect(first, OWNER) as owner,
        connect(replica, OWNER) as there,
    ):
        path = create(owner, **ASYNC)
        for step, suffix in enumerate(["", "/params", "/step"]):
            there.get(path)  # Its copy is now older than the token.
            guest = bearing(token := mint(owner, path))
            body = {"json": STEP | {"step": step, "worker": "a"}, "headers": guest}
            assert there.post(f"{path}/step", **body).json()["step"] == step + 1
            with redis.client() as store:  # So that it may not hear of the revocation.
                store.client_kill_filter(_type="pubsub")
            owner.delete(f"{path}/tokens/{token['id']}").raise_for_status()
            problem(
                there.request("POST" if suffix == "/step" else "GET", path + suffix, **body), 401
            )

        asking = {"json": {"role": "worker"}, "headers": {"Idempotency-Key": "k"}}
        there.post(f"{path}/tokens", **asking)  # Its copy now has the token, but only this secret.
        guest = bearing(owner.post(f"{path}/tokens", **asking).json())
        body = {"json": STEP | {"step": 3, "worker": "a"}, "headers": guest}
        assert there.post(f"{path}/step", **body).status_code == 200

        replica.restart()
        assert there.get(path, headers=guest).status_code == 200
        names.write_text(f"rival:{OTHER}\n")
        replica.restart()
        problem(there.get(path, headers=guest), 401)

"""With tokens, every caller needs one, and sees only the sessions of its name."""

import pytest

from gradwire import Client
from gradwire.protocol.errors import Unauthorized
from tests.operations.tools import RAW, STEP, connect, create, problem, read_log
from tests.support.redis_servers import wait_until
from tests.support.service import Service

# One name begins another, and the first has two secrets, as it would while one replaces the other.
TOKENS = "team:first-secret,team:next-secret, team-b:other:secret, ops:admin-secret admin"
PREFLIGHT = {
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization",
}


@pytest.fixture(scope="module")
def guarded(redis):
    env = {"GRADWIRE_TOKENS": TOKENS, "GRADWIRE_CORS_ORIGINS": "https://lab.example"}
    with Service("--log-level", "debug", redis=redis.url, env=env) as service:
        yield service


@pytest.fixture
def nobody(guarded):
    with connect(guarded) as http:
        yield http


@pytest.fixture
def team(guarded):
    with connect(guarded, "first-secret") as http:
        yield http


@pytest.fixture
def others(guarded):
    with connect(guarded, "other:secret") as http:
        yield http


def test_every_documented_route_but_health_needs_a_token(nobody):
    answered = set()
    for template, operations in nobody.get("/openapi.json").json()["paths"].items():
        path = template.format(id="a", upload="a", index=0, worker="a", shard=0, token="a")
        for method, operation in operations.items():
            reply = nobody.request(method, path)
            assert (reply.status_code == 401) == bool(operation["security"]), (method, path)
            answered |= {path} if reply.status_code != 401 else set()
    assert answered == {"/healthz", "/readyz"}


@pytest.mark.parametrize(
    "path", ["/metrics", "/v1/unknown", "//v1/sessions", "/healthz/%2e%2e/v1/sessions"]
)
def test_other_paths_need_one_too(nobody, guarded, path):
    problem(nobody.get(guarded.url + path), 401)


def test_the_pages_load_without_a_token_so_that_they_can_ask_for_one(nobody):
    assert [nobody.get(path).status_code for path in ("/", "/docs", "/assets/main.js")] == [200] * 3
    problem(nobody.get("/assets/%2e%2e/v1/sessions"), 404)


@pytest.mark.parametrize(
    "authorization",
    [
        *(b"", b"Bearer", b"first-secret", b"Basic first-secret", b"Bearer first-secre"),
        *(b"Bearer first-secrets", b"Bearer FIRST-SECRET", b"Bearer team:first-secret"),
        *(b"Bearer team", b"Bearer \xff\xfe"),
    ],
)
def test_a_near_miss_is_refused(nobody, authorization):
    reply = nobody.get("/v1/sessions", headers={b"Authorization": authorization})
    assert "Authorization: Bearer" in problem(reply, 401)["detail"]
    assert reply.headers["WWW-Authenticate"] == "Bearer"


def test_both_secrets_of_a_name_see_its_sessions(nobody, team):
    path = create(team)
    assert nobody.get(path, headers={"Authorization": "bearer  next-secret"}).status_code == 200


def test_another_names_session_does_not_exist_on_any_route(team, others, http):
    path = create(team, workers={"mode": "async"})
    before = team.get(path).json()
    requests = [
        *(("GET", suffix, {}) for suffix in ("", "/params", "/checkpoint", "/history")),
        ("PATCH", "", {"json": {"optimizer": {"lr": 9}}}),
        ("POST", "/step", {"json": {**STEP, "worker": "a"}}),
        ("PUT", "/parts/a/0?step=0&part_size=256", {"content": bytes(16), "headers": RAW}),
        ("PUT", "/params", {"json": {"params": {"w": [0, 0]}}}),
        ("POST", "/metric", {"json": {"value": 1}}),
        ("POST", "/fork", {"json": {}}),
        ("DELETE", "/workers/a", {}),
        ("DELETE", "", {}),
    ]
    for stranger in (others, http):  # The second calls a service without tokens, on the same Redis.
        for method, suffix, options in requests:
            problem(stranger.request(method, path + suffix, **options), 404)
        assert before["id"] not in stranger.get("/v1/sessions?limit=1000").text
    assert team.get(path).json() == before


def test_two_names_can_use_one_id(team, others):
    path = create(team, id="same", params={"w": [1, 2]})
    create(others, id="same", params={"w": [5, 6]})
    team.post(f"{path}/step", json=STEP).raise_for_status()
    checkpoint = others.get(f"{path}/checkpoint").content
    others.put(f"{path}/checkpoint?replace=true", content=checkpoint).raise_for_status()

    assert others.get(f"{path}/params").json()["params"] == {"w": [5, 6]}
    others.delete(path).raise_for_status()
    assert team.get(f"{path}/params").json()["params"] == {"w": [0.5, 2.5]}


def test_a_token_is_enough_from_any_host_and_a_listed_page_can_read_a_refusal(nobody, team):
    page = {"Host": "gradwire.example", "Origin": "https://lab.example"}
    assert team.get("/v1/sessions", headers=page).status_code == 200
    assert nobody.options("/v1/sessions", headers=page | PREFLIGHT).status_code == 200
    refusal = nobody.get("/v1/sessions", headers=page)
    assert refusal.headers["Access-Control-Allow-Origin"] == "https://lab.example"


def test_the_client_sends_its_token(guarded, monkeypatch):
    with Client(guarded.url, "unknown") as client, pytest.raises(Unauthorized):
        client.create({"w": [1.0]})
    monkeypatch.setenv("GRADWIRE_TOKEN", "first-secret")
    with Client(guarded.url) as client:
        session = client.create({"w": [1.0]}, optimizer={"name": "sgd", "lr": 1})
        assert session.step({"w": [2.0]})["w"] == [-2]


def test_the_log_names_the_owner_and_no_secret(guarded, nobody, team):
    nobody.get("/v1/sessions?token=query-secret", headers={"Authorization": "Bearer bad-secret"})
    team.get("/v1/sessions", headers={"X-Request-Id": "last"})
    wait_until(lambda: read_log(guarded)[-1].get("request_id") == "last", "it is logged")
    assert read_log(guarded)[-1]["owner"] == "team"
    assert "secret" not in guarded.log


def test_the_start_line_names_who_is_let_in(guarded):
    assert guarded.log.splitlines()[0].endswith(
        "it lets in only the tokens of team, team-b, ops (admin)"
    )


def test_two_differing_tokens_in_one_request_are_refused(nobody):
    both = [("Authorization", "Bearer other:secret"), ("Authorization", "Bearer first-secret")]
    assert "Authorization" in problem(nobody.get("/v1/sessions", headers=both), 400)["detail"]


def test_an_admin_reaches_any_name_under_its_prefix_and_nobody_else_does(guarded, team, http):
    named, nameless = create(team), create(http)
    with connect(guarded, "admin-secret") as admin:
        problem(admin.get(named), 404)
        admin.post(f"/owners/team{named}/step", json=STEP).raise_for_status()
        assert admin.get(f"/owners/-{nameless}").json()["step"] == 0
        for name in ("~", "a:b", "%7Ba%7D", ""):
            problem(admin.get(f"/owners/{name}/v1/sessions"), 422)
    assert team.get(f"/owners/team{named}").json()["step"] == 1
    assert http.get(f"/owners/-{nameless}").status_code == 200
    for stranger, path in [(team, f"/owners/-{nameless}"), (http, f"/owners/team{named}")]:
        assert "admin" in problem(stranger.delete(path), 403)["detail"]
    assert any(line.get("caller") == "ops" for line in read_log(guarded))


def test_under_a_prefix_only_the_pages_need_no_token(nobody):
    assert nobody.get("/owners/team/assets/main.js").status_code == 200
    for path in ("/v1/sessions", "/metrics", "/owners/team/v1/sessions"):
        problem(nobody.get(f"/owners/team{path}"), 401)

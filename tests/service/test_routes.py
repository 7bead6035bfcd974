"""What holds for every route, and the routes that need no session."""

import json
import subprocess

import pytest
from pytest import approx

from tests.service.calls import RAW, SGD, new_id, ok, refused

FIRST_CALLS = """
curl localhost:8000/v1/sessions -d '{"id":"demo","optimizer":{"name":"adam","lr":0.1},"params":{"w":[1,2]}}'
curl localhost:8000/v1/sessions/demo/step -d '{"step":0,"grads":{"w":[0.5,-0.5]}}'
"""  # noqa: E501


@pytest.mark.slow
def test_the_first_two_calls_work_as_typed(service, http, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    http.delete("/v1/sessions/demo")
    lines = FIRST_CALLS.replace("8000", str(service.port)).strip().splitlines()
    created, stepped = (json.loads(subprocess.check_output(line, shell=True)) for line in lines)
    ok(http.delete("/v1/sessions/demo"), 204)
    assert created["id"] == "demo"
    assert stepped.pop("stamp")
    assert stepped == {
        "step": 1,
        "deltas": {"w": approx([-0.099999998, 0.099999998], rel=1e-12)},
        "applied": True,
        "lr": 0.1,
        "grad_norm": approx(0.5**0.5),
    }


@pytest.mark.parametrize(
    ("method", "route", "body"),
    [
        ("GET", "", None),
        ("PATCH", "", {"ema": 0.5}),
        ("DELETE", "", None),
        ("POST", "/step", {"grads": {"w": [1]}}),
        ("PUT", "/parts/a/0?step=0&part_size=256", None),
        ("POST", "/metric", {"value": 1}),
        ("GET", "/params", None),
        ("PUT", "/params", {"params": {"w": [1]}}),
        ("GET", "/checkpoint", None),
        ("POST", "/fork", {}),
        ("GET", "/history", None),
        ("DELETE", "/workers/a", None),
    ],
)
def test_a_missing_session_is_named(http, method, route, body):
    id = new_id()
    refused(http.request(method, f"/v1/sessions/{id}{route}", json=body), 404, id, code="not-found")


def test_a_wrong_method_is_told_the_right_ones(create):
    session = create({"w": [1]})
    for method, route, allowed in [
        ("GET", "/step", "POST, OPTIONS"),
        ("POST", "/params", "GET, HEAD, PUT, OPTIONS"),
    ]:
        response = session.request(method, route)
        refused(response, 405, allowed, code="method-not-allowed")
        assert response.headers["allow"] == allowed


def test_an_unknown_route_points_to_the_docs(http):
    refused(http.get("/sessions"), 404, "'/sessions'", "/docs")


def test_a_session_of_one_caller_has_no_worker_to_remove(create):
    refused(create({"w": [1]}).request("DELETE", "/workers/a"), 404, "workers")


@pytest.mark.parametrize(
    ("method", "route", "body", "mention"),
    [
        ("PATCH", "?ema=0.5", {}, "ema"),
        ("POST", "/fork?id=copy", {}, "id"),
        ("POST", "/metric?report=0", {"value": 1}, "report"),
        ("POST", "/step?step=0", {"grads": {"w": [1]}}, "'step'"),
        ("GET", "/params?veiw=eval", None, "'view'"),
        ("PUT", "/params?intial=true", {"params": {"w": [5]}}, "'initial'"),
    ],
)
def test_a_field_in_the_query_string_is_never_ignored(create, method, route, body, mention):
    session = create({"w": [1]})
    with session.unchanged():
        refused(session.request(method, route, json=body), 422, mention)


@pytest.mark.parametrize(
    ("method", "route", "kind"),
    [
        ("PATCH", "", RAW),
        ("POST", "/metric", "application/yaml"),
        ("POST", "/step", "multipart/form-data"),
        ("PUT", "/params", "text/csv"),
    ],
)
def test_a_content_type_that_a_route_cannot_read(create, method, route, kind):
    response = create({"w": [1]}).request(
        method, route, content=b"1", headers={"content-type": kind}
    )
    refused(response, 415, kind, "application/json", code="unsupported-media-type")


def test_a_compressed_body_is_refused_as_such(create):
    headers = {"content-encoding": "gzip"}
    response = create({"w": [1]}).request("POST", "/step", content=b"\x1f\x8b", headers=headers)
    refused(response, 415, "Content-Encoding")


def test_the_catalogues_hold_the_defaults_that_sessions_get(http, create):
    optimizers, schedules = (
        ok(http.get(f"/v1/{kind}")).json() for kind in ("optimizers", "schedules")
    )
    assert optimizers.keys() >= {"sgd", "momentum", "nesterov", "adam", "muon", "newton", "lion"}
    assert schedules.keys() >= {"constant", "power", "piecewise", "plateau", "hunt", "wsd"}
    assert all(entry["description"] for entry in (optimizers | schedules).values())
    shown = create({"w": [1]}, optimizer="rmsprop", schedule="plateau").created
    for catalogue, chosen in [(optimizers, shown["optimizer"]), (schedules, shown["schedule"])]:
        options = catalogue[chosen.pop("name")]["options"]
        assert {name: schema["default"] for name, schema in options.items()} == chosen


@pytest.mark.parametrize(
    ("path", "kind"),
    [
        ("/", "text/html"),
        ("/docs", "text/html"),
        ("/openapi.json", "application/json"),
        ("/healthz", "application/json"),
        ("/readyz", "application/json"),
        ("/metrics", "text/plain"),
    ],
)
def test_the_routes_outside_v1(http, path, kind):
    assert ok(http.get(path)).headers["content-type"].startswith(kind)


class TestIdempotencyKeys:
    @pytest.fixture
    def session(self, create):
        return create({"w": [1]}, optimizer=SGD, schedule={"name": "plateau", "patience": 0})

    @pytest.mark.parametrize(
        ("method", "route", "body"),
        [
            ("PATCH", "", {"optimizer": {"lr": 0.5}}),
            ("POST", "/metric", {"value": 1}),
            ("PUT", "/params", {"params": {"w": [5]}}),
            ("PUT", "/checkpoint?replace=true", None),
        ],
    )
    def test_a_late_repeat_changes_nothing_on_any_replica(
        self, session, replica, method, route, body
    ):
        content = session.checkpoint() if body is None else json.dumps(body)
        arguments = {"content": content, "headers": {"idempotency-key": "once"}}
        ok(session.request(method, route, **arguments))
        session.step({"w": [1]})
        session.patch(optimizer={"lr": 0.2})
        with session.unchanged():
            ok(session.request(method, route, **arguments))
            ok(session.on(replica).request(method, route, **arguments))

    @pytest.mark.parametrize("named", [True, False])
    def test_a_repeated_fork_gives_the_same_copy(self, session, named):
        arguments = {
            "json": {"id": new_id()} if named else {},
            "headers": {"idempotency-key": "once"},
        }
        first, second = (ok(session.request("POST", "/fork", **arguments), 201) for _ in range(2))
        assert first.json() == second.json()

    def test_a_repeated_import_is_no_conflict(self, http, session):
        path, file = f"/v1/sessions/{new_id()}/checkpoint", session.checkpoint()
        ok(http.put(path, content=file, headers={"idempotency-key": "once"}), 201)
        ok(http.put(path, content=file, headers={"idempotency-key": "once"}), 201)
        refused(http.put(path, content=file, headers={"idempotency-key": "other"}), 409)

    def test_a_refusal_does_not_use_up_its_key(self, session):
        headers = {"idempotency-key": "once"}
        refused(session.request("PATCH", json={"ema": 2}, headers=headers), 422)
        assert ok(session.request("PATCH", json={"ema": 0.5}, headers=headers)).json()["ema"] == 0.5

    def test_the_last_32_keys_of_64_characters_are_remembered(self, session):
        def report(key):
            return session.request(
                "POST", "/metric", json={"value": 1}, headers={"idempotency-key": key}
            )

        for number in range(32):
            ok(report(f"{number:064}"))
        with session.unchanged():
            ok(report("0" * 64))
            refused(report("0" * 65), 422, "Idempotency-Key", "64")

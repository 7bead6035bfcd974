"""What a caller sends to identify a request is honoured or refused, and never ignored."""

import json

import numpy as np
import pytest

from tests.service.calls import JSON, RAW, SGD, Session, new_id, ok, refused

ONE = {"w": [1]}
KEY = {"idempotency-key": "once"}
PLACE = ("step", "stamp", "updates", "lr")


def keyed(session, method, route, body, key="once"):
    content = body if isinstance(body, bytes) else json.dumps(body)
    return session.request(method, route, content=content, headers={"idempotency-key": key})


def place(response):
    return response.status_code, {k: v for k, v in response.json().items() if k in PLACE}


@pytest.fixture
def session(create):
    return create(ONE, optimizer=SGD, schedule={"name": "exponential", "steps": 1, "factor": 0.5})


class TestStamps:
    def test_a_stamp_stands_for_a_step_that_was_left_out(self, session, encoding):
        stamp = session.created["stamp"]
        for expected in (1, 2):
            first, again = (session.step(ONE, encoding, stamp=stamp) for _ in range(2))
            assert (first["step"], again["step"]) == (expected, expected)
            assert first["deltas"] == again["deltas"]
            stamp = first["stamp"]
        refused(session.send(ONE, encoding, stamp=session.created["stamp"]), 409)

    def test_so_it_does_for_a_long_body_and_for_a_worker(self, create):
        session = create({"w": np.zeros(20_000)}, workers={"mode": "async"})
        fields = {"worker": "a", "stamp": session.created["stamp"]}
        assert [session.step(session.random(0), RAW, **fields)["step"] for _ in "12"] == [1, 1]

    def test_a_stamp_from_before_new_parameters_gets_them(self, session):
        ok(session.send_params({"w": [5]}))
        reply = session.step(ONE, stamp=session.created["stamp"])
        assert (reply["applied"], reply["params"]) == (False, {"w": [5]})

    @pytest.mark.parametrize("stamp", ["0123456789abcdef", "undefined"])
    def test_an_invented_stamp_is_refused(self, session, encoding, stamp):
        with session.unchanged():
            refused(session.send(ONE, encoding, stamp=stamp), 422, "stamp")


def test_a_worker_is_not_taken_for_the_only_caller(session):
    with session.unchanged():
        refused(session.send(ONE, worker="a"), 422, "worker", "workers")
    assert session.step(ONE, worker="a", step=0)["applied"]


class TestKeyedSteps:
    def test_a_key_makes_a_step_count_once(self, session, replica):
        first = ok(keyed(session, "POST", "/step", {"grads": ONE}))
        with session.unchanged():
            again = keyed(session.on(replica), "POST", "/step", {"grads": ONE})
        assert again.json() == first.json()

    def test_a_late_copy_is_not_applied_again(self, session):
        for key in "ab":
            ok(keyed(session, "POST", "/step", {"grads": ONE}, key))
        with session.unchanged():
            refused(keyed(session, "POST", "/step", {"grads": ONE}, "a"), 409, "applied already")

    @pytest.mark.parametrize(
        ("first", "second"),
        [({}, {"grads": {"w": [2]}}), ({"step": 0}, {"step": 1}), ({}, {"lr": 5})],
        ids=["gradient", "step", "lr"],
    )
    def test_one_key_for_two_steps_is_refused(self, session, first, second):
        ok(keyed(session, "POST", "/step", {"grads": ONE} | first))
        with session.unchanged():
            response = keyed(session, "POST", "/step", {"grads": ONE} | second)
            refused(response, 422, "Idempotency-Key")


CHANGES = {
    "patch": ("PATCH", "", {"ema": 0.5}, {"ema": 0.6}),
    "metric": ("POST", "/metric", {"value": 1}, {"value": 2}),
    "params": ("PUT", "/params", {"params": {"w": [5]}}, {"params": {"w": [6]}}),
    "restore": ("PUT", "/checkpoint?replace=true", None, None),
}


@pytest.mark.parametrize("change", CHANGES)
class TestKeyedChanges:
    def test_a_resend_is_told_what_the_first_was(self, session, replica, change):
        method, route, body, _ = CHANGES[change]
        body = body or session.checkpoint()
        first = ok(keyed(session, method, route, body))
        for _ in range(3):
            session.step(ONE)
        assert place(keyed(session.on(replica), method, route, body)) == place(first)

    def test_one_key_for_two_changes_is_refused(self, session, change):
        method, route, body, other = CHANGES[change]
        ok(keyed(session, method, route, body or session.checkpoint()))
        session.step(ONE)
        with session.unchanged():
            response = keyed(session, method, route, other or session.checkpoint())
            refused(response, 422, "Idempotency-Key")


def test_a_resend_may_be_written_in_another_order_or_encoding(session):
    ok(keyed(session, "PATCH", "", b'{"ema":0.5,"accumulate":2}'))
    ok(keyed(session, "PUT", "/params", {"params": {"w": [5]}}))
    with session.unchanged():
        ok(keyed(session, "PATCH", "", b'{"accumulate": 2, "ema": 0.5}'))
        raw = {"content": np.array([5.0]).tobytes(), "headers": KEY | {"content-type": RAW}}
        ok(session.request("PUT", "/params", **raw))


def test_a_busy_route_does_not_push_out_the_keys_of_another(session):
    ok(keyed(session, "PUT", "/params", {"params": {"w": [5]}}))
    for number in range(40):
        ok(keyed(session, "POST", "/metric", {"value": 1}, str(number)))
    session.step(ONE)
    with session.unchanged():
        ok(keyed(session, "PUT", "/params", {"params": {"w": [5]}}))
        ok(keyed(session, "POST", "/metric", {"value": 1}, "0"))


class TestNewSessions:
    @pytest.mark.parametrize("named", [True, False])
    def test_a_resent_creation_is_told_that_it_made_the_session(self, http, named):
        body, key = (
            {"params": ONE, "id": new_id() if named else None},
            {"idempotency-key": new_id()},
        )
        first = ok(http.post("/v1/sessions", json=body, headers=key), 201)
        Session(http, first.json()).step(ONE)
        again = http.post("/v1/sessions", json=body, headers=key)
        assert (again.json()["id"], place(again)) == (first.json()["id"], place(first))
        other = http.post("/v1/sessions", json=body | {"params": {"w": [2]}}, headers=key)
        refused(other, 422, "Idempotency-Key")

    @pytest.mark.parametrize("query", ["", "?replace=true"])
    def test_so_is_a_resent_import(self, http, session, query):
        path, file = f"/v1/sessions/{new_id()}/checkpoint{query}", session.checkpoint()
        first = ok(http.put(path, content=file, headers=KEY), 201)
        Session(http, first.json()).step(ONE)
        assert place(http.put(path, content=file, headers=KEY)) == place(first)

    def test_a_resent_fork_does_not_need_its_source(self, http, session):
        body = {"id": new_id()}
        first = ok(keyed(session, "POST", "/fork", body), 201)
        Session(http, first.json()).step(ONE)
        refused(keyed(session, "POST", "/fork", body | {"ema": 0.5}), 422, "Idempotency-Key")
        ok(session.request("DELETE"), 204)
        assert place(keyed(session, "POST", "/fork", body)) == place(first)


def test_a_deletion_refuses_a_key_that_it_could_not_honour(session):
    refused(session.request("DELETE", headers=KEY), 422, "Idempotency-Key")
    assert session.step(ONE, JSON)["applied"]


def test_a_report_that_another_overtook_still_counts_once(session, replica):
    for report in (3, 1, 3, 1, 0, 2, 2, 0, 4):
        session.on(replica if report % 2 else session.http).metric(report, report=report)
    assert [point["metric"] for point in session.history()] == [3, 1, 0, 2, 4]

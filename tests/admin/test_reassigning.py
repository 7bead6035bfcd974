"""An admin moves a session, and its callers go on with the same bits."""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gradwire_service.sessions.commands.reassigning import TRIES
from tests.admin.team import MAX_SESSIONS, TAPPED
from tests.service.calls import ADAMW, RAW, SGD, Session, bits, ok, refused, without_traffic
from tests.support.redis_servers import wait_until

pytestmark = pytest.mark.slow

ONES = {"w": np.ones(3)}
COUNTING = {"name": "sgd", "lr": 1}
TEAM = {"workers": {"mode": "population", "count": 3}}


def create(team, owner="vision", id="run", **settings):
    return Session.create(team.admin(owner), {"w": np.zeros(3)}, id=id, optimizer=SGD, **settings)


def reassign(team, replica=0, source="vision", **body):
    path = "/v1/sessions/run/reassign"
    return team.admin(source, replica).post(path, json={"owner": "speech", **body})


def moved(team, reply, owner="speech"):
    return Session(team.http(owner), ok(reply).json())


def crash():
    raise ConnectionError


def cut_short(team):
    """The replica loses its store once it has made the copy."""
    with team.before_deleting("vision:run", *[crash] * 100):
        refused(reassign(team, TAPPED), 503)
    assert team.names() == ["speech/run", "vision/run"]


@pytest.mark.parametrize("shards", [1, 3])
def test_a_team_goes_on_from_its_open_round_with_the_same_bits(team, shards):
    def send(session, worker, **fields):
        seed = ord(worker) + 10 * fields["step"]
        ok(session.send(session.random(seed), RAW, worker=worker, wait=False, **fields))

    def begin(owner, id):
        settings = {"optimizer": ADAMW, "shards": shards, "tags": {"seed": 1}, "wire": "int8"}
        session = Session.create(team.http(owner), id=id, shapes=shapes, **TEAM, **settings)
        ok(session.send_params(session.random(0), RAW))
        for step, worker in [*itertools.product(range(2), "abc"), (2, "a"), (2, "b")]:
            send(session, worker, step=step, loss=1 / (1 + step))
        session.metric(0.5, name="accuracy", report=0)
        return session

    shapes = [{"name": "w", "shape": [100_000]}, {"name": "b", "shape": [3]}]
    twin, source = begin("ops", "twin"), begin("vision", "run")
    before, history = source.show(), source.history()
    session = moved(team, reassign(team, id="new"))
    after = session.show()
    assert after | {"id": "run", "updated_at": before["updated_at"]} == before
    assert session.history() == history
    assert team.names() == ["ops/twin", "speech/new"]
    assert team.redis.client().keys("*vision*") == []

    for each in (twin, session.on(team.http("speech", replica=1))):
        send(each, "b", step=2, loss=1 / 3)  # A resend, which must not close the round.
        assert each.show()["step"] == 2
        send(each, "c", step=2, stamp=(before if each.id == "new" else each.show())["stamp"])
    assert session.show()["step"] == 3
    assert session.state() == twin.state()


def test_what_privacy_has_spent_goes_along_and_grows(team):
    private = {"clip": {"each": 1}, "privacy": {"noise_multiplier": 1, "delta": 1e-5}}
    twin, source = create(team, id="twin", **private), create(team, **private)
    for each in (twin, twin, source):
        each.step(ONES)
    session = moved(team, reassign(team))
    session.step(ONES)
    assert session.show()["privacy_spent"] == twin.show()["privacy_spent"]


def test_its_tokens_end_and_stay_so_when_it_comes_back(team):
    granted = ok(create(team).request("POST", "/tokens", json={"role": "viewer"}), 201).json()
    guest = {"Authorization": f"Bearer {granted['token']}"}
    ok(team.http("vision").get("/v1/sessions/run", headers=guest))
    path, body = "/v1/sessions/run/reassign", {"owner": "speech"}
    refused(team.http("vision").post(path, json=body, headers=guest), 403)
    assert ok(moved(team, reassign(team)).request("GET", "/tokens")).json() == {"tokens": []}
    ok(reassign(team, source="speech", owner="vision"))
    refused(team.http("vision").get("/v1/sessions/run", headers=guest), 401)


def test_the_last_step_can_be_resent_even_after_moving_there_and_back(team):
    source = create(team)
    first = source.step(ONES, step=0)
    source.on(team.http("vision", replica=1)).params()  # So that both replicas hold it.
    ok(reassign(team))
    ok(reassign(team, source="speech", owner="vision"))
    for replica in (0, 1):
        again = source.on(team.http("vision", replica=replica)).step(ONES, step=0)
        assert (bits(again["deltas"]), again["stamp"]) == (bits(first["deltas"]), first["stamp"])


def test_a_refusal_names_its_cause_and_moves_nothing(team):
    source, taken = create(team), create(team, "speech")
    with source.unchanged(), taken.unchanged():
        refused(reassign(team), 409, "already", "another id")
        refused(reassign(team, owner="vision"), 422, "that owner already")
        refused(reassign(team, owner="speach"), 422, "did you mean 'speech'?")
        refused(reassign(team, owner="~"), 422, "owner")
        refused(reassign(team, id="a/b"), 422, "id")
        refused(reassign(team, name="a"), 422, "name")
        refused(reassign(team, id="new", created_at=1.5), 404, "created at 1.5")
        refused(reassign(team, source="intern", id="new"), 404, "'run'")
        own = team.http("vision").post("/v1/sessions/run/reassign", json={"owner": "intern"})
        refused(own, 403, "Only an admin")
    assert team.names() == ["speech/run", "vision/run"]


def test_the_new_owners_quota_holds_and_the_old_ones_is_freed(team):
    create(team)
    create(team, "intern", "own")
    refused(reassign(team, owner="intern"), 413, "max_sessions", "intern")
    assert team.names() == ["intern/own", "vision/run"]
    ok(team.admin("intern").post("/v1/sessions/own/reassign", json={"owner": "speech"}))
    ok(reassign(team, owner="intern"))
    assert team.names() == ["intern/run", "speech/own"]


def test_it_works_on_a_service_that_has_all_the_sessions_it_may(team):
    for id in ["run", *range(MAX_SESSIONS - 1)]:
        create(team, id=str(id))
    session = moved(team, reassign(team))
    same = {"Prefer": "session=same"}
    file = ok(session.request("GET", "/checkpoint", headers=same)).content
    again = session.http.put("/v1/sessions/again/checkpoint", content=file, headers=same)
    refused(again, 413, "max_sessions")  # Having moved once is no pass for its backups.
    ok(reassign(team, source="speech", owner="-"))
    assert team.names()[0] == "-/run"


def test_a_resend_finds_it_done_and_spares_a_later_session_of_the_old_id(team):
    created_at = create(team).created["created_at"]
    session = moved(team, reassign(team))
    assert without_traffic(ok(reassign(team, 1)).json()) == without_traffic(session.show())
    later = create(team)
    later.step(ONES)
    with session.unchanged(), later.unchanged():
        ok(reassign(team, created_at=created_at))
        refused(reassign(team), 409, "already")
        refused(reassign(team, created_at=later.created["created_at"]), 409, "already")


@pytest.mark.parametrize("steps", [0, 1])
def test_a_resend_finishes_a_move_that_was_cut_short(team, steps):
    source = create(team)
    cut_short(team)
    for _ in range(steps):
        source.step(ONES)
    assert moved(team, reassign(team)).show()["step"] == steps
    assert team.names() == ["speech/run"]


def test_if_both_have_gone_on_since_both_are_kept(team):
    source = create(team)
    cut_short(team)
    copy = source.on(team.http("speech"))
    for each in (source, copy):
        each.step(ONES)
    with source.unchanged(), copy.unchanged():
        refused(reassign(team), 409, "Both are kept")
    ok(reassign(team, source="speech", owner="intern"))  # It then has no step of its own.
    refused(reassign(team, owner="intern"), 409, "already")


def test_a_step_that_lands_during_the_move_is_carried_over(team):
    def step():
        source.step(ONES)

    source = create(team)
    with team.before_deleting("vision:run", step):
        session = moved(team, reassign(team, TAPPED))
    assert session.show()["step"] == 1
    assert team.names() == ["speech/run"]


def test_a_session_that_wins_every_race_stays_where_it_was(team):
    source = create(team)
    steps = [lambda: source.step(ONES)] * 100
    with team.before_deleting("vision:run", *steps):
        refused(reassign(team, TAPPED), 409, "Stop its workers")
    assert team.deletions >= TRIES
    assert source.show()["step"] == team.deletions
    assert team.names() == ["vision/run"]


def test_every_step_of_a_busy_session_that_was_answered_is_in_the_moved_one(team):
    def train():
        for answered in itertools.count():
            if not (reply := source.send(ONES, step=answered)).is_success:
                refused(reply, 404)
                return answered
            has_begun.set()
        return None

    source = Session.create(team.http("vision"), {"w": np.zeros(3)}, id="run", optimizer=COUNTING)
    has_begun = threading.Event()
    with ThreadPoolExecutor() as pool:
        training = pool.submit(train)
        has_begun.wait(60)
        try:
            session = moved(team, reassign(team, TAPPED))
        finally:
            source.request("DELETE")
    assert session.params()["w"].tolist() == [-training.result()] * 3


def test_a_late_copy_of_a_move_does_not_undo_the_move_back(team):
    def send(source, owner, key):
        path, headers = "/v1/sessions/run/reassign", {"Idempotency-Key": key}
        return team.admin(source).post(path, json={"owner": owner}, headers=headers)

    session = create(team)
    for _ in range(2):
        ok(send("vision", "speech", "there"))
    ok(send("speech", "vision", "back"))
    with session.unchanged():
        refused(send("vision", "speech", "there"), 409, "moved back")
    ok(send("vision", "speech", "again"))


def test_the_log_says_where_it_went_and_the_old_place_says_that_it_may_have(team):
    source = create(team)
    ok(team.admin("vision").post("/v1/sessions/run/reassign", json={"owner": "-", "id": "logged"}))
    refused(source.request("GET"), 404, "reassigned")
    wait_until(lambda: "-/logged" in team.replicas[0].log, "the line of the log")
    lines = [json.loads(line) for line in team.replicas[0].log.splitlines() if "-/logged" in line]
    assert [(line["caller"], line["owner"], line["moved_to"]) for line in lines] == [
        ("ops", "vision", "-/logged")
    ]

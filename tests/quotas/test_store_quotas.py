"""`max_sessions` and `max_stored_bytes` hold however a session comes to be, or grows."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import save

from tests.operations.tools import RAW, SAFETENSORS
from tests.quotas.tools import MB, refused
from tests.support.histories import with_history
from tests.support.redis_servers import wait_until

pytestmark = pytest.mark.slow

SIZE = 100_000
ONES = np.ones(SIZE, np.float32)


def ways_to_make(name, source, size):
    """Each makes the session "new", as large as `source`."""
    http, path = name.http, f"/v1/sessions/{source}"
    checkpoint = http.get(f"{path}/checkpoint").content
    weights = save({"w": np.zeros(size, np.float32)})
    return [
        lambda: name.create("new", size),
        lambda: name.create("new", size, shards=2),
        lambda: http.post("/v1/sessions?id=new", content=weights, headers=SAFETENSORS),
        lambda: http.post(f"{path}/fork", json={"id": "new"}),
        lambda: http.post(f"{path}/fork", json={"id": "new", "shards": 2}),
        lambda: http.put("/v1/sessions/new/checkpoint", content=checkpoint, headers=SAFETENSORS),
    ]


@pytest.mark.parametrize(
    ("who", "limit"), [("counted", "max_sessions"), ("stored", "max_stored_bytes")]
)
def test_no_way_to_make_a_session_passes_a_quota(as_name, store, who, limit):
    name, size = as_name(who), 170_000
    name.client.create({"w": np.zeros(size, np.float32)}, id="first", optimizer="sgd")
    ways = ways_to_make(name, "first", size)
    for make in ways:
        assert make().status_code == 201
        assert name.usage()["sessions"] == 2
        name.http.delete("/v1/sessions/new")
    for number in range(2):
        assert name.create(f"more-{number}", size).status_code == 201
    before = name.in_store(), store.bytes_of(who)
    for make in ways:
        assert refused(make(), limit)["owner"] == who
    assert (name.in_store(), store.bytes_of(who)) == before
    assert name.create("first", size).status_code == 200
    assert as_name("free").create("new", size).status_code == 201
    name.http.delete("/v1/sessions/more-0")
    assert ways[0]().status_code == 201


def test_a_resend_and_an_expired_session_are_no_cause_for_refusal(as_name):
    name, key = as_name("counted"), {"Idempotency-Key": "once"}
    name.create("a"), name.create("brief")
    for _ in range(2):
        assert name.http.post("/v1/sessions/a/fork", json={"id": "b"}, headers=key).is_success
    refused(name.create("c"), "max_sessions")
    name.http.patch("/v1/sessions/brief", json={"ttl_seconds": 0.01}).raise_for_status()
    wait_until(lambda: name.http.get("/v1/sessions/brief").status_code == 404, "it has expired")
    assert name.create("c").status_code == 201


@pytest.mark.parametrize("shards", [1, 2])
def test_growth_is_counted_and_is_refused_once_there_is_no_room(as_name, store, shards):
    name, path, team = as_name("stored"), "/v1/sessions/run", {"mode": "sync", "count": 1}
    name.client.create({"w": ONES}, id="run", optimizer="sgd", shards=shards, workers=team)
    small, at_first = name.http.get(f"{path}/checkpoint").content, name.usage()["stored_bytes"]
    changes = [{"optimizer": "adam"}, {"ema": 0.9}, {"workers": {"count": 2}}]

    def restore(file):
        return name.http.put(f"{path}/checkpoint?replace=true", content=file, headers=SAFETENSORS)

    for change in changes:
        before = name.usage()["stored_bytes"]
        name.http.patch(path, json=change).raise_for_status()
        assert name.usage()["stored_bytes"] >= before + ONES.nbytes
    large = name.http.get(f"{path}/checkpoint").content
    restore(small).raise_for_status()
    assert name.usage()["stored_bytes"] == at_first

    name.fill_up()
    before = name.in_store(), name.http.get(path).json()["settings_digest"]
    for change in changes:
        refused(name.http.patch(path, json=change), "max_stored_bytes")
    refused(restore(large), "max_stored_bytes")
    assert (name.in_store(), name.http.get(path).json()["settings_digest"]) == before
    assert name.http.patch(path, json={"optimizer": {"lr": 0.123456789}}).is_success
    assert restore(small).is_success


@pytest.mark.parametrize(("size", "limit"), [(2, "max_sessions"), (170_000, "max_stored_bytes")])
def test_a_burst_on_two_replicas_fills_a_quota_exactly(as_name, size, limit):
    names = as_name("burst"), as_name("burst", 1)
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda n: names[n % 2].create(f"s{n}", size), range(16)))
        made = [reply for reply in replies if reply.status_code == 201]
        assert len(made) == (5 if limit == "max_sessions" else 3)
        assert all(refused(reply, limit) for reply in replies if reply not in made)
        names[0].http.delete(f"/v1/sessions/{made[0].json()['id']}")
        team = pool.map(lambda n: names[n % 2].create("shared", size).status_code, range(8))
        assert sorted(team) == [200] * 7 + [201]


@pytest.mark.parametrize("shards", [1, 2])
def test_journals_borrow_what_the_quota_has_left_and_give_it_back(as_name, store, shards):
    name = as_name(who := f"lender{shards}")
    idle, busy = (name.client.create(ONES, optimizer="sgd", shards=shards) for _ in range(2))
    charge = name.usage()["stored_bytes"] / 2
    for _ in range(6):
        idle.step(ONES)
    assert store.bytes_of(who) > 8 * ONES.nbytes > charge + ONES.nbytes
    name.fill_up()
    wait_until(lambda: store.bytes_of(who) < charge + ONES.nbytes, "it is shortened")
    for _ in range(12):
        busy.step(ONES)
        assert store.bytes_of(who) < 2 * charge


def test_a_name_over_a_lowered_quota_can_still_train_export_and_delete(as_name):
    before, name = as_name("lowered"), as_name("lowered", 1)
    for id in "ab":
        before.client.create(ONES, id=id, optimizer="adam", workers={"mode": "async"})
    refused(name.create("c"), "max_sessions")
    for worker in range(12):
        session = name.client.session("a", worker=f"{worker}" * 200)
        session.load(params := ONES.copy())
        session.update(params, ONES)
        session.metric(1.0, name=f"metric-{worker}")
    session.patch(optimizer={"lr": 0.5})
    assert name.usage()["stored_bytes"] > 4 * MB > name.usage()["max_stored_bytes"]
    session.restore(session.checkpoint())
    assert session.info()["updates"] == 12
    session.delete()
    assert name.usage()["sessions"] == 1


def test_what_the_first_release_makes_or_deletes_is_counted(as_name, store):
    name = as_name("older")
    name.create("a", 170_000), name.create("b", 170_000, shards=2)
    both = name.in_store()
    store.forget_charges()
    refused(name.create("c", 300_000), "max_stored_bytes")
    assert name.in_store() == both
    store.delete_as_first_release("older", "a")
    assert name.create("c", 300_000).status_code == 201
    assert name.usage()["sessions"] == 2


def test_a_history_counts_and_is_folded_only_when_the_quota_has_no_room(as_name):
    name, ones, rng = as_name("historian"), ONES[:10_000], np.random.default_rng(0)
    blank = name.client.create(ones, id="run", optimizer="sgd").checkpoint()
    short, long = (with_history(blank, rng.random(count)) for count in (6000, 30_000))

    def put(name, file):
        url = "/v1/sessions/run/checkpoint?replace=true"
        return name.http.put(url, content=file, headers=SAFETENSORS)

    at_first = name.usage()["stored_bytes"]
    refused(put(name, long), "max_stored_bytes")
    name.http.delete("/v1/sessions/run")
    refused(put(name, long), "max_stored_bytes")
    put(name, short).raise_for_status()
    assert name.usage()["stored_bytes"] > at_first + 50_000

    for who, replica, stays_whole in ("stored", 0, True), ("lowered", 1, False):
        put(owner := as_name(who), short).raise_for_status()
        session = as_name(who, replica).client.session("run")
        for _ in range(30):
            session.step(ones)
        oldest = owner.http.get("/v1/sessions/run/history?first=1&last=10").json()["points"]
        assert oldest
        assert any(point.get("stretch") for point in oldest) != stays_whole


def test_uploads_beyond_a_sessions_team_need_room_in_the_quota(as_name):
    name = as_name("stored")
    name.client.create(ONES, id="run", optimizer="sgd", workers={"mode": "async"})

    def send(worker, method, route, body=b""):
        query = {"step": 0, "worker": worker, "part_size": 102_400}
        query |= {} if body else {"upload": "u"}
        url = f"/v1/sessions/run/{route}"
        return name.http.request(method, url, params=query, content=body, headers=RAW)

    statuses = [send(n, "PUT", "parts/u/0", ONES.tobytes()).status_code for n in range(30)]
    taken = 4 + (10 * MB - name.usage()["stored_bytes"]) // ONES.nbytes
    assert statuses == [204] * taken + [429] * (30 - taken)
    refused(send(29, "PUT", "parts/u/0", ONES.tobytes()), "max_stored_bytes", 429)
    assert send(0, "POST", "step").status_code == 200
    assert send(29, "PUT", "parts/u/0", ONES.tobytes()).status_code == 204


@pytest.mark.parametrize("shards", [1, 2])
def test_tokens_count_and_are_refused_once_there_is_no_room(as_name, shards):
    name, asked = as_name("lowered", 1), {"role": "worker", "worker": "w" * 500}
    as_name("lowered").create("run", shards=shards, workers={"mode": "async"})
    before = name.in_store()
    replies = (name.http.post("/v1/sessions/run/tokens", json=asked) for _ in range(30))
    refused(next(reply for reply in replies if not reply.is_success), "max_stored_bytes")
    assert name.in_store() == before
    as_name("lowered").http.post("/v1/sessions/run/tokens", json=asked).raise_for_status()
    assert name.in_store() > before


def test_a_reassigned_session_must_fit_its_new_name_and_then_counts_for_it(as_name):
    old, new, root = as_name("free"), as_name("stored"), as_name("root")
    old.create("large", 1_000_000), old.create("small", SIZE, shards=2)
    _, both = old.in_store()

    def move(id):
        return root.http.post(f"/owners/free/v1/sessions/{id}/reassign", json={"owner": "stored"})

    assert refused(move("large"), "max_stored_bytes")["owner"] == "stored"
    assert (old.ids(), new.ids()) == (["large", "small"], [])
    move("small").raise_for_status()
    assert new.in_store() == (1, both - old.in_store()[1])


def test_an_admin_reads_any_names_usage(as_name):
    name, root = as_name("older"), as_name("root")
    name.create("a", SIZE)
    shown = root.http.get("/owners/older/v1/usage").json()
    assert shown == name.usage()
    assert 3 * ONES.nbytes < shown.pop("stored_bytes") < 5 * ONES.nbytes
    assert shown == {
        "owner": "older",
        "sessions": 1,
        "max_sessions": 3,
        "max_stored_bytes": 10 * MB,
        "in_flight_bytes": 0,
        "max_in_flight_bytes": 48 * MB,
    }
    assert root.http.get("/owners/-/v1/usage").json()["stored_bytes"] is None
    assert name.http.get("/owners/root/v1/usage").status_code == 403

"""A session that outgrows its promise asks for more room, and only it can be refused."""

import httpx
import numpy as np
import pytest

from gradwire import Rows, StoreFull, TooLarge
from tests.faults.runs import impatient
from tests.faults.test_full_redis import fill
from tests.support.redis_servers import RedisServer, wait_until
from tests.support.service import Service

pytestmark = pytest.mark.slow

PROMISES, HEIGHT = "gradwire:{index}:promises", 100_000


@pytest.fixture(scope="module")
def _deployment():
    with RedisServer() as store, Service("--max-cache-bytes", str(8 << 20), redis=store.url) as one:
        yield store, [one]


@pytest.fixture
def admin(store):
    with store.client() as admin:
        admin.flushall()
        admin.config_set("maxmemory", 12 << 20)
        yield admin


@pytest.fixture
def caller(admin, replicas):
    with impatient(replicas[0]) as caller:
        yield caller


@pytest.fixture
def http(replicas):
    with httpx.Client(base_url=f"{replicas[0].url}/v1/sessions") as http:
        yield http


def promised(admin, id):
    """For the session's snapshot."""
    return int(admin.hget(PROMISES, f":{id}").split()[2])


def step(http, worker, **options):
    return http.post("/grows/step", json={"grads": {"w": [1]}, "worker": worker, **options})


GROWTHS = {
    "steps": lambda http, name: step(http, name, step=0, lr=0.1),
    "keys": lambda http, name: http.patch(
        "/grows", json={"optimizer": {"lr": 0.1}}, headers={"Idempotency-Key": name[:4] + '"' * 56}
    ),
}


@pytest.mark.parametrize("growth", GROWTHS)
def test_a_ledger_grows_only_into_spare_room(admin, caller, http, growth):
    settings = {"id": "grows", "params": {"w": [0]}, "workers": {"mode": "async"}}
    http.post(str(http.base_url).rstrip("/"), json=settings).raise_for_status()
    step(http, "first", step=0).raise_for_status()
    first, *_, last = fill([caller], 50_000) + fill([caller], 10)
    for number in range(1000):
        reply = GROWTHS[growth](http, name := str(number).ljust(500, "x"))
        if reply.is_error:
            break
    assert reply.status_code == 507 and "more bytes" in reply.text
    assert step(http, "first", step=http.get("/grows").json()["step"]).json()["applied"]
    assert first.step(20).steps == 20
    before = promised(admin, "grows")
    first.session.delete()
    GROWTHS[growth](http, name).raise_for_status()
    assert promised(admin, "grows") > before and last.step(3).steps == 3


def rows(start, stop):
    return Rows(np.arange(start, stop), np.ones((stop - start, 1), np.float32))


@pytest.mark.parametrize(
    "settings", [{}, {"accumulate": 8}, {"workers": {"mode": "sync", "count": 1}, "worker": 0}]
)
def test_rows_that_outweigh_their_table_need_room_and_dense_steps_go_on(admin, caller, settings):
    table = np.zeros((HEIGHT, 1), np.float32)
    session = caller.create(table, optimizer="sgd", **settings)
    fill([caller], 50_000)
    fill([caller], 10)
    dense = promised(admin, session.id)
    assert session.update(table, rows(0, HEIGHT // 4)).applied
    with pytest.raises(StoreFull, match="more bytes"):
        for start in range(0, HEIGHT, HEIGHT // 4):  # Each is smaller than a dense gradient.
            session.update(table, rows(start, start + HEIGHT // 4))
        session.update(table, rows(0, HEIGHT))
    session = caller.create(table, id=session.id, optimizer="sgd", **settings)  # It won't resend.
    assert all(session.update(table, table + 1).applied for _ in range(8))
    assert promised(admin, session.id) == dense
    admin.config_set("maxmemory", 24 << 20)
    session.update(table, rows(0, HEIGHT))
    assert promised(admin, session.id) >= dense + 8 * HEIGHT


def test_row_indices_count_as_memory(admin, caller):
    admin.config_set("maxmemory", 0)
    session = caller.create(table := np.zeros((600_000, 1), np.float32), optimizer="sgd")
    with pytest.raises(TooLarge, match="max_cache_bytes"):
        session.update(table, rows(0, len(table)))
    assert session.update(table, table + 1).applied


def test_a_lost_promise_is_worked_out_again_from_the_journal(admin, caller, http):
    admin.config_set("maxmemory", 64 << 20)
    table = {"w": np.zeros((HEIGHT, 1), np.float32)}
    session = caller.create(table, optimizer="sgd", workers={"mode": "async"}, worker="first")
    session.patch(optimizer={"name": "adam"}, accumulate=2)
    for number in range(20):
        body = {"grads": {"w": {"indices": [0], "values": [[1]]}}, "worker": f"{number:0500}"}
        http.post(f"/{session.id}/step", json=body | {"step": number}).raise_for_status()
    session.update(table, {"w": rows(0, HEIGHT)})
    before = promised(admin, session.id)
    admin.delete(PROMISES, "gradwire:{index}:owed", "gradwire:{index}:largest")
    wait_until(lambda: admin.exists(PROMISES), "the promise is back", 5)
    assert promised(admin, session.id) == before

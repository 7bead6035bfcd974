"""A snapshot leaves the latest deltas out only if replay will replace them."""

import sys

import pytest

from gradwire_service.sessions.records import formats
from gradwire_service.store import journal_at
from tests.faults.runs import Run, impatient
from tests.faults.test_kills import LARGE, stored
from tests.faults.test_parts import RAW
from tests.support.redis_servers import wait_until
from tests.support.service import Service

pytestmark = pytest.mark.slow

# Its snapshots never tire of waiting for the next step, so the test decides what comes first.
PATIENT = """
import runpy
from gradwire_service.sessions.replica import appending
appending.PATIENCE = 1e9
runpy.run_module("gradwire_service", run_name="__main__")
"""


@pytest.mark.parametrize(
    ("kind", "then"),
    [("redis", "step"), ("redis", "metric"), ("redis", "stop"), ("sqlite", "step")],
)
def test_a_resend_gets_its_deltas_after_a_restart(http, client, redis, tmp_path, kind, then):
    def resend(step, gradient):
        url = f"{service.url}/v1/sessions/{run.id}/step"
        reply = http.post(url, params={"step": step}, content=gradient.tobytes(), headers=RAW)
        assert reply.raise_for_status().headers["gradwire-body"] == "deltas"
        return reply.content

    store = {"redis": redis.url} if kind == "redis" else {"data": tmp_path}
    every = journal_at(store.get("redis"), tmp_path).models_per_snapshot
    launcher = [sys.executable, "-c", PATIENT]
    with Service(launcher=launcher, preload=True, **store) as service, impatient(service) as caller:
        run = Run(caller, LARGE).step(every - 2 + (then == "step"))  # The parameters count as one.
        last = run.steps, run.gradient()
        run.step()
        if then == "metric":
            url = f"{service.url}/v1/sessions/{run.id}/metric"
            http.post(url, json={"value": 1}).raise_for_status()
        elif then == "stop":
            deltas = resend(*last)
            assert service.terminate() == 0
        wait_until(lambda: stored(run.id, **store).snapshot_number, "there is a snapshot")
        image = formats.read(stored(run.id, **store).snapshot.header, formats.IMAGES)
        assert ("deltas/values" in [section.name for section in image.sections]) == (then != "step")
        if then != "stop":
            deltas = resend(*last)
        service.restart()
        assert resend(*last) == deltas
        assert run.step().is_calm(client)
        run.session.delete()

"""Metrics count what happened, whichever process served it."""

import json
import time
from contextlib import ExitStack

import psutil
import pytest

from tests.operations.tools import STEP, connect, create, read_log, read_metrics
from tests.support.redis_servers import wait_until
from tests.support.service import Service

pytestmark = pytest.mark.slow

PHASES = ("receive", "wait", "compute", "commit", "reply")


def settled(http, name, value):
    """A reply is counted after it has gone, and other processes' gauges once a second."""
    wait_until(lambda: read_metrics(http).get(name) == value, f"{name} is {value}")
    return read_metrics(http)


def test_steps_bytes_and_refusals_are_counted_without_any_callers_words(http):
    path, body = create(http, id="metrics-secret-id"), json.dumps(STEP)
    before = read_metrics(http)
    reply = http.post(f"{path}/step", content=body)
    http.get("/v1/sessions/metrics-secret-absent")
    http.get("/metrics-secret-route")
    after = read_metrics(http)
    rise = {name: value - before.get(name, 0) for name, value in after.items()}

    assert [rise[f"step_seconds_count {phase}"] for phase in (*PHASES, "total")] == [1] * 6
    in_phases = sum(rise[f"step_seconds_sum {phase}"] for phase in PHASES)
    assert 0 < rise["step_seconds_sum commit"] < in_phases <= rise["step_seconds_sum total"]
    assert rise["body_bytes_total in"] == len(body)
    assert rise["body_bytes_total out"] > len(reply.content)
    assert rise["refusals_total not-found"] == rise["replies_total 404"] == 2
    assert min(after["hot_sessions"], after["cache_bytes"], after["journal_bytes"]) > 0
    assert "secret" not in " ".join(after)


def test_a_first_refusal_is_an_increase_in_a_format_that_every_scraper_reads(tmp_path):
    anothers = {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path / "absent")}
    with Service(env=anothers) as service, connect(service) as http:
        assert "text/plain; version=0.0.4" in http.get("/metrics").headers["Content-Type"]
        found = read_metrics(http)
    codes = ("lost-data", "store-full", "internal-error", "overloaded", "unavailable")
    assert [found.get(f"refusals_total {code}") for code in codes] == [0] * 5
    assert found["replies_total 507"] == 0


def serving_process(service, http):
    """The process that holds this client's connection."""
    stream = http.get("/healthz").extensions["network_stream"]
    address = stream.get_extra_info("client_addr")
    children = psutil.Process(service.pid).children()
    return next(c for c in children if any(s.raddr == address for s in c.net_connections()))


def test_two_processes_give_one_sum_which_outlives_either(redis):
    with Service("--workers", "2", redis=redis.url) as service, ExitStack() as stack:
        first = stack.enter_context(connect(service))
        doomed = serving_process(service, first)
        doomed.suspend()  # So that the other must take the next connection.
        second = stack.enter_context(connect(service))
        assert serving_process(service, second) != doomed
        doomed.resume()

        for http, steps in ((first, 3), (second, 4)):
            path = create(http)
            for step in range(steps):
                http.post(f"{path}/step", json=STEP | {"step": step}).raise_for_status()
        for http in (first, second):
            settled(http, "step_seconds_count total", 7)
            assert settled(http, "hot_sessions", 2)["replies_total 201"] == 2

        doomed.suspend()
        time.sleep(1)  # It dies with one of its supervisor's pings unanswered.
        doomed.kill()
        assert settled(second, "hot_sessions", 1)["step_seconds_count total"] == 7
        assert service.terminate() == 0
        assert {line["status"] for line in read_log(service) if "status" in line} == {201}

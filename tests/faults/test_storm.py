"""Short fault runs. `python -m tests.faults.storm` makes the long one."""

import pytest

from tests.faults.storm.calls import CALLS
from tests.faults.storm.doors import FAULTS
from tests.faults.storm.run import run

pytestmark = pytest.mark.slow


def test_nothing_is_lost_or_doubled_in_any_scenario_or_call():
    report = run("redis", 150, seed=1, think_seconds=0.2, outages="killed|paused briefly|filled")
    assert not report.findings, "\n".join(report.findings)
    assert {call for call, _ in report.by_call} == set(CALLS)
    assert report.faults.keys() >= FAULTS.keys()


def test_nor_with_shards_on_a_cluster_whose_nodes_stop():
    names = "caller-shards", "sync-shards", "async-leaving-shards"
    report = run("cluster", 40, seed=1, names=names, think_seconds=0.1, outages="Redis nodes")
    assert not report.findings, "\n".join(report.findings)
    assert report.faults.total() >= 40


def test_nor_on_sqlite_when_a_woken_process_serves_old_requests():
    names = "caller-parts", "sync", "population-int8"
    report = run("sqlite", 40, seed=1, names=names, think_seconds=0.1, outages="fail over|filled")
    assert not report.findings, "\n".join(report.findings)
    assert report.faults.total() >= 40

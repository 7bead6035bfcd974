"""The benchmark's training job runs on its own hosts, and its peers do the same work."""

import json
import math
import subprocess

import pytest

from benchmarks import timing
from benchmarks.two_hosts import ROOT, python_module

MODEL_BYTES = 4 * 834_304


@pytest.mark.slow
def test_gradwire_and_ddp_come_to_the_same_loss_across_the_delay_line():
    network = "--workers=2", "--rate=1gbit", "--rtt-ms=4"
    command = python_module("benchmarks.training", "ddp", "gradwire", *network, "--steps=5")
    ddp, gradwire = map(json.loads, subprocess.check_output(command, cwd=ROOT).splitlines())
    assert ddp["losses"]["5"] < 4.5  # It starts near log(128), which is 4.85.
    assert gradwire["losses"] == pytest.approx(ddp["losses"], abs=1e-4)
    # Between two workers, an all-reduce also moves the model once each way.
    for result in ddp, gradwire:
        assert result["sent_bytes"] > 0.9 * MODEL_BYTES
        assert result["received_bytes"] > 0.9 * MODEL_BYTES


def test_a_goal_is_reached_where_the_curve_first_crosses_it():
    from benchmarks.tables.training import steps_to_reach

    losses = {100: 2.0, 200: 1.5, 300: 1.0, 400: 1.5, 500: 1.1}
    assert steps_to_reach(1.4, losses) == pytest.approx(220)
    assert steps_to_reach(0.9, losses) == math.inf


def test_timing_ends_with_a_whole_cycle(monkeypatch):
    calls = []
    monkeypatch.setattr(timing, "perf_counter", lambda: len(calls))
    assert timing.samples_ms(lambda: calls.append(1), seconds=10, cycle=9) == [1000] * 18

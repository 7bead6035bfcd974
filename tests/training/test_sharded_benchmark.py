"""The benchmark of shards runs on its own hosts, with the store in either place."""

import json
import subprocess

import pytest

from benchmarks.layouts import parameter_count
from benchmarks.two_hosts import ROOT, python_module

pytestmark = pytest.mark.slow

MODEL_BYTES = 4 * parameter_count("mlp")
MODEL_MS = MODEL_BYTES * 8 / 100e3
"""The time for the model to cross one link."""


def measure(*flags):
    small = "--layout=mlp", "--workers=2", "--rounds=2"
    command = python_module("benchmarks.sharded", *small, *flags)
    return json.loads(subprocess.check_output(command, cwd=ROOT))


def test_rounds_and_the_all_reduce_cross_limited_links():
    report = measure("--peer", "--buckets=2")
    # Both gradients cross the one replica's link, and an all-reduce moves the model once each way.
    assert report["mean_ms"] > 1.5 * MODEL_MS
    assert report["all_reduce"]["mean_ms"] > 0.75 * MODEL_MS
    assert report["to_store_bytes"] > MODEL_BYTES


def test_the_store_can_be_a_cluster_on_the_same_links():
    assert measure("--store=cluster")["to_store_bytes"] > MODEL_BYTES

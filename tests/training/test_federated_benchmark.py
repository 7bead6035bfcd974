"""The federated benchmark's clients do the job as it is defined, and Flower is kept offline."""

import subprocess

import numpy as np
import pytest

from benchmarks.federated import with_gradwire
from benchmarks.federated.job import Job
from benchmarks.two_hosts import ROOT, python_module
from tests.support.server import clean_environment
from tests.support.service import Service


@pytest.mark.slow
@pytest.mark.parametrize("reduce", ["mean", "median"])
def test_the_clients_reach_the_weights_that_the_job_defines(reduce):
    job = Job("linear", clients=3, reduce=reduce, timed_rounds=2, packed=True)
    steps = [job.random_arrays(seed=1 + rank, scale=0.1)[0] for rank in range(job.clients)]
    step = np.median(steps, 0) if reduce == "median" else np.average(steps, 0, [100, 110, 120])
    with Service() as service:
        result = with_gradwire(job, service.url)
    expected = job.initial_weights()[0] + (job.rounds - 1) * step
    np.testing.assert_allclose(result.weights, expected, atol=1e-6)


def test_flower_is_not_even_imported_outside_a_private_network():
    command, variables = python_module("benchmarks.federated.flower_clients"), clean_environment()
    variables.pop("BENCHMARK_NETWORK", None)
    ran = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert ran.returncode and "which has no way out" in ran.stderr

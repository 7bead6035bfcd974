"""`pmap`, `shard_map` and sharded `jit`, with no core to spare for a copy in the background."""

import os
import subprocess
import sys

import pytest

from tests.support.programs import ROOT

pytestmark = pytest.mark.slow

CORES = os.cpu_count()


@pytest.mark.parametrize(
    ("devices", "size", "checks"),
    [
        (max(CORES, 2), 100_000, []),
        (CORES + 1, 2_000_000, ["pmap", "sharded_jit_with_init_inside"]),
    ],
    ids=["a device for each core", "more devices than cores"],
)
def test_float64_on_several_devices_matches_optax_without_deadlock(service, devices, size, checks):
    variables = {"JAX_ENABLE_X64": "1", "JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "tests.jax_adapter.devices", service.url, str(size), *checks]
    ran = subprocess.run(
        command, env=os.environ | variables, cwd=ROOT, capture_output=True, text=True, timeout=200
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr

"""Federated rounds, with the same clients under Gradwire and under Flower."""

import subprocess
import sys
import tempfile
import venv
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.federated.job import Job
from benchmarks.two_hosts import ROOT, require_no_way_out

# Flower pins other versions of FastAPI and uvicorn than ours, so it gets its own environment.
_FLOWER_HOME = ROOT / ".tools" / "flower"
_FLOWER_PYTHON = str(_FLOWER_HOME / "bin" / "python")


class Result(NamedTuple):
    rounds_per_second: float
    weights: np.ndarray


def install_flower() -> None:
    """Call it outside the private network, which cannot reach a package index."""
    venv.create(_FLOWER_HOME, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", _FLOWER_PYTHON]
    subprocess.run([*pip, "install", "--quiet", "--group", "flower"], cwd=ROOT, check=True)


def with_flower(job: Job) -> Result:
    require_no_way_out()
    return _run(_FLOWER_PYTHON, "benchmarks.federated.flower_clients", job)


def with_gradwire(job: Job, url: str) -> Result:
    return _run(sys.executable, "benchmarks.federated.gradwire_clients", job, url)


def _run(python: str, module: str, job: Job, *arguments: str) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "result.npz"
        command = [python, "-m", module, job.to_json(), str(path), *arguments]
        subprocess.run(command, cwd=ROOT, check=True)
        with np.load(path) as saved:
            return Result(float(saved["rounds_per_second"]), saved["weights"])

"""What the tests of installing and deploying share."""

import json
import subprocess
import tomllib

import httpx
import pytest

from tests.support.programs import ROOT, program
from tests.support.server import clean_environment

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PYTHONS = [
    classifier.rpartition(" ")[2]
    for classifier in PROJECT["classifiers"]
    if classifier.startswith("Programming Language :: Python :: 3.")
]
# Adam's step is -lr * sign(g), less a trace of eps, for as long as the gradient stays the same.
ADAM_DELTAS = {"w": pytest.approx([-0.099999998, 0.099999998], rel=1e-12)}


def run(*command, env=None, **options):
    """Run a command that must succeed, and return what it printed."""
    result = subprocess.run(
        command, env=clean_environment(**(env or {})), capture_output=True, text=True, **options
    )
    assert result.returncode == 0, f"{command} failed:\n{result.stdout}\n{result.stderr}"
    return result.stdout


def make_venv(version, folder):
    """A clean environment on this version of Python. Returns its folder of programs."""
    run(program(f"python{version}"), "-m", "venv", folder)
    return folder / "bin"


def compose_config(root, *names, **env):
    """Compose files as Docker reads them from `root`, with defaults and variables filled in."""
    files = [word for name in names for word in ("--file", name)]
    command = (program("docker-compose"), *files, "config", "--format", "json")
    return json.loads(run(*command, env=env, cwd=root))


def post(url, body, **headers):
    return httpx.post(url, json=body, headers=headers, trust_env=False, timeout=120)


def create_session(url, session_id, **headers):
    body = {"id": session_id, "optimizer": {"name": "adam", "lr": 0.1}, "params": {"w": [1, 2]}}
    return post(f"{url}/v1/sessions", body, **headers)


def take_step(url, session_id, step, **headers):
    body = {"step": step, "grads": {"w": [0.5, -0.5]}}
    reply = post(f"{url}/v1/sessions/{session_id}/step", body, **headers)
    assert reply.status_code == 200, reply.text
    return reply.json()

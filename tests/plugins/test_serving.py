"""The plug-ins of the docs, through each interface of a real service."""

import copy
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import jax
import jax.numpy as jnp
import jsonschema
import numpy as np
import optax
import pytest
import torch

from gradwire import Client, Invalid, PluginFailed
from gradwire.torch import RemoteOptimizer
from tests.plugins.files import ADEMAMIX, FROM_DOCS, line_of, write
from tests.support.server import clean_environment
from tests.support.service import Service

pytestmark = pytest.mark.slow

SGD = {"name": "sgd", "lr": 1}
FAULTY = """
    import itertools, os, sys, time

    class Faulty(NumpyRule):
        name: Literal["faulty"] = "faulty"

        def delta(self, g, w, state, at):
            if g.sum() == 1:
                return state["missing"]
            if g.sum() == 2:
                sys.exit()
            if g.sum() == 4:
                next(iter([]))
            if g.sum() == 5:
                raise TimeoutError
            return g[:1] if g.sum() == 3 else -g

    class Cliff(Schedule):
        name: Literal["cliff"] = "cliff"

        def multiplier(self, k):
            return 1 - 2 * k

    class Gated(Aggregator):
        name: Literal["gated"] = "gated"
        gate: str = ""

        def combine(self, gradients, weights):
            if self.gate:
                open(self.gate).read()
            return gradients[2]

    calls = itertools.count()

    class Forgetful(NumpyRule):
        name: Literal["forgetful"] = "forgetful"

        def delta(self, g, w, state, at):
            return -g / (10 + next(calls))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    (folder / "from_docs.py").write_text(FROM_DOCS)
    write(folder / "faulty.py", FAULTY)
    return folder


@pytest.fixture(scope="module")
def service(redis, folder):
    with Service(redis=redis.url, env={"GRADWIRE_PLUGIN": str(folder)}) as service:
        yield service


@pytest.fixture(scope="module")
def client(service):
    with Client(service.url) as client:
        yield client


def test_the_page_shows_the_example():
    assert ADEMAMIX.read_text().partition("\n\n")[2] in FROM_DOCS


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-4), ("float64", 1e-11)])
def test_ademamix_is_optaxs(client, dtype, tolerance):
    rng, options = np.random.default_rng(0), {"alpha": 3.0, "eps": 0.01, "weight_decay": 0.1}
    params = rng.normal(size=(4, 5)).astype(dtype)
    optimizer = {"name": "ademamix", "lr": 0.05, "betas": [0.8, 0.9, 0.95], **options}
    session = client.create(params, optimizer=optimizer)
    with jax.enable_x64():
        oracle = optax.contrib.ademamix(0.05, 0.8, 0.9, 0.95, **options)
        state = oracle.init(expected := jnp.array(params, "float64"))
        for grads in rng.normal(size=(30, 4, 5)).astype(dtype):
            session.update(params, grads)
            deltas, state = oracle.update(jnp.array(grads, "float64"), state, expected)
            expected += deltas
    np.testing.assert_allclose(params, expected, atol=tolerance)


def test_plug_ins_are_validated_and_described(service, client):
    with pytest.raises(Invalid, match=r"optimizer\.alpha: .* greater than or equal to 0"):
        client.create(np.zeros(1), optimizer={"name": "AdEMAMix", "alpha": -1})
    with pytest.raises(Invalid, match="did you mean 'sign_vote'"):
        client.create(np.zeros(1), reduce="sing_vote")
    assert client.optimizers()["whiten"]["state"] == {"covariance": "summary"}
    assert client.schedules()["inverse_root"]["options"]["steps"]["default"] == 100
    document = httpx.get(f"{service.url}/openapi.json", trust_env=False).json()
    schema = document | {"$ref": "#/components/schemas/Creation"}
    jsonschema.validate({"optimizer": {"name": "ademamix"}, "reduce": "sign_vote"}, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"optimizer": {"name": "ademamix", "alpha": -1}}, schema)


def test_the_schedule_and_the_aggregator_do_as_they_say(client):
    settings = {"schedule": {"name": "inverse_root", "steps": 1 / 3}, "accumulate": 3}
    vote = {"name": "sign_vote", "size": 0.5}
    session = client.create(np.zeros(2), optimizer=SGD, reduce=vote, **settings)
    deltas = [session.step(g).tolist() for g in [[9.0, -1.0], [-1.0, -2.0], [-1.0, 7.0]] * 2]
    assert deltas[2::3] == [[0.5, 0.5], [0.25, 0.25]]


@pytest.mark.parametrize("name", ["ademamix", "whiten"])
def test_remote_optimizer_resumes_from_its_state_dict(service, name):
    def train(model, optimizer):
        for _ in range(4):
            optimizer.zero_grad()
            model(inputs).square().sum().backward()
            optimizer.step()

    torch.manual_seed(0)
    model, inputs = torch.nn.Linear(3, 2), torch.randn(5, 3)
    train(model, optimizer := RemoteOptimizer(model.parameters(), name, lr=0.1, url=service.url))
    twin, saved = copy.deepcopy(model), copy.deepcopy(optimizer.state_dict())
    (resumed := RemoteOptimizer(twin.parameters(), name, url=service.url)).load_state_dict(saved)
    before = model.weight.clone()
    train(model, optimizer)
    train(twin, resumed)
    assert torch.equal(model.weight, twin.weight) and not torch.equal(model.weight, before)


def test_a_failure_points_at_the_plug_in_and_changes_nothing(service, client, folder):
    session = client.create(np.zeros(2), optimizer="faulty")
    line = line_of(folder / "faulty.py", "missing")
    causes = [f"faulty.py, line {line}, in Faulty.delta: KeyError", "SystemExit", "faulty gave"]
    causes += ["Faulty.delta: StopIteration", "Faulty.delta: TimeoutError"]
    for total, cause in enumerate(causes, 1):
        with pytest.raises(PluginFailed, match=cause) as failure:
            session.step([total, 0.0])
        assert str(folder) not in failure.value.detail
    assert session.step([9.0, 0.0]).tolist() == [-9, 0] and session.info()["step"] == 1
    assert "Traceback" in service.log


def test_a_session_whose_schedule_fails_can_be_given_another(client):
    session = client.create(np.zeros(1), optimizer=SGD, schedule="cliff")
    session.step([1.0])
    with pytest.raises(PluginFailed, match=r"Cliff.multiplier\(1\) .* gave -1"):
        session.step([1.0])
    assert session.fork().info()["lr"] is None
    session.patch(schedule="constant")
    assert session.step([1.0]) == -1


def test_a_round_survives_its_aggregators_failure(client):
    settings = {"id": "survives", "optimizer": SGD, "workers": {"mode": "sync", "count": 2}}
    team = [client.create(np.zeros(1), worker=w, reduce="gated", **settings) for w in (1, 3)]

    def step(session):
        return session.step([float(session.worker)])

    with ThreadPoolExecutor(2) as pool:
        for future in [pool.submit(step, session) for session in team]:
            assert "IndexError" in future.exception().detail
        team[0].patch(reduce="mean")
        assert list(pool.map(step, team)) == [-2, -2]


def test_a_slow_aggregator_holds_up_no_other_session(client, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    slow = client.create(np.zeros(1), reduce={"name": "gated", "gate": str(gate)}, accumulate=3)
    stepping = threading.Thread(target=lambda: [slow.step([1.0]) for _ in range(3)])
    stepping.start()
    with gate.open("w"):  # This returns once the aggregator is reading, which then waits for us.
        assert client.create(np.zeros(1), optimizer=SGD).step([1.0]) == -1
    stepping.join()
    assert slow.info()["updates"] == 1


def gradwire(*arguments):
    command = [sys.executable, "-m", "gradwire_service", *map(str, arguments)]
    return subprocess.run(command, env=clean_environment(), capture_output=True, text=True)


def test_the_checker_passes_the_docs_plug_ins(folder):
    ran = gradwire("check", folder / "from_docs.py", "--set", "schedule.steps=5")
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert [line.split()[0] for line in ran.stdout.splitlines()] == ["ok"] * 8


def test_the_checker_finds_hidden_state_and_failures(folder):
    ran = gradwire("check", folder / "faulty.py", "forgetful", "cliff", "gated", "--steps", 4)
    assert ran.returncode == 1
    assert re.search("FAILED optimizer forgetful, float64: .* gave other bits", ran.stdout)
    assert "FAILED reduce gated, float32: The run made fewer than two updates" in ran.stdout
    assert "FAILED schedule cliff, float32: Cliff.multiplier(1)" in ran.stdout


def test_a_plug_in_that_cannot_load_stops_the_start_with_one_line(tmp_path):
    file = write(tmp_path / "broken.py", "1 / 0")
    ran = gradwire("serve", "--port", 0, "--data", tmp_path, "--workers", 2, "--plugin", file)
    assert ran.returncode == 1 and not ran.stdout
    assert ran.stderr.endswith(
        "broken.py, line 5, in <module>: ZeroDivisionError: division by zero\n"
    )
    assert ran.stderr.count("\n") == 1

import re
import signal
import subprocess

import httpx
import numpy as np
import psutil
import pytest

from gradwire_service.cli.demo import spirals
from tests.cli.terminal import COMMAND, Terminal
from tests.support.ports import free_port
from tests.support.server import clean_environment

RESULT = r"(demo-\S+) labels ([\d.]+)% of 2,000 unseen points"


def test_the_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    start = spirals.initial_params(rng)
    params = {name: array + rng.normal(0, 0.1, array.shape) for name, array in start.items()}
    batch = spirals.sample(rng, 16)
    _, grads = spirals.loss_and_grads(params, *batch)
    for name, array in params.items():
        nudge = 1e-7 * rng.normal(size=array.shape)
        above, _ = spirals.loss_and_grads(params | {name: array + nudge}, *batch)
        below, _ = spirals.loss_and_grads(params | {name: array - nudge}, *batch)
        assert (above - below) / 2 == pytest.approx((grads[name] * nudge).sum(), 1e-4, abs=0)


@pytest.mark.slow
def test_it_starts_its_own_service_learns_and_leaves_nothing(tmp_path):
    # Settings of the user's real service, none of which may reach the demo's.
    theirs = {"GRADWIRE_REDIS": f"redis://127.0.0.1:{free_port()}", "GRADWIRE_TOKENS": "a:b"}
    environment = clean_environment(TMPDIR=str(tmp_path), **theirs)
    out = subprocess.check_output([*COMMAND, "demo"], env=environment, cwd=tmp_path, text=True)

    assert float(re.search(RESULT, out)[2]) > 98
    assert len(re.findall(r"^adamw  step \d+/1500  loss", out, re.MULTILINE)) == 10
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(httpx.ConnectError):
        httpx.get(re.search(r"Dashboard: (\S+)", out)[1], trust_env=False)


@pytest.mark.slow
@pytest.mark.parametrize(("stop", "code"), [(signal.SIGINT, 0), (signal.SIGTERM, 143)])
def test_on_a_terminal_the_dashboard_stays_up_until_it_is_stopped(tmp_path, stop, code):
    with Terminal("demo", "--steps", "20", TMPDIR=str(tmp_path)) as terminal:
        url, id = terminal.expect(r"Dashboard: (\S+)/#session=(\S+)\s").groups()
        terminal.expect(r"(?s)━+ 20/20 loss.*Ctrl-C")
        assert httpx.get(f"{url}/v1/sessions/{id}", trust_env=False).json()["step"] == 20
        (server,) = psutil.Process(terminal.process.pid).children()
        terminal.process.send_signal(stop)
        assert terminal.exit_code() == code
    assert not server.is_running()
    assert list(tmp_path.iterdir()) == []


def test_it_compares_optimizers_on_a_given_service(gradwire, service, client):
    outcome = gradwire("demo", "-o", "sgd", "-o", "Adam", "--steps", 12)
    ids = [id for id, _ in re.findall(RESULT, outcome.out)]
    assert outcome.code == 0
    assert f"Dashboard: {service.url}/#compare={ids[0]},{ids[1]}\n" in outcome.out
    sessions = [client.session(id) for id in ids]
    assert [session.settings["optimizer"]["name"] for session in sessions] == ["sgd", "adam"]
    sgd, adam = (session.history() for session in sessions)
    assert sgd[0]["loss"] == adam[0]["loss"]
    assert sgd[-1]["loss"] != adam[-1]["loss"]
    assert sgd[-1]["step"] == 12 and 0 < sgd[-1]["metrics"]["accuracy"] < 1


def test_an_unknown_optimizer_leaves_no_session(gradwire, client):
    outcome = gradwire("demo", "-o", "lion", "-o", "adamm")
    assert outcome.code == 1 and "'adam'" in outcome.err
    assert not [s for s in client.sessions() if s["id"].startswith("demo-lion")]

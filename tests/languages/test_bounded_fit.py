"""The Go example, run as a user would run it."""

import json
import re
import subprocess

import numpy as np
import pytest
from scipy.optimize import least_squares

from tests.languages.running import EXAMPLES, run, train, train_through_faults
from tests.support import proxy as faults
from tests.support.programs import program

pytestmark = pytest.mark.slow

SOURCE = EXAMPLES / "fit.go"
NAMES = "a", "p", "k1", "k2"
LOWS, HIGHS = [0, 0, 0, 0], [np.inf, 1, np.inf, np.inf]


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    binary = tmp_path_factory.mktemp("go") / "fit"
    subprocess.run([program("go"), "build", "-o", binary, SOURCE], check=True)
    return [binary]


@pytest.fixture(scope="module")
def calm(command, service, http):
    """What it prints, and each point that it evaluated."""
    points = []

    def note_point(exchange):
        if exchange.path.endswith("/step"):
            params = http.get(exchange.path.removesuffix("step") + "params").json()["params"]
            points.append([params[name] for name in NAMES])
        return faults.relay

    with faults.Proxy(service.port) as proxy:
        proxy.choose = note_point
        return train(command, proxy, http), np.array(points)


def residuals(x):
    lists = re.findall(r"\[\]float64\{(.*)\}", SOURCE.read_text())
    t, measured = (np.array(json.loads(f"[{numbers}]")) for numbers in lists)
    a, p, k1, k2 = x
    return a * (p * np.exp(-k1 * t) + (1 - p) * np.exp(-k2 * t)) - measured


def test_finds_scipys_fit_and_never_leaves_the_bounds(calm):
    printed, points = calm
    wanted = least_squares(residuals, points[0], bounds=(LOWS, HIGHS), ftol=1e-14, xtol=1e-14).x
    a, p, k1, k2 = (printed[name] for name in NAMES)
    # The two decays may trade places.
    assert pytest.approx(wanted, rel=1e-4) in ([a, p, k1, k2], [a, 1 - p, k2, k1])
    assert ((points >= LOWS) & (points <= HIGHS)).all()
    assert len(points) == printed["step"] < 100


def test_lost_replies_change_no_bit(command, calm, proxy, http):
    assert train_through_faults(command, proxy, http) == calm[0]


def test_fails_with_the_reason_if_the_solver_gives_up(command, proxy, http):
    def shorten_the_run(exchange):
        session = exchange.path.removesuffix("/step")
        http.patch(session, json={"stop": {"max_steps": 3}}).raise_for_status()
        faults.relay(exchange)

    proxy.once(shorten_the_run, "/step")
    done = run(command, proxy)
    assert (done.returncode, json.loads(done.stdout)["step"]) == (1, 3)
    assert done.stderr.startswith("Gave up")


@pytest.mark.parametrize("status", [301, 401])
def test_sends_its_token_and_stops_at_a_redirect_or_refusal(command, proxy, status):
    def refuse(exchange):
        sent.append(exchange.headers["Authorization"])
        assert exchange.body
        exchange.reply(status, {"Location": "/v1/optimizers"}, b"Not here.")

    sent = []
    proxy.choose = lambda _: refuse
    done = run(command, proxy, GRADWIRE_TOKEN="secret")
    assert (done.returncode, sent, done.stderr) == (1, ["Bearer secret"], f"{status} Not here.\n")

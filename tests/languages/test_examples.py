"""The examples in other languages, run as a user would run them."""

import shlex
import subprocess
import time
from email.utils import formatdate

import numpy as np
import pytest

from tests.languages.running import EXAMPLES, run, train, train_through_faults
from tests.support import proxy as faults
from tests.support.programs import program

pytestmark = pytest.mark.slow

RUNNERS = {".sh": "bash", ".mjs": "node", ".R": "Rscript"}
BEST_FIT = np.polyfit([-2, -1, 0, 1, 2], [-8.2, -4.9, -2.1, 1.3, 3.9], 1)


@pytest.fixture(scope="module", params=sorted(path.name for path in EXAMPLES.glob("train*.*")))
def command(request, tmp_path_factory):
    source = EXAMPLES / request.param
    if source.suffix != ".c":
        return [program(RUNNERS[source.suffix]), source]
    binary = tmp_path_factory.mktemp("c") / "train"
    flags = subprocess.check_output([program("curl-config"), "--cflags", "--libs"], text=True)
    strict = ["-Wall", "-Wextra", "-Werror"]
    subprocess.run([program("cc"), *strict, source, "-o", binary, *shlex.split(flags)], check=True)
    return [binary]


@pytest.fixture(scope="module")
def calm(command, service, http):
    with faults.Proxy(service.port) as proxy:
        return train(command, proxy, http), proxy.requests


def test_converges_with_a_request_for_each_step(calm):
    printed, requests = calm
    assert [printed["w"], printed["b"]] == pytest.approx(BEST_FIT, abs=1e-4)
    assert len(requests) == printed["step"] + 2 < 100


def test_lost_replies_change_no_bit(command, calm, proxy, http):
    assert train_through_faults(command, proxy, http) == calm[0]
    assert len(proxy.requests) == len(calm[1]) + 6


def before_step(proxy, http, step, method, route, body):
    """Change the session just before it gets the gradient of this step."""

    def change_first(exchange):
        session = exchange.path.partition("/step")[0]
        http.request(method, session + route, json=body).raise_for_status()
        faults.relay(exchange)

    for fault in [faults.relay] * step + [change_first]:
        proxy.once(fault, "/step")


@pytest.mark.parametrize("step", [0, 1])
def test_takes_parameters_in_place_of_deltas(command, proxy, http, step):
    before_step(proxy, http, step, "PUT", "/params", {"params": {"w": 3, "b": -1}})
    printed = train(command, proxy, http)
    assert [printed["w"], printed["b"]] == pytest.approx(BEST_FIT, abs=1e-4)


def test_stops_only_at_a_point_that_it_has_evaluated(command, proxy, http):
    # The gradient is zero there, and momentum would carry one more step far away.
    best = dict(zip("wb", BEST_FIT.tolist(), strict=True))
    before_step(proxy, http, 1, "PUT", "/params", {"params": best})
    printed = train(command, proxy, http)
    assert [printed["w"], printed["b"]] == pytest.approx(BEST_FIT, abs=1e-4)


def test_fails_if_it_does_not_converge(command, proxy, http):
    before_step(proxy, http, 0, "PATCH", "", {"optimizer": {"lr": 1e-6}})
    done = run(command, proxy)
    assert (done.returncode, done.stdout, "Not converged" in done.stderr) == (1, "", True)


def test_retry_after_may_be_a_date(command, calm, proxy, http):
    def busy(exchange):
        faults.answer(503, headers={"Retry-After": formatdate(time.time() + 2, usegmt=True)})(
            exchange
        )

    proxy.once(busy, "/step")
    assert train(command, proxy, http) == calm[0]


def test_stops_at_a_redirect(command, proxy):
    proxy.choose = lambda _: faults.answer(301, headers={"Location": "/v1/optimizers"})
    assert (run(command, proxy).returncode, proxy.requests) == (1, ["POST /v1/sessions"])


def test_sends_its_token_and_stops_at_a_refusal(command, proxy):
    def refuse(exchange):
        sent.append(exchange.headers["Authorization"])
        assert exchange.body
        exchange.reply(401, {}, b'{"detail": "The token is unknown."}')

    sent = []
    proxy.choose = lambda _: refuse
    done = run(command, proxy, GRADWIRE_TOKEN="secret")
    assert (done.returncode, sent) == (1, ["Bearer secret"])
    assert "The token is unknown." in done.stderr

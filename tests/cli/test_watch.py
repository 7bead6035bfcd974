import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gradwire_service.cli.text import sparkline
from tests.cli.terminal import COMMAND, Terminal
from tests.service.test_checkpoints import rewritten
from tests.support.proxy import Proxy
from tests.support.server import clean_environment


def test_a_still_session_is_printed_once(gradwire, trained):
    outcome = gradwire("watch", trained.id, "--interval", 0.05, "--until-idle", 0.2)
    assert outcome.code == 0
    assert outcome.out == "step 3  loss 1  metric 0.75  lr 0.5  grad_norm 5  update_norm 3.281\n"


def test_it_has_named_metrics_and_never_asks_for_every_step(gradwire, service, trained):
    trained.metric(0.5, "accuracy")
    with Proxy(service.port) as proxy:
        watch = ["watch", trained.id, "--url", proxy.url, "--interval", 0.05, "--until-idle", 0.2]
        assert gradwire(*watch).out.endswith("  metrics.accuracy 0.5\n")
        assert proxy.count("/history") == proxy.count("/history?points=2") == 1
        assert json.loads(gradwire(*watch, "--json").out)["metrics"] == {"accuracy": 0.5}


@pytest.mark.parametrize("updates", [2, 50])
def test_a_resumed_session_shows_both_counts(gradwire, trained, updates):
    trained.restore(rewritten(trained.checkpoint(), updates=str(updates)))
    trained.step({"b": np.ones(3)}, loss=7)
    outcome = gradwire("watch", trained.id, "--until-step", 0)
    assert outcome.out.startswith(f"step 5 ({updates + 1} in the history)  loss 7")


@pytest.mark.slow
def test_json_lines_arrive_as_the_run_goes(service, trained):
    command = [*COMMAND, "watch", trained.id, "--json", "--interval", "0.05", "--until-step", "5"]
    environment = clean_environment(GRADWIRE_URL=service.url)
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as watcher:
        try:
            seen = [json.loads(watcher.stdout.readline())]
            for loss in (0.5, 0.25):
                trained.step({"b": np.ones(3)}, loss=loss)
                seen.append(json.loads(watcher.stdout.readline()))
            assert watcher.wait() == 0
        finally:
            watcher.kill()
    assert [(line["step"], line["loss"]) for line in seen] == [(3, 1), (4, 0.5), (5, 0.25)]


@pytest.mark.slow
def test_a_terminal_gets_curves_until_ctrl_c(service, trained):
    with Terminal("watch", trained.id, "--interval", "0.05", GRADWIRE_URL=service.url) as terminal:
        terminal.expect(r"loss +1 +█▄▁")
        trained.step({"b": np.ones(3)}, loss=9)
        terminal.expect(r"loss +9 +█▄▁█")
        terminal.process.send_signal(signal.SIGINT)
        assert terminal.exit_code() == 130
        assert "Traceback" not in terminal.text


@pytest.mark.slow
def test_it_names_who_a_round_waits_for_and_ends_with_the_session(service, client):
    slow, grads = "[blink]slow", {"w": np.ones(2)}
    settings = {"optimizer": "sgd", "workers": {"mode": "sync", "count": 2}}
    first = client.create({"w": np.zeros(2)}, worker="quick", **settings)
    second = client.session(first.id, worker=slow)
    second.load({"w": np.zeros(2)})
    with (
        Terminal("watch", first.id, "--interval", "0.05", GRADWIRE_URL=service.url) as terminal,
        ThreadPoolExecutor() as pool,
    ):
        for awaited in ("1 not yet seen", r"\[blink\]slow"):
            waiting = pool.submit(first.step, grads)
            terminal.expect(f"Waiting for {awaited}")
            second.step(grads)
            waiting.result()
        first.delete()
        assert terminal.exit_code() == 3


@pytest.mark.parametrize(
    ("values", "width", "bars"),
    [
        ([0, 1, 2, 3, 4, 5, 6, 7], 8, "▁▂▃▄▅▆▇█"),
        ([10.0**-power for power in range(8)], 8, "█▇▆▅▄▃▂▁"),
        ([0, 4, 1, 1], 2, "█▁"),
        ([0, 0, 0], 8, "▁▁▁"),
        ([-1e308, 1e308], 8, "▁█"),
        ([1], 8, ""),
    ],
)
def test_sparkline(values, width, bars):
    assert sparkline(values, width) == bars

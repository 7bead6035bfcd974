import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import clean_environment

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(service, tmp_path):
    def run(example):
        command = [sys.executable, "-W", "error::RuntimeWarning", EXAMPLES / example]
        environment = clean_environment(GRADWIRE_URL=service.url)
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    return run


def coloured_pixels(picture):
    """Axes, contours and text are grey, so these are the curves."""
    from matplotlib.image import imread

    red, _, blue, _ = imread(picture).T
    return (abs(red - blue) > 0.2).sum()


def test_the_network_gets_95_percent_of_held_out_digits(run):
    label, accuracy = run("digits.py").splitlines()[-1].split(": ")
    assert label == "Held-out accuracy"
    assert float(accuracy.removesuffix("%")) >= 95


def test_the_race_ends_as_the_docs_tell_it(run, tmp_path):
    losses = {name: float(loss) for name, loss in map(str.split, run("valley.py").splitlines())}
    assert losses["newton"] < 1e-20
    assert max(losses["momentum"], losses["nesterov"], losses["adam"]) < losses["sgd"] / 10
    assert coloured_pixels(tmp_path / "valley.png") > 5000


def test_the_schedules_are_drawn(run, tmp_path):
    run("schedules.py")
    assert coloured_pixels(tmp_path / "schedules.png") > 5000


def test_the_picture_has_every_schedule(client):
    from examples.schedules import SCHEDULES

    assert {schedule["name"] for schedule in SCHEDULES} == set(client.schedules())

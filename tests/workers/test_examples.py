import re
import subprocess
import sys

import pytest

from tests.support.programs import ROOT
from tests.support.server import clean_environment

pytestmark = pytest.mark.slow


@pytest.fixture
def run(service, tmp_path):
    def run(example, *arguments):
        command = [sys.executable, ROOT / "examples" / example, *arguments]
        environment = clean_environment(GRADWIRE_URL=service.url, OMP_NUM_THREADS="1")
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    return run


def test_every_mode_learns_despite_a_straggler_and_is_drawn(run, client, tmp_path):
    from matplotlib.image import imread

    client.create([0.0], optimizer="sgd", dtype="float64").step([0])  # Any compiling comes first.
    printed = run("stragglers.py", "race.png", "6")
    results = re.findall(r"(\w+).*? (\d+) used +(\d+) late +loss (.+)", printed)
    assert [mode for mode, *_ in results] == ["sync", "backup", "ssp", "async"]
    for mode, used, late, loss in results:
        assert int(used) > 0
        assert (int(late) > 0) == (mode == "backup")
        assert float(loss) < 2.3  # It starts above that of guessing, ln 10.
    red, _, blue, _ = imread(tmp_path / "race.png").T
    assert (abs(red - blue) > 0.2).sum() > 20_000


def test_a_federated_study_learns_and_only_the_mean_falls_to_hostile_clients(run, tmp_path):
    from matplotlib.image import imread

    printed = run("federated.py", "study.png", "60")
    reached = {name: float(score) for name, score in re.findall(r"  (\S.*?) +(\S+)%", printed)}
    assert min(reached["FedAvg"], reached["FedAdam"]) > 80
    assert min(reached["median"], reached["Krum"], reached["multi-Krum"]) > 2 * reached["mean"]
    private = [score for name, score in reached.items() if "epsilon" in name]
    assert len(private) == 3 and private[0] > 40
    red, _, blue, _ = imread(tmp_path / "study.png").T
    assert (abs(red - blue) > 0.2).sum() > 5_000


def test_diloco_leaves_every_worker_with_one_good_model(run):
    accuracies = re.findall(r"held-out accuracy (.+)%", run("diloco.py"))
    assert accuracies == accuracies[:1] * 4
    assert float(accuracies[0]) >= 94

"""With one added line, the history has what Hugging Face's `Trainer` logs."""

import json
import secrets
import subprocess
import sys

import pytest

from gradwire import Invalid
from tests.support.ports import free_port
from tests.support.programs import ROOT
from tests.support.server import clean_environment

pytestmark = pytest.mark.slow

PLATEAU = {"name": "plateau", "metric": "eval_loss", "mode": "max", "patience": 0, "factor": 0.5}


@pytest.fixture
def tracked(service, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    from tests.torch_adapter import trainers

    def make(session={}, **arguments):  # noqa: B006
        return trainers.tracked(tmp_path, {"url": service.url, **session}, **arguments)

    return make


def logged(log_history):
    return sorted(
        (entry["step"], name, pytest.approx(value, rel=1e-5))
        for entry in log_history
        for name, value in entry.items()
        if name.endswith(("loss", "accuracy")) and name != "train_loss"
    )


def recorded(session):
    return sorted(
        (point["step"], name, value)
        for point in session.history()
        for name, value in {"loss": point["loss"], **point.get("metrics", {})}.items()
        if value is not None
    )


def test_the_history_has_each_loss_and_evaluation(tracked):
    from tests.torch_adapter.trainers import ROWS

    trainer, optimizer = tracked({"tags": ["hf"]}, eval_dataset={"a": ROWS[:3], "b": ROWS[3:]})
    optimizer.track(trainer)
    trainer.evaluate(ROWS, metric_key_prefix="before")
    before = logged(trainer.state.log_history)
    trainer.train()
    trainer.evaluate(ROWS, metric_key_prefix="test")
    expected = before + logged(trainer.state.log_history)
    assert len(expected) == 2 + 6 + 3 * 4 + 2
    assert recorded(optimizer.session()) == expected
    assert optimizer.session().settings["tags"] == ["hf"]


@pytest.mark.parametrize("is_same_session", [True, False])
def test_a_plateau_watches_the_evaluations_across_a_resume(tracked, tmp_path, is_same_session):
    def run(id, checkpoint=None):
        session = {"id": id, "resume": False, "schedule": PLATEAU}
        trainer, optimizer = tracked(session, lr_scheduler_type="constant", eval_on_start=True)
        trainer.train(resume_from_checkpoint=checkpoint)
        rates = [point["lr"] for point in optimizer.session().history(first=1)]
        return trainer, recorded(optimizer.session()), rates

    trainer, whole, rates = run(id := secrets.token_hex(8))
    assert whole == logged(trainer.state.log_history)
    assert rates == pytest.approx([0.1, 0.1, 0.05, 0.05, 0.025, 0.025])
    _, resumed, resumed_rates = run(id + "b" * (not is_same_session), f"{tmp_path}/checkpoint-2")
    assert resumed_rates == rates
    if is_same_session:
        assert resumed == whole
    else:  # A state dict holds an outline of the losses, and no named metrics.
        assert [each for each in resumed if each[0] > 2] == [each for each in whole if each[0] > 2]


def test_a_run_that_starts_over_keeps_its_first_evaluation_and_none_of_the_old(tracked):
    for steps in 4, 2:
        session = {"id": "trainer-again", "resume": False}
        trainer, optimizer = tracked(session, max_steps=steps, eval_on_start=True)
        trainer.train()
        assert recorded(optimizer.session()) == logged(trainer.state.log_history)


def test_a_second_call_of_train_goes_on_in_the_history(tracked):
    trainer, optimizer = tracked(max_steps=2, lr_scheduler_type="constant")
    trainer.train()
    trainer.train()
    steps = [step for step, name, _ in recorded(optimizer.session()) if name == "eval_loss"]
    assert steps == [2, 4]


def test_another_evaluation_at_the_same_step_is_recorded_if_it_differs(tracked):
    from tests.torch_adapter.trainers import ROWS

    trainer, optimizer = tracked()
    trainer.train()
    usual, other = (trainer.evaluate(rows)["eval_loss"] for rows in (None, ROWS[5:]))
    metrics = [point["metrics"] for point in optimizer.session().history(first=6)]
    assert [each["eval_loss"] for each in metrics if "eval_loss" in each] == [usual, other]


def test_mistakes_are_named(tracked):
    with pytest.raises(Invalid, match='lr_scheduler_type="constant"'):
        tracked({"schedule": PLATEAU})
    trainer, _ = tracked()
    with pytest.raises(Invalid, match="another optimizer"):
        tracked()[1].track(trainer)


def test_a_team_records_its_mean_loss_and_each_evaluation_once(service, client, tmp_path):
    session = {"url": service.url, "id": secrets.token_hex(8), "workers": 2}
    command = [sys.executable, "-m", "tests.torch_adapter.trainers", tmp_path, json.dumps(session)]
    team = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    team |= {"LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    processes = [
        subprocess.Popen(command, cwd=ROOT, env=clean_environment(RANK=n, LOCAL_RANK=n, **team))
        for n in "01"
    ]
    try:
        assert [process.wait() for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    expected = logged(json.loads((tmp_path / "log.json").read_text()))
    assert len(expected) == 6 + 4 * 2
    assert recorded(client.session(session["id"])) == expected


def test_the_adapter_alone_does_not_import_transformers():
    script = "import sys, gradwire.torch; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_it_resumes_with_other_shards_to_the_same_bits(tracked, tmp_path):
    (calm := tracked()[0]).train()
    tracked({"shards": 2})[0].train()
    for shards in 1, 2:
        trainer, optimizer = tracked({"shards": shards})
        trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
        assert trainer.model.w.tolist() == calm.model.w.tolist()
        assert optimizer.session().info()["shards"] == shards

"""list, show, fork and delete."""

import json
import math
import os
import subprocess
import time

import numpy as np
import pytest

from gradwire import NotFound
from gradwire_service.cli import text
from tests.cli.terminal import COMMAND, Terminal
from tests.support.server import clean_environment

TRICKY = "[bold red]x[/]:smile:\x1b]0;title\x07\n\u202e"
TRICKY_SHOWN = r"[bold red]x[/]:smile:\x1b]0;title\x07\n\u202e"


def words_of(output, first):
    (line,) = [line for line in output.splitlines() if line.split()[:1] == [first]]
    return line.split()[1:]


def test_list_has_a_row_for_each_session(gradwire, trained):
    out = gradwire("list").out
    assert words_of(out, "SESSION")[:5] == ["OPTIMIZER", "WORKERS", "PARAMS", "STEP", "LOSS"]
    assert words_of(out, trained.id)[:5] == ["sgd", "-", "2,003", "3", "1"]


def test_list_keeps_a_long_id_whole_in_a_pipe(gradwire, client, new_id, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    session = client.create(shapes={"w": 2}, id=new_id().ljust(128, "x"))
    assert words_of(gradwire("list").out, session.id)[:4] == ["adam", "-", "2", "0"]


def test_list_as_json(gradwire, trained):
    (summary,) = [s for s in json.loads(gradwire("list", "--json").out) if s["id"] == trained.id]
    assert (summary["step"], summary["loss"], summary["parameters"]) == (3, 1, 2003)


def test_show(gradwire, trained):
    trained.patch(clip={"norm": 7}, groups=[{"match": ["b"], "lr": 0.125}])
    out = gradwire("show", trained.id).out
    assert words_of(out, "step") == words_of(out, "updates") == ["3"]
    assert {"sgd", "lr=0.5", "momentum=0.25"} < set(words_of(out, "optimizer"))
    assert words_of(out, "clip") == ["norm=7.0"]
    assert {'match=["b"]', "lr=0.125"} <= set(words_of(out, "groups.0"))
    assert words_of(out, "w") == ["[40,", "50]"]


def test_show_says_how_a_solver_ended(gradwire, client):
    session = client.create([0.0], optimizer="lbfgs", bounds={"w": [0, 1]}, stop={"max_steps": 2})
    for loss in 0.5, 7:
        session.step([-1.0], loss=loss)
    out = gradwire("show", session.id).out
    assert words_of(out, "loss") == ["0.5"]
    assert words_of(out, "bounds") == ["w=[0.0,1.0]"]
    assert words_of(out, "stop") == ["max_steps=2"]
    assert "Gave up" in out


def test_show_as_json_is_the_services_description(gradwire, trained):
    shown = json.loads(gradwire("show", trained.id, "--json").out)
    assert shown | {"steps_per_second": 0} == trained.info() | {"steps_per_second": 0}


def test_show_says_how_many_tensors_it_left_out(gradwire, client):
    session = client.create(shapes={f"t{i}": 1 for i in range(25)})
    out = gradwire("show", session.id).out
    assert "t19" in out and "t20" not in out and "and 5 more" in out


def test_a_population_shows_what_its_round_lacks(gradwire, client):
    workers = {"mode": "population", "count": 3}
    session = client.create([0.0], worker="phone", optimizer="sgd", workers=workers)
    session.send([1.0])
    out = gradwire("show", session.id).out
    assert words_of(out, "phone")[0] == "waiting"
    assert "Waiting for 2 not yet seen" in out


def test_names_stay_text(gradwire, client):
    params = {TRICKY: np.zeros(2)}
    groups = [{"match": [TRICKY], "lr": 1}]
    settings = {"optimizer": "sgd", "workers": {"mode": "async"}, "groups": groups}
    session = client.create(params, worker="[/]:smile:\u202e", **settings)
    session.update(params, {TRICKY: np.ones(2)})

    out = gradwire("show", session.id).out
    assert words_of(out, r"[/]:smile:\u202e")[:3] == ["active", "0", "1"]
    assert TRICKY_SHOWN in out
    assert out.replace("\n", "").isprintable()

    out = gradwire("show", session.id, "--json").out
    assert out.isascii() and "\x1b" not in out
    assert json.loads(out)["layout"][0]["name"] == TRICKY


def test_an_error_about_a_tricky_name_is_one_line_of_text(gradwire):
    outcome = gradwire("import", TRICKY)
    assert outcome.code == 1
    assert outcome.err[:-1].isprintable()


@pytest.mark.parametrize(
    ("losses", "listed", "shown"),
    [
        ([math.inf], "Infinity", "Infinity"),
        ([None], "1@3", "1 at step 3"),
        ([math.nan, None], "NaN@4", "NaN at step 4"),
    ],
)
def test_a_loss_that_was_not_sent_differs_from_one_that_is_not_finite(
    gradwire, trained, losses, listed, shown
):
    for loss in losses:
        trained.step({"b": np.ones(3)}, loss=loss)
    assert words_of(gradwire("list", trained.id).out, trained.id)[4] == listed
    assert words_of(gradwire("show", trained.id).out, "loss") == shown.split()
    watch = ["watch", trained.id, "--until-step", 0]
    assert f"  loss {shown}  metric 0.75 at step 3  " in gradwire(*watch).out
    line = json.loads(gradwire(*watch, "--json").out)
    assert (line["loss"], line["last_loss"]) == (None, trained.info()["last_loss"])
    assert line.get("not_finite") == ({"loss": "Infinity"} if losses[-1] else None)


def test_show_has_named_metrics_tags_and_traffic(gradwire, trained):
    trained.patch(tags={"note": TRICKY, "best": True})
    trained.metric(0.5, "[bold]accuracy-on-the-held-out-set")
    out = gradwire("show", trained.id).out
    assert words_of(out, "metrics.[bold]accuracy-on-the-held-out-set") == ["0.5"]
    assert f"note={TRICKY_SHOWN}" in out and "best=true" in words_of(out, "tags")
    assert words_of(out, "traffic")[:3] == [f"{trained.info()['bytes_in'] / 1000:.3g}", "kB", "in,"]


def test_a_change_of_settings_is_no_sign_of_running(trained, monkeypatch):
    stepped_at = trained.info()["stepped_at"]
    summary = trained.patch(ttl_seconds=1000) | {"updated_at": stepped_at + 600}
    monkeypatch.setattr(time, "time", lambda: stepped_at + 600)
    assert summary["steps_per_second"]
    assert (text.step_rate(summary), text.ago(text.active_at(summary))) == ("-", "10 min ago")


@pytest.mark.parametrize(
    ("held", "typed", "expected"),
    [
        (None, ["a", "007"], ["a", "007"]),
        (["a"], ["b", "a"], ["a", "b"]),
        (["a"], ["seed=3", "lr=0.5", "on=true"], {"a": True, "seed": 3, "lr": 0.5, "on": True}),
        ({"v": 1}, ["v=1.10", "sha=1e5", "b"], {"v": "1.10", "sha": "1e5", "b": True}),
        (None, ["x=null", "y=NaN", "z=a=b"], {"x": "null", "y": "NaN", "z": "a=b"}),
    ],
)
def test_a_fork_adds_to_its_parents_tags(gradwire, client, held, typed, expected):
    parent = client.create([0.0], tags=held)
    outcome = gradwire("fork", parent.id, "--json", *(f"--tag={tag}" for tag in typed))
    assert json.loads(outcome.out)["tags"] == expected


def test_list_searches_and_shows_tags(gradwire, trained, new_id):
    trained.patch(tags={"sweep": (sweep := new_id())})
    _, row = gradwire("list", "SGD", f"sweep={sweep}").out.splitlines()
    assert row.startswith(trained.id) and row.endswith(f"sweep={sweep}")
    outcome = gradwire("list", "adam", sweep)
    assert (outcome.code, outcome.out, outcome.err) == (0, "", "No session matches.\n")


@pytest.mark.slow
@pytest.mark.parametrize("command", ["history", "show"])
def test_a_closed_pipe_ends_the_command_quietly(service, trained, command):
    reader, writer = os.pipe()
    os.close(reader)
    environment = clean_environment(GRADWIRE_URL=service.url)
    arguments = [*COMMAND, command, trained.id]
    done = subprocess.run(arguments, stdout=writer, stderr=subprocess.PIPE, env=environment)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


def test_fork_changes_only_the_copy(gradwire, client, trained, new_id):
    copy = new_id()
    changes = ["--set", "optimizer.lr=1e-3", "-s", "schedule=power", "-s", "schedule.steps=50"]
    assert gradwire("fork", trained.id, copy, *changes).out == f"{copy}\n"
    settings = client.session(copy).settings
    assert settings["step"] == 3
    assert (settings["optimizer"]["lr"], settings["optimizer"]["momentum"]) == (0.001, 0.25)
    assert (settings["schedule"]["name"], settings["schedule"]["steps"]) == ("power", 50)
    assert trained.info()["optimizer"]["lr"] == 0.5


def test_fork_without_an_id_makes_one(gradwire, client, trained):
    copy = json.loads(gradwire("fork", trained.id, "--json").out)
    assert copy["id"] != trained.id
    assert client.session(copy["id"]).next_step == 3


@pytest.mark.parametrize(
    ("assignment", "code", "cause"),
    [
        ("optimizer.lr", 2, "KEY=VALUE"),
        (".lr=1", 2, "KEY=VALUE"),
        ("id=other", 2, "not a setting"),
        ("optimizer.momentun=0", 1, "'momentum'"),
        ("optimizer.lr=NaN", 1, "lr"),
        ("optimizer.lr=1e999", 1, "lr"),
    ],
)
def test_fork_refuses_a_bad_setting(gradwire, trained, new_id, assignment, code, cause):
    copy = new_id()
    outcome = gradwire("fork", trained.id, copy, "--set", assignment)
    assert outcome.code == code and cause in outcome.err
    assert gradwire("show", copy).code == 3


def test_fork_onto_a_taken_id_exits_with_4(gradwire, client, trained):
    taken = client.create(shapes={"w": 2})
    assert gradwire("fork", trained.id, taken.id).code == 4


def test_delete(gradwire, client, trained):
    other = client.create(shapes={"w": 2})
    outcome = gradwire("delete", trained.id, other.id, trained.id, "--json")
    assert json.loads(outcome.out) == {"deleted": [trained.id, other.id]}
    for session in (trained, other):
        with pytest.raises(NotFound):
            session.info()


def test_a_mistyped_id_deletes_nothing(gradwire, trained):
    assert gradwire("delete", trained.id, "never-made").code == 3
    assert trained.info()["step"] == 3


@pytest.mark.slow
@pytest.mark.parametrize(("answer", "code", "shown"), [("\n", 1, 0), ("y\n", 0, 3)])
def test_delete_asks_on_a_terminal(gradwire, service, trained, answer, code, shown):
    with Terminal("delete", trained.id, GRADWIRE_URL=service.url) as terminal:
        terminal.expect(f"Delete {trained.id} for good")
        terminal.type(answer)
        assert terminal.exit_code() == code
    assert gradwire("show", trained.id).code == shown

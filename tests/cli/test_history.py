"""`gradwire history`, read back with the programs that users have."""

import codecs
import csv
import io
import json
import math
import secrets
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from gradwire_service.exports import csv_table
from tests.support.histories import with_history

FIRST_COLUMNS = "step,time,loss,metric,lr,grad_norm,update_norm,staleness"
SPIKE_AT = 778


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def curves_in(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    return {tag: events.Scalars(tag) for tag in events.Tags()["scalars"]}, events


@pytest.fixture
def uneven(client, new_id):
    """Every kind of loss, and metrics whose names are those of other columns."""
    session = client.create([0.0], id=new_id(), optimizer="sgd", tags={"seed": -1, "arm": "=1+1"})
    for loss in -1.5, None, math.nan, math.inf, -math.inf:
        session.step([1.0], loss=loss)
        if loss is None:
            session.metric(0.5, "loss")
            session.metric(math.nan, "session")
    return session


@pytest.fixture
def long(client, new_id):
    """Returns a session of so many steps, whose loss is 1 but for one spike and one dip."""

    def make(steps):
        losses = np.ones(steps)
        losses[SPIKE_AT - 1 : SPIKE_AT + 1] = 50, -3
        empty = client.create([0.0], optimizer="sgd").checkpoint()
        return client.restore(with_history(empty, losses), id=new_id())

    return make


def test_a_plain_run_has_the_columns_of_the_first_release(gradwire, trained):
    out = gradwire("history", trained.id).out
    assert out.startswith(FIRST_COLUMNS + "\n")
    rows = rows_of(out)
    assert [(row["step"], row["metric"]) for row in rows] == [("1", ""), ("2", ""), ("3", "0.75")]
    assert [float(row["loss"]) for row in rows] == [9, 4, 1]
    assert [float(row["update_norm"]) for row in rows] == [2.5, 3.125, 3.28125]
    assert [float(row["time"]) for row in rows] == [point["time"] for point in trained.history()]


def test_not_sent_is_empty_and_names_have_their_own_columns(gradwire, uneven):
    out = gradwire("history", uneven.id).out
    assert out.startswith(FIRST_COLUMNS + ",metrics.loss,metrics.session,tags.")
    rows = rows_of(out)
    assert [row["loss"] for row in rows] == ["-1.5", "", "NaN", "Infinity", "-Infinity"]
    assert [row["metrics.loss"] for row in rows] == ["", "0.5", "", "", ""]
    assert [row["metrics.session"] for row in rows] == ["", "NaN", "", "", ""]
    assert {(row["tags.seed"], row["tags.arm"]) for row in rows} == {("-1", "'=1+1")}
    losses = pd.read_csv(io.StringIO(out))["loss"]
    np.testing.assert_array_equal(losses, [-1.5, math.nan, math.nan, math.inf, -math.inf])


def test_each_row_of_several_sessions_says_whose_it_is(gradwire, client, trained, uneven):
    number = client.create([0.0], id=f"00{secrets.randbits(40)}", tags=["a,b", 'c"'])
    number.step([1.0])
    rows = rows_of(gradwire("history", trained.id, uneven.id, number.id, trained.id).out)
    assert [row["session"] for row in rows] == [
        *[trained.id] * 3,
        *[uneven.id] * 5,
        f"'{number.id}",
    ]
    assert [row["tags.seed"] for row in rows] == [*[""] * 3, *["-1"] * 5, ""]
    assert json.loads(rows[-1]["tags"]) == ["a,b", 'c"']


def test_only_a_file_tells_excel_its_encoding(gradwire, trained):
    assert gradwire("history", trained.id, "--out", "run.csv").out == "run.csv\n"
    assert Path("run.csv").read_bytes().startswith(b"step,")
    trained.metric(1, name := 'précision; "精度", top-1')
    gradwire("history", trained.id, "--out", "run.csv")
    out = gradwire("history", trained.id).out
    assert Path("run.csv").read_bytes() == codecs.BOM_UTF8 + out.encode()
    table = pd.read_csv("run.csv", index_col="step")
    assert table.loc[3, f"metrics.{name}"] == 1


def test_json_is_the_points(gradwire, trained, uneven):
    assert json.loads(gradwire("history", uneven.id, "--json").out) == uneven.history()
    both = json.loads(gradwire("history", trained.id, uneven.id, "--json").out)
    assert both[2:4] == [
        trained.history()[-1] | {"session": trained.id},
        uneven.history()[0] | {"session": uneven.id},
    ]


def test_json_lines_are_strict_json_with_text_as_written(gradwire, uneven):
    gradwire("history", uneven.id, "--out", "run.JSONL")
    text = Path("run.JSONL").read_text()
    assert text == gradwire("history", uneven.id, "--format", "jsonl").out
    lines = [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]
    assert [line["loss"] for line in lines] == [-1.5, None, "NaN", "Infinity", "-Infinity"]
    assert (
        lines[1].items() >= {"session": uneven.id, "tags.arm": "=1+1", "metrics.loss": 0.5}.items()
    )


def test_every_step_is_written_unless_a_range_is_given(gradwire, long):
    id = long(3000).id
    assert [int(row["step"]) for row in rows_of(gradwire("history", id).out)] == [*range(1, 3001)]
    rows = rows_of(gradwire("history", id, "--first", SPIKE_AT - 1, "--last", SPIKE_AT).out)
    assert [float(row["loss"]) for row in rows] == [1, 50]


def test_a_stretch_has_its_extent_and_its_spikes(gradwire, long):
    id = long(3000).id
    table = pd.read_csv(io.StringIO(gradwire("history", id, "--points", 10).out))
    assert len(table) <= 11
    assert table["stretch.count"].fillna(1).sum() == 3000
    spiked = table.loc[table["max.loss"].idxmax()]
    assert spiked["stretch.first"] <= SPIKE_AT < spiked["stretch.last"]
    assert (spiked["loss"], spiked["min.loss"], spiked["max.loss"]) == (1, -3, 50)
    assert spiked["mean.loss"] == pytest.approx(1 + 45 / spiked["count.loss"])

    gradwire("history", id, "--points", 10, "--format", "tensorboard", "--out", "logs")
    curves, _ = curves_in(Path("logs", id))
    assert max(event.value for event in curves["max/loss"]) == 50
    assert min(event.value for event in curves["min/loss"]) == -3


def test_tensorboard_reads_each_session_as_a_run_however_often_it_is_written(
    gradwire, trained, uneven
):
    for _ in range(2):
        outcome = gradwire("history", trained.id, uneven.id, "--format", "tensorboard", "-o", "a/b")
    assert outcome.out.split() == [f"a/b/{trained.id}", f"a/b/{uneven.id}"]
    curves, _ = curves_in(Path("a/b", trained.id))
    found = [(event.step, event.wall_time, event.value) for event in curves["loss"]]
    assert found == [(each["step"], each["time"], each["loss"]) for each in trained.history()]
    curves, events = curves_in(Path("a/b", uneven.id))
    found = [(event.step, str(event.value)) for event in curves["loss"]]
    assert found == [(1, "-1.5"), (3, "nan"), (4, "inf"), (5, "-inf")]
    assert [(event.step, event.value) for event in curves["metrics/loss"]] == [(2, 0.5)]
    (tags,) = events.Tensors("tags")
    assert json.loads(tags.tensor_proto.string_val[0]) == {"seed": -1, "arm": "=1+1"}


def test_a_session_without_steps_gives_empty_files(gradwire, client):
    id = client.create([0.0]).id
    assert gradwire("history", id).out == FIRST_COLUMNS + "\n"
    assert gradwire("history", id, "--format", "jsonl").out == ""
    gradwire("history", id, "--format", "tensorboard", "--out", ".")
    assert curves_in(id)[0] == {}


def test_a_missing_extra_is_named(gradwire, trained, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    outcome = gradwire("history", trained.id, "--format", "tensorboard", "--out", "logs")
    assert outcome.code == 1 and "pip install tensorboard" in outcome.err
    assert not Path("logs").exists()


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["never-made", "--out", "old.csv"], 3, "never-made"),
        (["--out", "old.xlsx"], 2, "--format"),
        (["--format", "tensorboard"], 2, "folder"),
        (["--format", "tensorboard", "--out", "old.csv"], 1, "old.csv"),
        (["--format", "csv", "--json"], 2, "cannot go with"),
        (["--format", "csv", "--out", "."], 1, "not a regular file"),
        (["--out", "absent/run.csv"], 1, "absent/run.csv"),
        (["--first", 3, "--last", 2], 2, "after --last"),
        (["--points", 1], 2, "--points"),
    ],
)
def test_a_refusal_writes_nothing(gradwire, trained, arguments, code, cause):
    Path("old.csv").write_text("old")
    outcome = gradwire("history", trained.id, *arguments)
    assert (outcome.code, outcome.out) == (code, "") and cause in outcome.err
    assert [path.read_text() for path in Path().iterdir()] == ["old"]


def test_an_interrupted_export_leaves_the_old_file(gradwire, trained, monkeypatch):
    def cut_short(*_, **__):
        yield b"step"
        raise KeyboardInterrupt

    Path("old.csv").write_text("old")
    monkeypatch.setattr(csv_table, "encode", cut_short)
    assert gradwire("history", trained.id, "--out", "old.csv").code == 130
    assert [path.read_text() for path in Path().iterdir()] == ["old"]

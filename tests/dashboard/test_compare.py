"""Several sessions on one page."""

import csv
import math

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.dashboard.helpers import HTML, button, chart, poll_now, run, step
from tests.dashboard.plots import NOTHING, hover, long_run, readout, report
from tests.dashboard.setups import on_a_phone, on_both_stores, with_decimal_commas

pytestmark = pytest.mark.slow


def compare(page, *sessions):
    page.goto(f"/#compare={','.join(session.id for session in sessions)}")


def column(page, title):
    return page.get_by_role("table", name="Compared sessions").locator(f"[data-label='{title}']")


@on_both_stores
def test_a_run_that_has_ended_has_no_value_later(page, client, http, new_id):
    short, long = (long_run(client, new_id(), np.arange(1.0, steps + 1)) for steps in (50, 400))
    report(http, short, 0.5, "accuracy")
    compare(page, short, long)
    loss = chart(page, "Loss")
    expect(readout(loss)).to_have_text(["latest", "50 at step 50", "400 at step 400"])
    for at, value in {30: "30", 51: NOTHING, 360: NOTHING}.items():
        hover(page, loss, at)
        expect(readout(loss)).to_have_text([f"at step {at}", value, str(at)])
    expect(readout(chart(page, "Learning rate"))).to_have_text(["at step 360", NOTHING, "0.1"])
    expect(readout(chart(page, "accuracy"))).to_have_text(["at step 360", NOTHING, NOTHING])


def test_a_step_beside_a_stretch_is_told_apart_from_it(page, client, new_id):
    compare(page, *(long_run(client, new_id(), np.full(steps, 2.0)) for steps in (900, 3000)))
    loss = chart(page, "Loss")
    hover(page, loss, 500)
    expect(readout(loss)).to_contain_text(
        ["near step", "2 at step", "mean 2, least 2, greatest 2 steps"]
    )


@with_decimal_commas
def test_the_figures_name_their_steps_and_tags_stay_text(page, client, http, new_id):
    sparse = run(client, new_id(), [2, 1.5, None], tags={"seed": 1, "note": HTML})
    diverged = run(client, new_id(), [2, math.nan], tags=["baseline"])
    silent = run(client, new_id(), [None])
    report(http, sparse, 0.75, "accuracy")
    report(http, diverged, 9, "perplexity")
    silent.step({"w": [3.0, 4.0]}, lr=0.125)
    compare(page, sparse, diverged, silent)
    rates = ["0.5 at the next step", "0.5 at the next step", "0.125 from the script"]
    expect(column(page, "Rate")).to_have_text(rates)
    expect(column(page, "Loss")).to_have_text(
        ["1.5 at step 2", "NaN at step 2", f"{NOTHING} not sent"]
    )
    expect(column(page, "Metric")).to_have_text(["0.75 accuracy at step 3", NOTHING, NOTHING])
    expect(page.locator(".comparison .tag")).to_contain_text(["seed", HTML, "baseline"])
    expect(page.locator("main img, main b")).to_have_count(0)


def test_each_history_can_be_downloaded(page, client, new_id):
    sessions = [run(client, new_id(), losses) for losses in ([3, 2], [7])]
    compare(page, *sessions)
    for session, losses in zip(sessions, ([3, 2], [7]), strict=True):
        with page.expect_download() as download:
            button(page, f"Download {session.id} as CSV").click()
        assert download.value.suggested_filename == f"{session.id}.csv"
        rows = csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines())
        assert [float(row["loss"]) for row in rows] == losses


def test_a_missing_session_joins_in_once_it_exists(page, client, new_id):
    early, late_id = run(client, new_id(), [3]), new_id()
    page.goto(f"/#compare={early.id},{late_id}")
    missing = page.get_by_text(f"{late_id} (no such session)")
    expect(missing).to_be_visible()
    late = run(client, late_id, [5], optimizer={"name": "sgd", "lr": 0.25})
    poll_now(page)
    expect(readout(chart(page, "Loss"))).to_have_text(["at step 1", "3", "5"])
    expect(missing).to_be_hidden()
    expect(page.locator(".differences tbody tr")).to_have_text(["optimizer.lr0.50.25"])

    step(late, 4)
    late.delete()
    poll_now(page)
    expect(readout(chart(page, "Loss"))).to_have_text(["at step 1", "3", NOTHING])


@on_a_phone
def test_a_phone_shows_every_setting_that_differs_and_whose_it_is(page, client, new_id):
    schedule = {"name": "piecewise", "boundaries": [100, 200, 300], "values": [1, 0.1, 0.01, 0.001]}
    ids = [f"{new_id()}-{'long' * 10}-{number}" for number in range(3)]
    optimizers = ["sgd", "adamw", "lion"]
    sessions = [
        run(client, id, [], optimizer=name) for id, name in zip(ids, optimizers, strict=True)
    ]
    sessions[2].patch(schedule=schedule)
    compare(page, *sessions)
    names = page.locator(".differences tr").filter(has_text="optimizer.name").locator("td")
    expect(names).to_have_text(optimizers)
    for id, cell in zip(ids, names.all(), strict=True):
        shown = cell.locator(".whose").evaluate("e => getComputedStyle(e, '::after').content")
        assert shown == f'"{id}"' and cell.locator(".whose").is_visible()
    overflows = "all => all.filter((e) => e.scrollWidth > e.clientWidth).length"
    assert page.locator("html, .scrolls, td").evaluate_all(overflows) == 0

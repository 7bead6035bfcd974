"""The numbers and words at the top of a session's page, and in its row of the list."""

import math
import re
import time

import pytest
from playwright.sync_api import expect

from tests.dashboard.helpers import (
    HTML,
    button,
    eventually,
    figure,
    note,
    poll_now,
    run,
    skip_ahead,
    state,
    step,
)
from tests.dashboard.setups import on_both_stores, with_decimal_commas

pytestmark = pytest.mark.slow


@on_both_stores
@with_decimal_commas
def test_the_loss_is_the_latest_sent_and_names_its_step(page, client, new_id):
    session = run(client, new_id(), [None])
    page.goto(f"/#session={session.id}")
    expect(note(page, "Loss")).to_have_text("not sent")
    for loss, text, at in [(0.25, "0.25", 2), (math.nan, "NaN", 4)]:
        step(session, loss)
        step(session)
        poll_now(page)
        expect(figure(page, "Loss")).to_have_text(text)
        expect(note(page, "Loss")).to_have_text(f"at step {at}")
    page.goto(f"/#filter={session.id}")
    expect(page.locator("[data-label=Loss]")).to_have_text("NaNat step 4")


def test_a_row_from_an_older_release_claims_no_more_than_it_has(page, client, new_id):
    def as_stored_before(route):
        listing = route.fetch().json()
        listing["sessions"][0] |= {"last_loss": None, "stepped_at": None}
        route.fulfill(json=listing)

    page.route("**/v1/sessions?*", as_stored_before)
    page.goto(f"/#filter={run(client, new_id(), [0.25]).id}")
    expect(page.locator("[data-label=Loss]")).to_have_text("0.25")
    expect(page.locator("td.activity")).to_contain_text("changed")
    page.unroute_all(behavior="ignoreErrors")


def test_a_few_steps_after_a_pause_then_a_stop(page, client, new_id):
    session = run(client, new_id(), [1] * 20)
    page.goto(f"/#session={session.id}")
    time.sleep(1.2)

    def runs():
        for _ in range(3):
            step(session)
        poll_now(page)
        return state(page).inner_text() == "running"

    eventually(page, runs)
    skip_ahead(page, seconds=6)
    expect(state(page)).to_have_text("stopped")
    session.patch(optimizer={"lr": 2})
    poll_now(page)
    expect(figure(page, "Next rate")).to_have_text("2")
    assert state(page).inner_text() == "stopped"
    shown, pace = figure(page, "Steps/s").inner_text(), session.info()["steps_per_second"]
    if pace is None:  # On a loaded machine, even the last steps may have had a pause between them.
        assert shown == "\u2013"
    else:
        assert float(shown.replace(",", "")) == pytest.approx(pace, rel=0.01)

    page.goto(f"/#filter={session.id}")
    expect(page.locator("td.activity")).to_have_text(re.compile(r"^stoppedlast step .* ago$"))
    expect(page.locator("[data-label='Steps/s']")).to_have_text("\u2013")


def test_named_metrics_tags_and_bytes_stay_text(page, client, http, new_id):
    session = run(client, new_id(), [1], tags={"note": HTML, "seed": 7})
    report = f"/v1/sessions/{session.id}/metric"
    http.post(report, json={"name": "accuracy", "value": 0.9})
    step(session)
    http.post(report, json={"name": HTML, "value": "-Infinity"})
    page.goto(f"/#session={session.id}")
    for name, text, at in [("accuracy", "0.9", 1), (HTML, "-Infinity", 2)]:
        expect(figure(page, name)).to_have_text(text)
        expect(note(page, name)).to_have_text(f"at step {at}")
    expect(page.get_by_role("list", name="Tags").locator("li")).to_have_text(
        [f"note={HTML}", "seed=7"]
    )
    expect(page.locator("main img, main b")).to_have_count(0)
    for label, key in {"Bytes in": "bytes_in", "Bytes out": "bytes_out"}.items():
        expect(figure(page, label)).to_have_text(f"{session.info()[key]} B")


def test_a_solver_has_a_status_and_no_rate(page, client):
    session = client.create([0.0], optimizer="lbfgs", bounds={"w": [0, 1]}, stop={"max_steps": 3})
    for loss in 0.5, 7:
        session.step([-1.0], loss=loss)
    page.goto(f"/#session={session.id}")
    expect(figure(page, "Best loss")).to_have_text("0.5")
    expect(figure(page, "Loss")).to_have_text("7")
    expect(figure(page, "Next rate")).to_have_count(0)
    expect(button(page, "Change rate")).to_be_hidden()

    session.step([-1.0], loss=8)
    poll_now(page)
    expect(state(page)).to_have_text("done")
    expect(figure(page, "Loss")).to_have_text("0.5")
    expect(note(page, "Loss")).to_have_text("best")
    expect(page.locator(".facts")).to_contain_text("Gave up: the run has taken max_steps=3.")
    expect(page.locator(".settings")).to_contain_text("bounds")
    page.goto("/")
    page.get_by_label("Filter").fill(session.id)
    expect(page.locator(".sessions .state")).to_have_text(["done"])


def test_a_private_run_shows_what_it_has_spent(page, client, new_id):
    privacy = {"noise_multiplier": 2, "delta": 1e-6}
    session = run(client, new_id(), [None] * 3, privacy=privacy, clip={"each": 1})
    page.goto(f"/#session={session.id}")
    expect(note(page, "Epsilon")).to_have_text("delta 1e-6")
    epsilon = session.info()["privacy_spent"]["epsilon"]
    assert float(figure(page, "Epsilon").inner_text()) == pytest.approx(epsilon, rel=1e-3)

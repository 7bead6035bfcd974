"""A value that was not sent, and one that was not finite, are different things on a chart."""

import math

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.dashboard.helpers import button, chart, poll_now, run, step
from tests.dashboard.plots import (
    NOTHING,
    drag,
    hover,
    long_run,
    pieces,
    readout,
    report,
    shaded_steps,
)
from tests.dashboard.setups import on_both_stores

pytestmark = pytest.mark.slow


def test_a_loss_that_is_sent_now_and_then(page, client, new_id):
    losses = [at if at % 10 == 0 else math.nan for at in range(1, 5006)]
    page.goto(f"/#session={long_run(client, new_id(), losses).id}")
    loss = chart(page, "Loss")
    expect(readout(loss)).to_have_text(["at step 5,000", "5000"])
    expect(loss.locator(".note")).to_have_text("")
    assert pieces(loss) == 1

    drag(page, loss, 500, 700)
    drag(page, loss, 580, 620)
    for at, value in {590: "590", 595: NOTHING, 600: "600"}.items():
        hover(page, loss, at)
        expect(readout(loss)).to_have_text([f"at step {at}", value])
    assert pieces(loss) == 1 and shaded_steps(loss, [590, 595]) == []


@on_both_stores
def test_a_loss_that_turns_nan_at_step_60(page, client, new_id):
    session = long_run(client, new_id(), np.arange(1.0, 60))
    for value in math.nan, math.inf, 5, None, 6, -math.inf, None:
        step(session, value)
    page.goto(f"/#session={session.id}")
    loss = chart(page, "Loss")
    expect(readout(loss)).to_have_text(["at step 65", "-Infinity"])
    expect(loss.locator(".note")).to_have_text("Shaded: 3 values not finite, the first at step 60.")
    assert shaded_steps(loss, range(58, 67)) == [60, 61, 65]
    for at, value in {30: "30", 59: "59", 60: "NaN", 61: "Infinity", 62: "5"}.items():
        hover(page, loss, at)
        expect(readout(loss)).to_have_text([f"at step {at}", value])


def test_a_stretch_counts_what_was_not_finite_and_a_zoom_finds_it(page, client, new_id):
    session = long_run(client, new_id(), np.ones(3001))
    for value in math.nan, 3, 1, 1, 1:
        step(session, value)
    page.goto(f"/#session={session.id}")
    loss = chart(page, "Loss")
    expect(loss.locator(".note")).to_contain_text("Shaded: 1 value not finite, within steps")
    plot = loss.get_by_role("application")
    plot.press("End")
    while "not finite" not in loss.locator(".value").inner_text():
        assert "2,9" not in loss.locator(".where").inner_text()
        plot.press("ArrowLeft")
    for _ in range(7):
        plot.press("+")
    expect(loss.locator(".note")).to_have_text("Shaded: 1 value not finite, at step 3,002.")
    assert shaded_steps(loss, range(3000, 3004)) == [3002]


def test_a_run_with_nothing_finite_still_has_its_charts(page, client, http, new_id):
    session = run(client, new_id(), [math.nan] * 2)
    report(http, session, math.inf, "perplexity")
    page.goto(f"/#session={session.id}")
    expect(readout(chart(page, "Loss"))).to_have_text(["at step 2", "NaN"])
    expect(readout(chart(page, "perplexity"))).to_have_text(["at step 2", "Infinity"])
    assert shaded_steps(chart(page, "Loss"), [0, 1, 2]) == [1, 2]


def test_what_cannot_be_drawn_is_counted(page, client, new_id):
    session = run(client, new_id(), [1e-320, 1.7e308, -1.7e308, 0, math.inf, math.nan])
    page.goto(f"/#session={session.id}")
    loss = chart(page, "Loss")
    shaded = "Shaded: 2 values not finite, the first at step 5."
    expect(loss.locator(".note")).to_have_text(shaded)
    button(loss, "Loss: log scale").click()
    expect(loss.locator(".note")).to_have_text(f"{shaded} Left out: 2 values not above zero.")


def test_a_private_session_is_not_asked_for_its_loss(page, client, new_id):
    privacy = {"clip": {"each": 1.0}, "privacy": {"noise_multiplier": 2.0, "delta": 1e-5}}
    page.goto(f"/#session={run(client, new_id(), [3, 2], **privacy).id}")
    expect(chart(page, "Loss").locator(".placeholder")).to_have_text(
        "A private session keeps no loss."
    )
    expect(button(chart(page, "Loss"), "Loss: log scale")).to_be_hidden()


def test_a_solver_has_no_chart_of_the_rate(page, client):
    session = client.create([0.0], optimizer="lbfgs")
    page.goto(f"/#session={session.id}")
    expect(chart(page, "Gradient norm")).to_contain_text("No updates yet.")
    expect(chart(page, "Learning rate")).to_have_count(0)
    session.step([-1.0], loss=0.5)
    poll_now(page)
    expect(chart(page, "Loss").locator(".value")).to_have_text("0.5")
    expect(page.get_by_text("No updates yet.")).to_have_count(0)
    expect(chart(page, "Learning rate")).to_have_count(0)

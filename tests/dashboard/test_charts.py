"""What the charts draw and read, on awkward data."""

import json
import re
import sys

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.dashboard.helpers import button, chart, labels, place_of, run, trace
from tests.dashboard.plots import NOTHING, drag, passes_through, pieces, pixel_of, readout

pytestmark = pytest.mark.slow

SHOW = """async (json) => {
    const histories = JSON.parse(json);
    const { chartGrid } = await import("./assets/charts/grid.js");
    const grid = chartGrid(histories.map((_, i) => `run-${i}`), new AbortController().signal);
    document.querySelector("main").replaceChildren(grid.element);
    const session = { schedule: { name: "constant" }, history_step: 1 };
    grid.update(histories, histories.map(() => session));
}"""


@pytest.fixture
def show(page):
    """Gives the page's charts runs of `{step: loss}`, which may be longer than a history is."""

    def show(*runs, scale=None):
        page.goto("/#compare=a,b")
        expect(page.get_by_text("Settings that differ")).to_be_visible()
        histories = [[{"step": at, "loss": loss} for at, loss in one.items()] for one in runs]
        page.evaluate(SHOW, json.dumps(histories))
        loss = chart(page, "Loss")
        expect(labels(loss, "step").first).to_be_visible()
        toggle = button(loss, "Loss: log scale")
        if scale and (toggle.get_attribute("aria-pressed") == "true") != (scale == "log"):
            toggle.click()
        return loss

    return show


def numbered(losses):
    return dict(enumerate(losses, 1))


@pytest.mark.parametrize(
    ("losses", "scale", "ticks", "on_the_line"),
    [
        ([-1, 3, 2], "linear", "-1 0 1 2 3", {1: "-1", 2: "3", 3: "2"}),
        ([1, 0.01, 0.001], "log", "0.001 0.01 0.1 1", {1: "1", 2: "0.01"}),
        ([1, 5, 20], "log", "1 2 5 10 20", {2: "5"}),
        ([2, 2.4, 2.8], "log", "2 2.2 2.4 2.6 2.8", {2: "2.4"}),
        ([1000, 1000.002, 1000.004], "linear", None, {2: "1000.002"}),
        ([5], "log", "2 5 10", {1: "5"}),
        ([-3, -3], "linear", "-3.4 -3.2 -3 -2.8 -2.6", {1.5: "-3"}),
        ([0, 0], "linear", "0", {1.5: "0"}),
        ([1e-300, 1e300], "log", "1e-200 1 1e200", {1.5: "1"}),
        ([1e-300, 1e300], "linear", "0 5e299 1e300", {1: "0", 2: "1e300"}),
        ([1e-300, 3e-300, 5e-300], "linear", None, {2: "3e-300"}),
        ([-1.7e308, 1.7e308], "linear", "-1e308 0 1e308", {1.5: "0"}),
        ([1e308, 1.2e308, 1.7e308], "log", None, {2: "1.2e308"}),
        ([0, 1e-320], "linear", "0 5e-321 1e-320", {2: "1e-320"}),
    ],
)
def test_the_line_is_where_the_labels_say(show, losses, scale, ticks, on_the_line):
    loss = show(numbered(losses), scale=scale)
    expect(labels(loss, "step")).to_have_text([str(step) for step in range(len(losses) + 1)])
    if ticks:
        expect(labels(loss, "value")).to_have_text(ticks.split())
    for step, label in on_the_line.items():
        assert passes_through(loss, step, label)


def test_the_largest_float_can_be_smoothed_and_read(page, show):
    loss = show(numbered([sys.float_info.max] * 50), scale="linear")
    page.get_by_label("Smooth").check()
    expect(loss.locator(".value")).to_have_text("1.798e308")
    x, y = trace(loss).T
    assert np.ptp(x) > 600 and np.ptp(y) < 6


def test_a_log_scale_leaves_gaps_and_shows_a_point_between_two(show):
    loss = show(numbered([1] * 100 + [0] * 20 + [10] + [-1] * 20 + [100] * 100), scale="log")
    assert pieces(loss) == 3
    assert passes_through(loss, 121, "10")
    button(loss, "Loss: log scale").click()
    assert pieces(loss) == 1


def test_a_log_scale_with_nothing_to_draw(show):
    loss = show(numbered([0, -1]), scale="log")
    expect(loss.locator(".note")).to_have_text("Left out: 2 values not above zero.")
    expect(labels(loss, "value")).to_have_count(0)
    assert len(trace(loss)) == 0


def test_one_spike_shows_among_thousands_of_points(show):
    loss = show({step: 100 if step == 7_777_000 else 1 for step in range(0, 10**7 + 1, 500)})
    expect(labels(loss, "step").last).to_have_text("10,000,000")
    assert passes_through(loss, 7_777_000, "100")
    last, plot = labels(loss, "step").last.bounding_box(), loss.locator("svg").bounding_box()
    assert last["x"] + last["width"] <= plot["x"] + plot["width"]


def test_a_zoom_fits_the_axis_to_what_is_in_view(page, show):
    loss = show(numbered([1e300, 4e-300, 2e-300, 1e-300, 1e300]), scale="linear")
    drag(page, loss, 3.5, 2.5)
    expect(labels(loss, "step")).to_have_text(["2", "3", "4"])
    assert passes_through(loss, 3, "2e-300")
    loss.get_by_role("application").dblclick()
    expect(labels(loss, "step")).to_have_count(6)


def test_a_zoom_between_two_points_shows_the_line_that_joins_them(page, show):
    loss = show({0: 0, 10: 10})
    drag(page, loss, 4.5, 5.5)
    expect(labels(loss, "step")).to_have_text(["4", "5", "6"])
    assert passes_through(loss, 5, "5")
    assert trace(loss)[:, 0].min() >= pixel_of(loss, 4, "5")[0] - 2


def test_a_drag_shows_its_range_and_may_end_outside_the_chart(page, show):
    loss = show(numbered(range(1, 9)))
    start, end = place_of(loss, 5.5), place_of(loss, 8)
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(end[0] + 200, 5)
    band = loss.locator(".selection").bounding_box()
    assert [band["x"], band["x"] + band["width"]] == pytest.approx([start[0], end[0]], abs=2)
    page.mouse.up()
    expect(labels(loss, "step")).to_have_text(["5", "6", "7", "8"])
    expect(loss.locator(".selection")).to_be_hidden()
    expect(loss.locator(".cursor")).to_be_hidden()


@pytest.mark.parametrize(
    ("other", "step", "reading"),
    [
        (range(1, 51), 30, ["at step 30", "30", "-30"]),
        (range(1, 51), 360, ["at step 360", "360", NOTHING]),
        (range(1, 51), 52, ["at step 52", "52", NOTHING]),
        (range(300, 401), 298, ["at step 298", "298", NOTHING]),
        ([1, 2, 3, 398, 399, 400], 200, ["at step 200", "200", NOTHING]),
        (range(0, 401, 4), 201, ["near step 201", "201 at step 201", "-200 at step 200"]),
    ],
)
def test_hover_reads_only_the_runs_that_have_a_point_there(page, show, other, step, reading):
    loss = show(numbered(range(1, 401)), {at: -at for at in other})
    page.mouse.move(*place_of(loss, step + 0.2))
    expect(readout(loss)).to_have_text(reading)


def test_hover_finds_a_sparse_point_and_nothing_far_from_one(page, show):
    loss = show({100: 3, 200: 2, 300: 1, 1000: None})
    for step, reading in {
        215: ["at step 200", "2"],
        800: [re.compile(r"at step (79|80)\d"), NOTHING],
    }.items():
        page.mouse.move(*place_of(loss, step))
        expect(loss.locator(".where, .value")).to_have_text(reading)


def test_the_cursor_is_on_every_chart_until_the_pointer_leaves(page, client, new_id):
    page.goto(f"/#session={run(client, new_id(), [4, 2, 1]).id}")
    loss, norm = chart(page, "Loss"), chart(page, "Gradient norm")
    page.mouse.move(*place_of(loss, 2))
    expect(norm.locator(".where, .value")).to_have_text(["at step 2", "5"])
    assert norm.locator(".cursor").bounding_box()["x"] == pytest.approx(place_of(norm, 2)[0], abs=2)
    page.mouse.move(0, 0)
    expect(norm.locator(".cursor")).to_be_hidden()
    expect(loss.locator(".where, .value")).to_have_text(["at step 3", "1"])

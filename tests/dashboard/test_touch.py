"""The charts under fingers, on a phone's dense screen."""

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.dashboard.helpers import button, chart, eventually, labels, place_of, run, trace

pytestmark = pytest.mark.slow


@pytest.fixture
def device():
    viewport = {"width": 390, "height": 800}
    return {"viewport": viewport, "device_scale_factor": 3, "has_touch": True, "is_mobile": True}


@pytest.fixture
def loss(page, client, new_id):
    page.goto(f"/#session={run(client, new_id(), range(1, 41)).id}")
    return chart(page, "Loss")


def swipe(page, *fingers):
    """Moves each finger from its first place to its second, through the browser's own input."""
    screen = page.context.new_cdp_session(page)
    for i, places in enumerate(np.linspace(*zip(*fingers, strict=True), 8).tolist()):
        points = [{"id": id, "x": x, "y": y} for id, (x, y) in enumerate(places)]
        kind = "touchMove" if i else "touchStart"
        screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    screen.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def steps_in_view(loss):
    ends = []
    for key in ("Home", "End"):
        loss.get_by_role("application").press(key)
        ends.append(int(loss.locator(".where").inner_text().removeprefix("at step ")))
    return ends


def test_a_sideways_drag_zooms(page, loss):
    swipe(page, (place_of(loss, 10.5), place_of(loss, 24.5)))
    expect(button(page, "Reset zoom")).to_be_visible()
    assert steps_in_view(loss) == [10, 25]


def test_a_pinch_zooms_the_charts_and_not_the_page(page, loss):
    left, near_left, near_right, right = (place_of(loss, step) for step in (10, 20, 30, 40))
    swipe(page, (near_left, left), (near_right, right))
    expect(button(page, "Reset zoom")).to_be_visible()
    # Three times as wide, around step 25.
    assert steps_in_view(loss) == pytest.approx([16, 30], abs=1)
    assert page.evaluate("visualViewport.scale") == 1

    swipe(page, (left, near_left), (right, (near_left[0] + 30, near_left[1])))
    expect(button(page, "Reset zoom")).to_be_hidden()
    expect(labels(loss, "step").last).to_have_text("40")


def test_a_swipe_up_scrolls_the_page_and_does_not_zoom(page, loss):
    x, y = place_of(loss, 20)
    before = page.evaluate("scrollY")
    swipe(page, ((x, y), (x + 40, y - 250)))
    eventually(page, lambda: page.evaluate("scrollY") > before + 100)
    expect(button(page, "Reset zoom")).to_be_hidden()
    expect(loss.locator(".selection")).to_be_hidden()
    expect(loss.locator(".where")).to_have_text("at step 40")


def test_a_tap_reads_values_until_a_tap_elsewhere(page, loss):
    for tapped, step in [(loss, "12"), (chart(page, "Learning rate"), "30")]:
        page.touchscreen.tap(*place_of(tapped, int(step)))
        expect(loss.locator(".value")).to_have_text(step)
    page.get_by_role("heading", level=1).tap()
    expect(loss.locator(".value")).to_have_text("40")


def test_a_line_is_sharp_on_a_dense_screen(page, loss):
    rate = chart(page, "Learning rate")
    x, _ = trace(rate).T
    # 1.6 CSS pixels are 4.8 of the screen's.
    assert np.median(np.bincount(x)[x.min() :]) in (4, 5)

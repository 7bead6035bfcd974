"""The charts under fingers, on a phone's dense screen."""

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.dashboard.helpers import button, chart, eventually, labels, place_of, trace
from tests.dashboard.plots import long_run, readout
from tests.dashboard.setups import on_a_phone, with_decimal_commas

pytestmark = [pytest.mark.slow, on_a_phone]


@pytest.fixture
def loss(page, client, new_id):
    page.goto(f"/#session={long_run(client, new_id(), np.arange(1.0, 41)).id}")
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


@pytest.mark.parametrize("spread", [(0, 70), (60, 60)], ids=["upright", "slanted"])
def test_a_pinch_zooms_whichever_way_the_fingers_lie(page, loss, spread):
    middle, reach = np.array(place_of(loss, 20)), np.array(spread)
    before = page.evaluate("scrollY")
    swipe(page, (middle + reach / 4, middle + reach), (middle - reach / 4, middle - reach))
    expect(button(page, "Reset zoom")).to_be_visible()
    assert page.evaluate("[scrollY, visualViewport.scale]") == [before, 1]
    assert steps_in_view(loss) == pytest.approx([15, 25], abs=2)


@with_decimal_commas
def test_fingers_alone_get_to_one_step_of_a_long_run_and_back(page, client, new_id):
    losses = np.where(np.arange(1, 50_001) == 31_234, 99.5, 1)
    page.goto(f"/#session={long_run(client, new_id(), losses).id}")
    loss = chart(page, "Loss")
    for reach in 5000, 500, 50, 5:
        swipe(page, (place_of(loss, 31_234 + reach), place_of(loss, 31_234 - reach)))
    page.touchscreen.tap(*place_of(loss, 31_234))
    expect(readout(loss)).to_have_text(["at step 31,234", "99.5"])

    chart(page, "Update norm").evaluate("chart => chart.scrollIntoView({ block: 'center' })")
    expect(button(page, "Reset zoom")).to_be_in_viewport()
    button(page, "Reset zoom").tap()
    expect(button(page, "Reset zoom")).to_be_hidden()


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

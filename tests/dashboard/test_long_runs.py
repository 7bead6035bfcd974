"""Runs with more steps than a chart has pixels: stretches, spikes, and zooming in on them."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.dashboard.helpers import button, chart, eventually, labels, poll_now, step
from tests.dashboard.plots import drag, hover, ink, long_run, reaches, readout
from tests.dashboard.setups import on_both_stores, with_decimal_commas

pytestmark = pytest.mark.slow

RANGE_READ = re.compile(r"/history\?first=")
SPIKE = 12_345


def flat_with(length, spikes):
    losses = np.ones(length)
    losses[np.array(list(spikes)) - 1] = list(spikes.values())
    return losses


def stretch_named(loss):
    expect(loss.locator(".where")).to_contain_text("steps")
    return [
        int(n) for n in re.findall(r"\d+", loss.locator(".where").inner_text().replace(",", ""))
    ]


def zoom_to(page, loss, at, reach):
    """Drags ever closer around a step, until the view is `reach` steps on either side of it."""
    width = 10 ** len(str(at)) // 100
    while width >= reach:
        drag(page, loss, at - width, at + width)
        width //= 10


@pytest.fixture
def session(client, new_id):
    return long_run(client, new_id(), flat_with(20_000, {SPIKE: 100}))


@pytest.fixture
def loss(page, session):
    page.goto(f"/#session={session.id}")
    expect(readout(chart(page, "Loss"))).to_have_text(["at step 20,000", "1"])
    return chart(page, "Loss")


@on_both_stores
def test_a_million_steps_show_their_spikes_and_a_zoom_reaches_one_step(page, client, new_id):
    old, recent = 300_000, 950_001
    session = long_run(client, new_id(), flat_with(1_000_000, {old: 0.01, recent: 100}))
    page.goto(f"/#session={session.id}")
    loss = chart(page, "Loss")
    assert reaches(loss, recent, "100") and reaches(loss, old, "0.01")

    zoom_to(page, loss, recent, 10)
    for at, value in {recent: "100", recent + 1: "1"}.items():
        hover(page, loss, at)
        expect(readout(loss)).to_have_text([f"at step {at:,}", value])

    button(page, "Reset zoom").click()
    zoom_to(page, loss, old, 1000)
    expect(page.get_by_text("Old steps are kept only as stretches.")).to_be_visible()
    hover(page, loss, old)
    expect(loss.locator(".value")).to_contain_text("least 0.01, greatest 1")
    first, last = stretch_named(loss)
    assert first <= old <= last


@with_decimal_commas
def test_a_stretch_is_read_as_one_and_says_its_steps(page, client, new_id):
    page.goto(f"/#session={long_run(client, new_id(), np.arange(1, 5001) + 0.5).id}")
    loss = chart(page, "Loss")
    hover(page, loss, 500)
    first, last = stretch_named(loss)
    assert 490 < first < last < 510
    mean = (first + last) / 2 + 0.5
    expect(loss.locator(".value")).to_have_text(
        f"mean {mean:g}, least {first}.5, greatest {last}.5"
    )


def test_a_spike_shows_on_either_scale_and_when_smoothed(page, loss):
    toggles = [button(loss, "Loss: log scale"), page.get_by_label("Smooth")]
    for toggle in toggles * 2:
        toggle.click()
        assert reaches(loss, SPIKE, "100")
    zoom_to(page, loss, SPIKE, 100)
    hover(page, loss, 12_400)
    expect(loss.locator(".where")).to_contain_text("at step")
    page.get_by_label("Smooth").check()
    assert reaches(loss, SPIKE, "100")


def test_a_log_scale_keeps_the_spike_of_a_stretch_that_also_goes_below_zero(page, client, new_id):
    session = long_run(client, new_id(), flat_with(5000, {2002: 100, 2003: -1000}))
    page.goto(f"/#session={session.id}")
    loss = chart(page, "Loss")
    button(loss, "Loss: log scale").click()
    expect(loss.locator(".note")).to_have_text("Left out: at least 1 value not above zero.")
    assert reaches(loss, 2002, "100")


def test_a_slow_reply_for_an_earlier_zoom_does_not_take_the_later_ones_place(page, loss):
    held = []
    page.route(RANGE_READ, lambda route: held.append(route))
    drag(page, loss, 2000, 3000)
    eventually(page, lambda: held)
    button(page, "Reset zoom").click()
    zoom_to(page, loss, SPIKE, 100)
    assert reaches(loss, SPIKE, "100")  # The whole run's stretches stand in meanwhile.
    hover(page, loss, 12_400)
    assert len(stretch_named(loss)) == 2 and len(held) == 1

    held[0].continue_()
    eventually(page, lambda: len(held) == 2)
    assert reaches(loss, SPIKE, "100")
    held[1].continue_()
    expect(readout(loss)).to_have_text([re.compile(r"at step 12,(399|40\d)"), "1"])


def test_a_zoom_that_cannot_be_read_says_so_and_is_tried_again(page, loss):
    page.route(RANGE_READ, lambda route: route.abort())
    drag(page, loss, 12_000, 12_600)
    trouble = page.get_by_text("These steps could not be read more closely.")
    expect(trouble).to_be_visible()
    assert len(ink(loss)) > 500
    page.unroute(RANGE_READ)
    expect(trouble).to_be_hidden()
    hover(page, loss, 12_500)
    expect(loss.locator(".where")).to_contain_text("at step")


def test_a_zoom_follows_a_run_that_goes_on_or_goes_back(page, client, new_id, session, loss):
    drag(page, loss, 12_000, 12_600)
    hover(page, loss, 12_500)
    expect(loss.locator(".where")).to_contain_text("at step")
    page.mouse.move(0, 0)
    step(session, 7)
    poll_now(page)
    expect(readout(loss)).to_have_text(["at step 20,001", "7"])
    hover(page, loss, 12_500)
    assert loss.locator(".where").inner_text().startswith("at step")

    session.restore(long_run(client, new_id(), np.full(30_000, 2.0)).checkpoint())
    poll_now(page)
    expect(readout(loss)).to_have_text([re.compile("at step 12,"), "2"])
    session.restore(long_run(client, new_id(), np.full(100, 3.0)).checkpoint())
    poll_now(page)
    expect(labels(loss, "step").last).to_have_text("100")
    expect(button(page, "Reset zoom")).to_be_hidden()

"""Runs to look at, and ways to read what the page drew."""

import contextlib
import io
import re
import time

import numpy as np
from PIL import Image

from tests.support.server import PATIENCE_SECONDS

HTML = '<img src=x onerror="alert(1)"><b>bold</b>'


def run(client, id, losses, **settings):
    """A session of SGD with these losses, in which each gradient has norm 5."""
    settings.setdefault("optimizer", {"name": "sgd", "lr": 0.5})
    session = client.create({"w": np.zeros(2)}, id=id, **settings)
    for loss in losses:
        step(session, loss)
    return session


def step(session, loss=None):
    return session.step({"w": [3.0, 4.0]}, loss=loss)["w"].tolist()


def chart(page, title):
    return page.get_by_role("figure", name=title, exact=True)


def figure(page, label):
    return (
        page.locator(".figures div").filter(has=page.get_by_text(label, exact=True)).locator("dd")
    )


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def trace(chart, place=0):
    """The pixels of a screenshot of the plot, left to right, that have one session's colour."""
    color = chart.locator(".swatch").nth(place).evaluate("e => getComputedStyle(e).color")
    image = Image.open(io.BytesIO(chart.get_by_role("application").screenshot())).convert("RGB")
    difference = np.asarray(image) - np.array(re.findall(r"\d+", color), dtype=int)
    return np.argwhere(abs(difference).max(axis=2).T < 48)


def labels(chart, axis):
    """The texts along the "step" or the "value" axis, in rising order."""
    return chart.locator(f".{axis}-axis text")


def place_of(chart, step):
    """Where a step is in the window, as a reader would tell from the labels under the chart."""
    chart.scroll_into_view_if_needed()
    marks = [labels(chart, "step").first, labels(chart, "step").last]
    low, high = (int(mark.text_content().replace(",", "")) for mark in marks)
    left, right = (box["x"] + box["width"] / 2 for box in (mark.bounding_box() for mark in marks))
    plot = chart.get_by_role("application").bounding_box()
    return left + (right - left) * (step - low) / (high - low), plot["y"] + plot["height"] / 2


def height_at_middle(chart, place=0):
    """Where the line is halfway along: 0 at its lowest, 1 at its highest."""
    x, y = trace(chart, place).T
    if len(x) == 0:
        return None
    middle = y[abs(x - (x.min() + x.max()) / 2) < 3].mean()
    return (y.max() - middle) / max(1, y.max() - y.min())


def eventually(page, is_done):
    deadline = time.monotonic() + PATIENCE_SECONDS / 2
    while not is_done():
        assert time.monotonic() < deadline, "The page never got there."
        page.wait_for_timeout(50)


def note(page, label):
    """The small print under a figure."""
    return figure(page, label).locator("..").locator("small")


def state(page):
    return page.locator(".heading .state")


def next_rate(session):
    """The rate that a run's next step really uses, as its delta shows."""
    return step(session)[0] / -3


def poll_now(page):
    """Spares the test the page's pause between two reads, as coming back to the tab does."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


@contextlib.contextmanager
def hidden(page):
    """As if another tab were in front."""
    set_hidden = """hidden => {
        Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    page.evaluate(set_hidden, True)
    yield
    page.evaluate(set_hidden, False)


def skip_ahead(page, seconds):
    """Spares the test a wait. The page takes the time from the service's `Date` header."""
    shift = """seconds => {
        const get = Headers.prototype.get;
        Headers.prototype.get = function (name) {
            const value = get.call(this, name);
            return name === "Date" ? new Date(Date.parse(value) + 1000 * seconds).toJSON() : value;
        };
    }"""
    page.evaluate(shift, seconds)
    poll_now(page)

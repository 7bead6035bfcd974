"""Runs to look at, and ways to read what the page drew."""

import time

import numpy as np

from tests.support.server import PATIENCE_SECONDS

HTML = '<img src=x onerror="alert(1)"><b>bold</b>'

_TRACE = """(figure, place) => {
    const canvas = figure.querySelector("canvas");
    const swatch = figure.querySelectorAll(".swatch")[place];
    if (!canvas) return [];
    const color = getComputedStyle(swatch).color.match(/\\d+/g).map(Number);
    const { data, width, height } =
        canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const pixels = [];
    for (let x = 0; x < width; x++)
        for (let y = 0; y < height; y++) {
            const at = 4 * (y * width + x);
            if (data[at + 3] > 150 && color.every((c, i) => Math.abs(c - data[at + i]) < 12))
                pixels.push([x, y]);
        }
    return pixels;
}"""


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
    """The pixels, left to right, that the chart's canvas has in one session's colour."""
    return np.array(chart.evaluate(_TRACE, place)).reshape(-1, 2)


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

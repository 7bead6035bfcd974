"""Ways to work a chart, and to read what it drew and says."""

import io
import json

import numpy as np
from PIL import Image

from tests.dashboard.helpers import place_of, run, trace
from tests.support.histories import with_history

NOTHING = "\u2013"


def readout(chart):
    """The steps that a chart names, then its reading for each session."""
    return chart.locator(".where, .reading")


def hover(page, chart, step):
    page.mouse.move(*place_of(chart, step))


def pixel_of(chart, step, label):
    """Where a step and a label of the value axis meet, in a screenshot of the plot."""
    x, _ = place_of(chart, step)
    text = chart.locator(".value-axis").get_by_text(label, exact=True).bounding_box()
    plot = chart.get_by_role("application").bounding_box()
    return np.array([x - plot["x"], text["y"] + text["height"] / 2 - plot["y"]])


def passes_through(chart, step, label):
    return np.linalg.norm(trace(chart) - pixel_of(chart, step, label), axis=1).min() < 2


def pieces(chart):
    """How many separate stretches the line has, from left to right."""
    return 1 + (np.diff(trace(chart)[:, 0]) > 8).sum()


def drag(page, chart, start, end):
    page.mouse.move(*place_of(chart, start))
    page.mouse.down()
    page.mouse.move(*place_of(chart, end), steps=2)
    page.mouse.up()


def channels(chart):
    """The red, green and blue of a screenshot of the plot, each by x and then y."""
    picture = chart.get_by_role("application").screenshot(scale="css")
    return np.asarray(Image.open(io.BytesIO(picture)).convert("RGB")).astype(int).T


def ink(chart):
    """The pixels that have the first session's blue, however faintly."""
    red, _, blue = channels(chart)
    return np.argwhere(blue - red > 30)


def reaches(chart, step, label):
    """Whether the first session's line or band gets to a label of the value axis at a step."""
    return np.linalg.norm(ink(chart) - pixel_of(chart, step, label), axis=1).min() < 3


def shaded_steps(chart, steps):
    """Those of the steps at which the plot has the tint of a value that is not finite."""
    chart.scroll_into_view_if_needed()
    origin = chart.get_by_role("application").bounding_box()["x"]
    columns = [round(place_of(chart, step)[0] - origin) for step in steps]
    red, _, blue = channels(chart)
    is_shaded = (red - blue > 10).mean(axis=1) > 0.5
    return [step for step, column in zip(steps, columns, strict=True) if is_shaded[column]]


def long_run(client, id, losses):
    """As `run`, for more steps than there is time to take. A loss of NaN was not sent."""
    seed = run(client, f"{id}.seed", [])
    checkpoint = with_history(seed.checkpoint(), losses)
    seed.delete()
    return client.restore(checkpoint, id=id)


def report(http, session, value, name=None):
    body = json.dumps({"value": value} | ({"name": name} if name else {}))
    headers = {"Content-Type": "application/json"}
    http.post(f"/v1/sessions/{session.id}/metric", content=body, headers=headers).raise_for_status()

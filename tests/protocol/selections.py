"""Layouts of odd shapes, and gradients' selections from them."""

import numpy as np
from hypothesis import strategies as st

from gradwire.protocol.layout import Layout, Selection

SHAPES = [(), (0,), (0, 3), (1,), (7,), (256,), (300,), (1, 777), (9, 5), (40, 33), (6, 7, 8)]


@st.composite
def selections(draw, sparse=True):
    shapes = draw(st.lists(st.sampled_from(SHAPES), min_size=1, max_size=6))
    dtype = draw(st.sampled_from(["float32", "float64"]))
    layout = Layout({f"t{place}": shape for place, shape in enumerate(shapes)}, dtype)
    left_out = draw(st.sets(st.sampled_from(range(len(shapes))), max_size=len(shapes) - 1))
    tensors, rows = [place for place in range(len(shapes)) if place not in left_out], {}
    for tensor in tensors:
        if sparse and shapes[tensor] and layout.sizes[tensor] and draw(st.booleans()):
            chosen = draw(st.sets(st.integers(0, shapes[tensor][0] - 1), max_size=8))
            rows[tensor] = np.array(sorted(chosen), np.int64)
    return Selection(layout, np.array(tensors, np.int64), rows)


def offsets_of(selection):
    """Where in its layout each packed value lies."""
    places = selection.layout.everything.views(np.arange(selection.layout.size))
    covered = [
        (place[selection.rows[tensor]] if tensor in selection.rows else place).ravel()
        for tensor, place in enumerate(places)
        if tensor in selection.tensors
    ]
    return np.concatenate([np.empty(0, np.int64), *covered])

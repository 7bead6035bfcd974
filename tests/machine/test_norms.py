"""A gradient's norm has the same bits however it was cut into slices or parts."""

import math
import sys
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradwire.protocol.layout import Layout, Packed
from gradwire.protocol.slices import Slice
from gradwire_service.sessions.arrays.norms import Norms, marks_of, norm_of
from tests.protocol.selections import offsets_of, selections

SCALES = {"float32": [1e-30, 1, 1e37], "float64": [1e-100, 1, 1e135, 1e160, 1e307]}


def in_slices(packed, cuts, left_out=None, clip_value=None):
    (whole, values), squares = packed, []
    for span in pairwise(sorted({0, *cuts, whole.layout.size})):
        own = Slice(whole.layout, *span)
        part = Packed(own.narrowed(whole), values[slice(*own.span_in(whole))])
        squares.append(Norms(own, own.narrowed_mask(left_out)).begin(part, clip_value).squares())
    return norm_of(squares)


@given(selections(), st.data())
def test_any_cuts_give_the_bits_of_the_whole(whole, data):
    layout, random = whole.layout, np.random.default_rng(whole.size)
    scales = data.draw(st.lists(st.sampled_from(SCALES[layout.dtype.name]), min_size=1, max_size=3))
    scale = np.repeat(scales, whole.size // len(scales) + 1)[: whole.size]
    packed = Packed(whole, (scale * random.standard_normal(whole.size)).astype(layout.dtype))
    left_out = data.draw(st.sampled_from([None, np.arange(len(layout)) % 2 == 1]))
    clip_value = data.draw(st.sampled_from([None, 0.5]))
    cuts = data.draw(st.sets(st.sampled_from(marks_of(layout).tolist()), max_size=7))

    expected = Norms(layout, left_out).begin(packed, clip_value).finish()
    assert in_slices(packed, cuts, left_out, clip_value) == expected
    in_parts = Norms(layout, left_out).begin(packed, clip_value)
    for arrived in range(0, whole.size, 256):
        in_parts.advance(arrived)
    assert in_parts.finish() == expected

    counted = packed.values.astype(float).clip(-(clip_value or math.inf), clip_value)
    if left_out is not None:
        counted = counted[~left_out.repeat(layout.sizes)[offsets_of(whole)]]
    exact = min(math.hypot(*counted), sys.float_info.max)
    assert expected == pytest.approx(exact, rel=1e-12, abs=0)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("left_out", [None, np.array([False, True])])
def test_a_value_that_is_not_finite_makes_it_infinite_even_if_left_out(value, left_out):
    layout = Layout({"w": (1000,), "buffer": (3,)}, "float64")
    packed = Packed(layout.everything, np.append(np.ones(1002), value))
    assert Norms(layout, left_out).begin(packed).finish() == math.inf
    assert in_slices(packed, marks_of(layout).tolist(), left_out) == math.inf

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradwire.protocol import media
from gradwire.protocol.errors import Invalid
from gradwire.protocol.layout import Layout, Selection

LAYOUT = Layout({f"t{place}": (2,) for place in range(9)}, "float64")


def test_fields_as_headers():
    fields = {"step": 3, "applied": False, "grad_norm": 0.1, "reason": "late: é\r\n"}
    assert media.to_headers(fields) == [
        (b"gradwire-step", b"3"),
        (b"gradwire-applied", b"false"),
        (b"gradwire-grad-norm", b"0.1"),
        (b"gradwire-reason", b"late: %C3%A9%0D%0A"),
    ]


@given(st.integers(0), st.booleans(), st.floats(allow_nan=False), st.text())
def test_fields_survive_headers(step, restarted, lr, reason):
    fields = {"step": step, "restarted": restarted, "lr": lr, "reason": reason, "body": "deltas"}
    headers = {name.decode(): text.decode("ascii") for name, text in media.to_headers(fields)}
    assert media.from_headers({**headers, "content-length": "8"}) == fields


def test_skip_names_places_and_ranges():
    assert media.to_skip(Selection(LAYOUT, np.array([1, 2, 3, 8]))) == "0,4-7"
    assert media.from_skip(LAYOUT, "4-7, 0").tensors.tolist() == [1, 2, 3, 8]


@given(st.sets(st.integers(0, 8)))
def test_any_selection_survives_skip(places):
    selection = Selection(LAYOUT, np.array(sorted(places), np.int64))
    assert media.from_skip(LAYOUT, media.to_skip(selection)).same_as(selection)


@pytest.mark.parametrize("skip", ["9", "3-2", "-1", "0-9", "1,,2", "t1", "٣", "1" * 5000])
def test_skip_outside_the_layout_is_refused(skip):
    with pytest.raises(Invalid, match="from 0 to 8"):
        media.from_skip(LAYOUT, skip)


@given(st.text("0189-, x", min_size=1, max_size=8))
def test_any_skip_leaves_something_out_or_is_refused(skip):
    try:
        assert len(media.from_skip(LAYOUT, skip).tensors) < len(LAYOUT)
    except Invalid as error:
        assert error.detail.startswith("skip: ")

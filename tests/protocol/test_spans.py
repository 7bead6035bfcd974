"""`Spans` against a plain set of positions."""

from hypothesis import given
from hypothesis import strategies as st

from gradwire.protocol.spans import Spans

SPANS = st.tuples(st.integers(0, 24), st.integers(0, 24))


@given(st.lists(SPANS, max_size=8), SPANS)
def test_what_is_missing_is_what_was_never_added(added, asked):
    spans, positions = Spans(), set()
    for span in added:
        spans.add(*span)
        positions |= set(range(*span))
    gaps = spans.missing(*asked)
    assert [p for gap in gaps for p in range(*gap)] == sorted(set(range(*asked)) - positions)
    edges = [edge for gap in gaps for edge in gap]
    assert edges == sorted(set(edges))  # No gap is empty, and no two touch.

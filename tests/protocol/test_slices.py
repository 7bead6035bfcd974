"""However a layout is cut, its slices have each value once, in files and in lossy bodies too."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradwire.protocol import safetensors, slice_files
from gradwire.protocol.codecs import codec_of
from gradwire.protocol.coding import Coding, carried_span
from gradwire.protocol.layout import Layout, Packed, Selection
from gradwire.protocol.slices import Slice
from tests.protocol.codings import receive, send
from tests.protocol.selections import offsets_of, selections


def slices_of(data, layout):
    cuts = data.draw(st.sets(st.integers(0, layout.size), max_size=5))
    return [Slice(layout, *span) for span in pairwise([0, *sorted(cuts), layout.size])]


def test_the_pieces_of_a_slice_that_starts_and_ends_inside_rows():
    own = Slice(Layout({"before": (3,), "w": (5, 2, 2), "after": ()}, "float32"), 5, 20)
    assert own.shapes == [(0,), (1, 2), (3, 4), (1, 1), (0,)]
    assert [own.name_of(place) for place in range(5)] == ["before", "w", "w", "w", "after"]
    assert [piece.first_row for piece in own.pieces[1:4]] == [0, 1, 4]


@given(selections(), st.data())
def test_the_slices_of_a_selection_have_its_values_in_order(whole, data):
    for own in slices_of(data, whole.layout):
        narrowed = own.narrowed(whole)
        assert own.size == own.stop - own.start
        expected = offsets_of(whole)[slice(*own.span_in(whole))]
        assert (offsets_of(narrowed) + own.start).tolist() == expected.tolist()
        assert own.widened(narrowed).tensors.tolist() == whole.tensors.tolist()
        assert own.whole_rows(narrowed).keys() == whole.rows.keys()
        mask = np.isin(np.arange(len(whole.layout)), whole.tensors)
        assert own.widened_mask(own.narrowed_mask(mask)).tolist() == mask.tolist()


@given(selections(), st.data())
def test_slice_files_give_back_the_values_and_the_rows(whole, data):
    values, each_rows = np.arange(whole.size, dtype=whole.layout.dtype), []
    tensors = Selection(whole.layout, whole.tensors)
    for own in slices_of(data, whole.layout):
        packed = Packed(own.narrowed(whole), values[slice(*own.span_in(whole))])
        entries, _ = safetensors.load(b"".join(slice_files.dump(own, packed)))
        loaded = slice_files.load(own, tensors, entries)
        assert loaded.selection.same_as(packed.selection)
        assert loaded.values.tobytes() == packed.values.tobytes()
        each_rows.append(slice_files.rows_in(tensors, entries))
    assert Selection(whole.layout, whole.tensors, slice_files.joined_rows(each_rows)).same_as(whole)


@pytest.mark.parametrize("name", ["bfloat16", "int8", "int4"])
@given(whole=selections(sparse=False), data=st.data())
def test_a_slice_codes_its_blocks_as_the_whole_body_does(name, whole, data):
    layout, codec = whole.layout, codec_of(name)
    masks = st.lists(st.booleans(), min_size=len(layout), max_size=len(layout)).map(np.array)
    exact, random = data.draw(st.none() | masks), np.random.default_rng(whole.size)
    values, error = random.standard_normal((2, whole.size)).astype(layout.dtype)
    expected = send(coding := Coding(codec, whole, exact), values, error)
    for own in slices_of(data, layout):
        part = Coding(codec, own.narrowed(whole), own.narrowed_mask(exact))
        start, stop = own.span_in(whole)
        first, last = carried_span(codec, start, stop, whole.size)
        body = expected.coded[coding.offset(first) : coding.offset(last)]
        assert part.nbytes == len(body)
        if start == stop:
            continue
        assert receive(part, body).tobytes() == expected.rounded[start:stop].tobytes()
        coded, (new_error, rounded) = np.empty_like(body), np.empty((2, stop - start), layout.dtype)
        others = (values + error)[np.r_[first:start, stop:last]]
        part.encode_with_feedback(
            *(values[start:stop], coded),
            error=error[start:stop],
            new_error=new_error,
            rounded=rounded,
            neighbours=others if any(part.seams) else None,
        )
        assert coded.tobytes() == body.tobytes()
        assert new_error.tobytes() == expected.error[start:stop].tobytes()

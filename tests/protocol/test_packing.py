import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradwire.protocol.errors import Invalid
from gradwire.protocol.layout import Layout, Rows
from gradwire.protocol.packing import count_values, pack, pack_table, unpack
from gradwire.protocol.tensor_table import Columns, TensorTable

LAYOUT = Layout({"table": (4, 2), "scale": (), "empty": (0,), "weight": (2, 3)}, "float32")


def rows(indices, values):
    return Rows(np.array(indices), np.array(values))


def test_tensors_lie_end_to_end():
    assert (LAYOUT.offsets.tolist(), LAYOUT.size, LAYOUT.nbytes) == ([0, 8, 9, 9], 15, 60)
    views = LAYOUT.split(np.arange(15))
    assert (views["scale"].tolist(), views["weight"].tolist()) == (8, [[9, 10, 11], [12, 13, 14]])
    names = [LAYOUT.everything.name_at(position) for position in (0, 7, 8, 9, 14)]
    assert names == ["table", "table", "scale", "weight", "weight"]


def test_packs_in_layout_order_and_row_major():
    weight = np.asfortranarray([[1, 2, 3], [4, 5, 6]], ">f8")
    selection, values = pack(LAYOUT, {"weight": weight, "scale": np.array([9])})
    assert (selection.tensors.tolist(), values.dtype) == ([1, 3], np.float32)
    assert values.tolist() == [9, 1, 2, 3, 4, 5, 6]


def test_rows_are_sorted_and_repeats_summed():
    packed = pack(
        LAYOUT, {"table": rows([3, 1, 3], [[1, 2], [3, 4], [10, 20]]), "scale": np.ones(())}
    )
    table = unpack(packed)["table"]
    assert (table.indices.tolist(), table.values.tolist()) == ([1, 3], [[3, 4], [11, 22]])
    assert packed.selection.segments.tolist() == [[0, 2, 0, 2], [0, 6, 2, 2], [1, 8, 4, 1]]


@given(st.lists(st.integers(0, 3), max_size=8), st.booleans())
def test_segments_scatter_rows_where_they_belong(indices, with_weight):
    values = np.arange(2.0 * len(indices)).reshape(-1, 2)
    tensors = {"table": Rows(np.array(indices), values)}
    expected = np.zeros(LAYOUT.size)
    np.add.at(LAYOUT.split(expected)["table"], np.array(indices, int), values)
    if with_weight:
        tensors["weight"] = expected[9:] = np.arange(6.0)
    selection, packed = pack(LAYOUT, tensors)
    scattered = np.zeros(LAYOUT.size)
    for _, offset, start, length in selection.segments:
        scattered[offset : offset + length] = packed[start : start + length]
    assert np.array_equal(scattered, expected)


def test_selections_are_the_same_only_with_the_same_rows():
    first, again, other = (pack(LAYOUT, {"table": rows([i], [1, 1])}).selection for i in (0, 0, 1))
    assert first.same_as(again)
    assert not first.same_as(other)
    assert not first.same_as(pack(LAYOUT, {"table": np.ones(8)}).selection)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"wieght": np.ones(6)}, "no tensor 'wieght'; did you mean 'weight'"),
        ({"weight": np.ones((3, 2))}, "transposed"),
        ({"weight": np.ones(3)}, r"shape \[3\], not \[2, 3\]"),
        ({"weight": np.ones((1, 6))}, r"shape \[1, 6\]"),
        ({"weight": np.ones(6, complex)}, "complex128 values"),
        ({"weight": np.ones(6, bool)}, "bool values"),
        ({"scale": rows([0], [1])}, "scalar and has no rows"),
        ({"table": rows([0.5], [[1, 1]])}, "whole numbers"),
        ({"table": rows([4], [[1, 1]])}, "no row 4"),
        ({"table": rows([-1], [[1, 1]])}, "no row -1"),
        ({"table": rows([0, 1], [[1, 1]])}, r"not \[2, 2\]"),
    ],
)
def test_refuses(tensors, message):
    with pytest.raises(Invalid, match=message):
        pack(LAYOUT, tensors)


def table_of(tensors, padding=0):
    """The tensors end to end in their own order, and so not aligned."""
    arrays = list(tensors.values())
    starts = np.cumsum([padding] + [array.nbytes for array in arrays]).tolist()[:-1]
    data = np.frombuffer(bytes(padding) + b"".join(array.tobytes() for array in arrays), np.uint8)
    columns = Columns(list(tensors), [a.dtype for a in arrays], [a.shape for a in arrays], starts)
    return TensorTable(columns, data)


@given(st.integers(0, 2**32), st.sampled_from([3, 30]), st.booleans(), st.booleans(), st.booleans())
def test_a_table_packs_as_its_tensors_would_one_by_one(seed, side, shuffles, skips, mixes):
    random = np.random.default_rng(seed)
    shapes = {f"t{n}": tuple(random.integers(0, side, n % 3).tolist()) for n in range(60)}
    layout, tensors = Layout(shapes, "float32"), {}
    for name in random.permutation(layout.names).tolist() if shuffles else layout.names:
        dtype = random.choice(["f2", "f4", "f8", "i1", ml_dtypes.bfloat16]) if mixes else "f8"
        array = np.asarray(random.normal(size=shapes[name]) * 9).astype(dtype)
        if not (skips and random.random() < 0.2):
            tensors[name] = array.reshape(-1) if random.random() < 0.1 else array
    expected = pack(layout, tensors)
    packed = pack_table(layout, table_of(tensors, seed % 8), layout.dtype)
    assert packed.selection.same_as(expected.selection)
    assert packed.values.tobytes() == expected.values.tobytes()
    assert count_values(table_of(tensors)) == count_values(tensors) == expected.values.size


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"t4O": np.ones((2, 3))}, "no tensor 't4O'"),
        ({"t7": np.ones((3, 2))}, "'t7' has shape .* transposed"),
        ({"t7": np.ones((2, 3), bool)}, "'t7' holds bool"),
    ],
)
def test_a_long_table_is_refused_by_name(change, cause):
    tensors = {f"t{n}": np.ones((2, 3)) for n in range(50)}
    with pytest.raises(Invalid, match=cause):
        pack(Layout(dict.fromkeys(tensors, (2, 3)), "float32"), table_of(tensors | change))

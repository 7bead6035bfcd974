import json

import ml_dtypes
import numpy as np
import pytest
import safetensors as library
import safetensors.numpy as library_numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy

from gradwire.protocol import safetensors, safetensors_header
from gradwire.protocol.errors import Refused
from gradwire.protocol.layout import Rows
from gradwire.protocol.recent import Recent

ONE_TWO = b"\x00\x00\x80\x3f\x00\x00\x00\x40"
DTYPES = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?"]

tensor_sets = st.dictionaries(
    st.text(max_size=6),
    st_numpy.arrays(st.sampled_from(DTYPES), st_numpy.array_shapes(min_dims=0, min_side=0)),
    max_size=4,
)


def file_of(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(dtype="F32", shape=(2,), offsets=(0, 8)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def dumped(tensors, metadata=None):
    return b"".join(safetensors.dump(tensors, metadata))


def contents(tensors):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in tensors.items()}


def test_writes_these_bytes():
    assert dumped({"w": np.array([1, 2], np.float32)}) == (
        b'\x38\0\0\0\0\0\0\0{"w":{"dtype":"F32","shape":[2],"data_offsets":[0,8]}}  ' + ONE_TWO
    )


def test_reads_unaligned_data_and_metadata_without_copying():
    header = {"__metadata__": {"k": "v"}, "b": entry("U8", [1], [0, 1]), "w": entry(offsets=[1, 9])}
    file = file_of(header, b"\x07" + ONE_TWO)
    tensors, metadata = safetensors.load(file)
    assert {name: array.tolist() for name, array in tensors.items()} == {"b": [7], "w": [1, 2]}
    assert metadata == {"k": "v"}
    assert np.shares_memory(tensors["w"], np.frombuffer(file, np.uint8))


@given(tensor_sets)
def test_the_library_reads_our_files(tensors):
    assert contents(library_numpy.load(dumped(tensors))) == contents(tensors)


@given(tensor_sets)
def test_we_read_the_librarys_files(tensors):
    loaded, metadata = safetensors.load(library_numpy.save(tensors, {"é": "ü"}))
    assert (contents(loaded), metadata) == (contents(tensors), {"é": "ü"})


@pytest.mark.parametrize(
    "rearrange", [np.transpose, lambda a: a[::-1, ::2], lambda a: a.astype(">f8")]
)
def test_memory_order_does_not_scramble_values(rearrange):
    array = rearrange(np.arange(12.0).reshape(3, 4))
    assert library_numpy.load(dumped({"w": array}))["w"].tolist() == array.tolist()


def test_bfloat16():
    file = dumped({"w": np.array([1, -2], ml_dtypes.bfloat16)})
    [(_, seen)] = library.deserialize(file)
    assert (seen["dtype"], bytes(seen["data"])) == ("BF16", b"\x80\x3f\x00\xc0")
    assert safetensors.load(file)[0]["w"].astype(float).tolist() == [1, -2]


def test_rows_travel_as_two_entries():
    arrays, _ = safetensors.load(dumped({"w": Rows(np.array([3]), np.ones((1, 2)))}))
    assert arrays.keys() == {"w", "__indices__.w"}
    [(name, rows)] = safetensors.with_rows(arrays).items()
    assert (name, rows.indices.tolist(), rows.values.tolist()) == ("w", [3], [[1, 1]])


@pytest.mark.parametrize(
    "names", [["__indices__.w"], ["__indices__.__indices__.w", "__indices__.w", "w"]]
)
def test_indices_need_their_rows(names):
    with pytest.raises(Refused, match="without its rows"):
        safetensors.with_rows({name: np.zeros(1, int) for name in names})


REFUSALS = {
    "empty": (b"", "truncated"),
    "header past the end": (b"\xff" * 8 + b"{}", "truncated"),
    "not JSON": (file_of(b"{nope"), "not JSON"),
    "not UTF-8": (file_of(b'{"\xff":1}'), "not JSON"),
    "nested too deep": (file_of(b"[" * 200_000), "not JSON"),
    "not an object": (file_of([]), "not a JSON object"),
    "repeated name": (file_of(b'{"w":1,"w":2}'), "same name twice"),
    "metadata not text": (file_of({"__metadata__": {"k": 1}}), "text to text"),
    "entry not an object": (file_of({"w": 1}), "needs a dtype"),
    "negative side": (file_of({"w": entry(shape=[-2, -1])}, ONE_TWO), "needs a dtype"),
    "boolean side": (file_of({"w": entry(shape=[True, 2])}, ONE_TWO), "needs a dtype"),
    "too many dimensions": (file_of({"w": entry(shape=[2] + [1] * 40)}, ONE_TWO), "needs a dtype"),
    "unknown dtype": (file_of({"w": entry("C64", [1])}, ONE_TWO), "unknown dtype 'C64'"),
    "shape against offsets": (file_of({"w": entry(shape=[3])}, ONE_TWO), "do not fit"),
    "overlap": (file_of({"a": entry(), "b": entry()}, ONE_TWO), "overlap"),
    "gap": (file_of({"w": entry(offsets=[8, 16])}, ONE_TWO * 2), "gap"),
    "data cut short": (file_of({"w": entry()}, ONE_TWO[:-1]), "truncated.*8 bytes of data, not 7"),
    "data left over": (file_of({"w": entry()}, ONE_TWO + b"\0"), "too long"),
    "empty but vast": (
        file_of({"w": entry(shape=[0, 2**61, 2**61], offsets=[0, 0])}),
        "not a valid",
    ),
}


@pytest.mark.parametrize(("file", "cause"), REFUSALS.values(), ids=REFUSALS)
def test_refuses(file, cause):
    with pytest.raises(Refused, match=cause):
        safetensors.load(file)


def assert_read_whole_or_refused(file):
    try:
        tensors, _ = safetensors.load(file)
    except Refused as error:
        assert "not a valid safetensors file" in error.detail
    else:
        data_size = len(file) - 8 - safetensors.header_size(file)
        assert sum(array.nbytes for array in tensors.values()) == data_size


@given(tensor_sets, st.data())
def test_damaged_files_are_read_whole_or_refused(tensors, data):
    file = dumped(tensors)
    start = data.draw(st.integers(0, len(file)))
    stop = start + data.draw(st.integers(0, 3))
    assert_read_whole_or_refused(file[:start] + data.draw(st.binary(max_size=3)) + file[stop:])


anything = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 8) | st.floats() | st.sampled_from(["F32", "U8"]),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)


@given(anything, anything, anything, anything, st.binary(max_size=8))
def test_any_header_is_read_whole_or_refused(dtype, shape, offsets, metadata, data):
    assert_read_whole_or_refused(file_of({"w": entry(dtype, shape, offsets)}, data))
    assert_read_whole_or_refused(file_of({"__metadata__": metadata}, data))


def read_both_ways(text):
    """What the reader of usual headers gives, and what the reader of any header gives."""
    usual = safetensors_header._read_usual(text)
    try:
        return usual, safetensors_header._read_any(text)
    except Refused:
        return usual, None


@pytest.mark.parametrize("metadata", [None, {"k": 'a "b"'}])
def test_what_the_common_writers_write_counts_as_usual(metadata):
    tensors = {"é\\": np.ones((2, 3), "f4"), "": np.ones((), "f8"), "b.0": np.ones((0, 2), "i1")}
    ours = dumped(tensors, metadata)
    spaced = file_of(json.loads(ours[8 : 8 + safetensors.header_size(ours)]))
    for file in ours, spaced, library_numpy.save(tensors, metadata):
        usual, general = read_both_ways(file[8 : 8 + safetensors.header_size(file)])
        assert usual == general
        assert sorted(usual.columns.names) == sorted(tensors)


fragments = st.sampled_from(
    [
        *'{}[]",:\\ 019\n\0é',
        *('\\"', '","', '"a"', "\\u0061", "__metadata__", '"__metadata__":{"k":"v"},', "F64"),
        '"a":{"dtype":"U8","shape":[0],"data_offsets":[0,0]},',
    ]
)


@settings(max_examples=1000)
@given(st.sampled_from([None, {"k": "v"}]), st.lists(fragments, max_size=2), st.data())
def test_the_two_readers_never_disagree(metadata, inserted, data):
    file = dumped(
        {"a": np.ones(2, "f4"), "b": np.ones((1, 0), "f4"), "": np.ones(3, "u1")}, metadata
    )
    text = file[8 : 8 + safetensors.header_size(file)]
    start = data.draw(st.integers(0, len(text)))
    text = text[:start] + "".join(inserted).encode() + text[start + data.draw(st.integers(0, 2)) :]
    usual, general = read_both_ways(text)
    assert usual in (None, general)


@pytest.mark.parametrize("metadata", [None, {"k": "v"}])
def test_a_remembered_header_shares_nothing_and_skips_no_check(metadata):
    file = dumped({"w": np.ones(2, "f4")}, metadata)
    tensors, notes = safetensors.load(file)
    tensors.clear()
    notes["k"] = "changed"
    tensors, notes = safetensors.load(file[:-8] + ONE_TWO)
    assert (tensors["w"].tolist(), notes) == ([1, 2], metadata or {})
    with pytest.raises(Refused, match="truncated"):
        safetensors.load(file[:-1])


def test_files_that_differ_in_one_fact_do_not_share_a_header():
    ones = np.ones(4, "f4")
    for tensors in {"w": ones}, {"v": ones}, {"w": ones.reshape(2, 2)}, {"w": ones.view("i4")}:
        assert contents(library_numpy.load(dumped(tensors))) == contents(tensors)


def test_large_arrays_are_written_without_a_copy():
    tensors = {"a": np.ones(2), "large": np.arange(1000.0), "b": np.eye(3).T, "c": np.float64(3)}
    pieces = safetensors.dump(tensors)
    assert any(np.shares_memory(piece, tensors["large"]) for piece in pieces)
    assert contents(library_numpy.load(b"".join(pieces))) == contents(tensors)


def test_a_cache_keeps_to_its_count_and_its_bytes():
    recent = Recent(most=3, most_bytes=10)

    def after(key, nbytes):
        recent.put(key, key, nbytes)
        return "".join(filter(None, map(recent.get, "abcdef")))

    held = [after(*pair) for pair in zip("abcdef", [1, 1, 1, 1, 9, 11], strict=True)]
    assert held == ["a", "ab", "abc", "bcd", "de", "de"]

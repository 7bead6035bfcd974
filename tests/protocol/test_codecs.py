import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy

import gradwire
from gradwire.protocol.codecs import BLOCK, CODECS, BlockCodec

BLOCK_CODECS = {name: codec for name, codec in CODECS.items() if isinstance(codec, BlockCodec)}
each_codec = pytest.mark.parametrize("codec", BLOCK_CODECS.values(), ids=BLOCK_CODECS)
vectors = st_numpy.arrays(
    np.float32, st.integers(1, 3 * BLOCK), elements=st.floats(-(2.0**100), 2.0**100, width=32)
)


@pytest.fixture(autouse=True, scope="module")
def loaded_kernels():
    """Hypothesis would count the time to compile against its first example."""
    for codec in BLOCK_CODECS.values():
        codec.load()


def encoded(codec, values, dtype=np.float32):
    coded = np.empty(codec.nbytes(len(values)), np.uint8)
    codec.encode(np.asarray(values, dtype), coded)
    return coded.tobytes()


def rounded_and_error(codec, values):
    _, rounded, error = with_feedback(codec, values, None)
    return rounded, error


def with_feedback(codec, values, error, rounded=None):
    coded, new_error = np.empty(codec.nbytes(len(values)), np.uint8), np.empty_like(values)
    rounded = np.empty_like(values) if rounded is None else rounded
    codec.encode_with_feedback(values, coded, error=error, new_error=new_error, rounded=rounded)
    return coded.tobytes(), rounded, new_error


def test_a_new_file_in_the_folder_is_a_new_codec(tmp_path):
    shutil.copytree(Path(gradwire.__file__).parent, tmp_path / "gradwire")
    folder = tmp_path / "gradwire/protocol/codecs"
    (folder / "zebra.py").write_text((folder / "int8.py").read_text().replace('"int8"', '"aaa"'))
    script = "from gradwire.protocol.codecs import CODECS; print(*CODECS)"
    names = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert names.split() == ["aaa", *CODECS]


def test_bfloat16_rounds_ties_to_even():
    values = [1, -2, 1 + 2**-8, 1 + 3 * 2**-8]
    assert encoded(CODECS["bfloat16"], values) == b"\x80\x3f\x00\xc0\x80\x3f\x82\x3f"


def test_int8_is_a_scale_and_a_padded_block():
    assert encoded(CODECS["int8"], [254, -2, 6.9]) == b"\0\0\0\x40" + b"\x7f\xff\x03" + bytes(253)


def test_int8_reads_each_block_with_its_own_scale():
    coded = b"\0\0\0\x40" + b"\x01" * 256 + b"\0\0\0\x3f" + b"\xfd" + bytes(255)
    values = np.empty(257)
    CODECS["int8"].decode(np.frombuffer(coded, np.uint8), values)
    assert values.tolist() == [2] * 256 + [-1.5]


@each_codec
@given(values=vectors)
def test_rounding_loses_nothing_and_little_is_left_over(codec, values):
    rounded, error = rounded_and_error(codec, values)
    assert np.array_equal(rounded + error, values)
    steps = 13.9 if codec.name == "int4" else 250
    assert np.abs(error).max() <= np.abs(values).max() / steps + 1e-37


@each_codec
@given(values=vectors)
def test_a_body_can_be_coded_a_block_at_a_time(codec, values):
    blocks = [values[start : start + BLOCK] for start in range(0, len(values), BLOCK)]
    assert b"".join(encoded(codec, block) for block in blocks) == encoded(codec, values)


@each_codec
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_stays_so(codec, bad):
    rounded, _ = rounded_and_error(codec, np.array([1, bad, 2], np.float32))
    assert not np.isfinite(rounded[1])


@each_codec
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [0, 1, 256 * BLOCK, 600 * BLOCK + 7])
def test_feedback_codes_the_sum_at_any_length(codec, dtype, size):
    values, error = np.random.default_rng(0).normal(size=(2, size)).astype(dtype)
    exact = values + error
    coded, rounded, new_error = with_feedback(codec, values, error)
    blocks = [exact[start : start + BLOCK] for start in range(0, size, BLOCK)]
    assert coded == encoded(codec, exact, dtype)
    assert coded == b"".join(encoded(codec, block, dtype) for block in blocks)
    decoded = np.empty_like(values)
    codec.decode(np.frombuffer(coded, np.uint8), decoded)
    assert np.array_equal(rounded, decoded)
    assert np.array_equal(new_error, exact - decoded)
    assert np.array_equal(values + error, exact)

    assert with_feedback(codec, values, error, rounded=values)[0] == coded
    assert np.array_equal(values, decoded)


@each_codec
def test_no_error_is_an_error_of_zero(codec):
    values = np.array([-0.0, 0.1, 3], np.float32)
    assert with_feedback(codec, values, None)[0] == encoded(codec, values + 0)


@given(st.binary(min_size=260, max_size=260))
def test_any_int8_block_decodes_to_byte_times_scale(coded):
    values = np.empty(BLOCK, np.float32)
    CODECS["int8"].decode(np.frombuffer(coded, np.uint8), values)
    with np.errstate(all="ignore"):
        expected = np.frombuffer(coded[4:], np.int8) * np.frombuffer(coded[:4], "<f4")
    assert np.array_equal(values, expected, equal_nan=True)

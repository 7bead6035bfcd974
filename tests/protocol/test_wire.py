import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy

from gradwire.protocol.wire import BLOCK, WIRES

each_wire = pytest.mark.parametrize("wire", WIRES.values(), ids=WIRES)
vectors = st_numpy.arrays(
    np.float32, st.integers(1, 3 * BLOCK), elements=st.floats(-(2.0**100), 2.0**100, width=32)
)


def encoded(wire, values):
    coded = np.empty(wire.nbytes(len(values)), np.uint8)
    wire.encode(np.asarray(values, np.float32), coded)
    return coded.tobytes()


def rounded_and_error(wire, values):
    error, rounded = values.copy(), np.empty_like(values)
    wire.round(error, np.empty(wire.nbytes(len(values)), np.uint8), rounded)
    return rounded, error


def test_bfloat16_rounds_ties_to_even():
    values = [1, -2, 1 + 2**-8, 1 + 3 * 2**-8]
    assert encoded(WIRES["bfloat16"], values) == b"\x80\x3f\x00\xc0\x80\x3f\x82\x3f"


def test_int8_is_a_scale_and_a_padded_block():
    assert encoded(WIRES["int8"], [254, -2, 6.9]) == b"\0\0\0\x40" + b"\x7f\xff\x03" + bytes(253)


def test_int8_reads_each_block_with_its_own_scale():
    coded = b"\0\0\0\x40" + b"\x01" * 256 + b"\0\0\0\x3f" + b"\xfd" + bytes(255)
    values = np.empty(257)
    WIRES["int8"].decode(np.frombuffer(coded, np.uint8), values)
    assert values.tolist() == [2] * 256 + [-1.5]


@each_wire
@given(values=vectors)
def test_rounding_loses_nothing_and_little_is_left_over(wire, values):
    rounded, error = rounded_and_error(wire, values)
    assert np.array_equal(rounded + error, values)
    assert np.abs(error).max() <= np.abs(values).max() / 250 + 1e-37


@each_wire
@given(values=vectors)
def test_a_body_can_be_coded_a_block_at_a_time(wire, values):
    blocks = [values[start : start + BLOCK] for start in range(0, len(values), BLOCK)]
    assert b"".join(encoded(wire, block) for block in blocks) == encoded(wire, values)


@each_wire
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_stays_so(wire, bad):
    rounded, _ = rounded_and_error(wire, np.array([1, bad, 2], np.float32))
    assert not np.isfinite(rounded[1])


@given(st.binary(min_size=260, max_size=260))
def test_any_int8_block_decodes_to_byte_times_scale(coded):
    values = np.empty(BLOCK, np.float32)
    WIRES["int8"].decode(np.frombuffer(coded, np.uint8), values)
    with np.errstate(all="ignore"):
        expected = np.frombuffer(coded[4:], np.int8) * np.frombuffer(coded[:4], "<f4")
    assert np.array_equal(values, expected, equal_nan=True)

"""What `low_rank` and `top_k` keep of a tensor."""

import tracemalloc

import numpy as np
import pytest

from gradwire.protocol.codecs import codec_of
from gradwire.protocol.coding import Coding
from gradwire.protocol.layout import Layout
from tests.protocol.codings import coding_of, receive, send_tensor


def with_strengths(rows, columns, strengths):
    random = np.random.default_rng(0)
    left, right = (np.linalg.qr(random.normal(size=(n, len(strengths)))).Q for n in (rows, columns))
    return left * strengths @ right.T


def test_low_rank_in_literal_bytes():
    scales = bytes.fromhex("803f 0040" + "803f 003f 80bf")  # 1 and 2, then 1, 0.5 and -1.
    levels = np.array([[1, 2], [0, -1], [3, 4], [-128, 0], [0, 127]], np.int8).tobytes()
    decoded = receive(coding_of("low_rank;rank=2", {"w": (2, 3)}), scales + levels)
    assert decoded.tolist() == [11, -64, -254, -8, 0, 254]


def test_low_rank_adds_exactly_at_the_highest_rank():
    levels = np.random.default_rng(0).integers(120, 128, (2048, 1024), np.int8)
    coded = b"\x80\x3f" * 2048 + levels.tobytes()
    decoded = receive(coding_of("low_rank;rank=1024", {"w": (1024, 1024)}), coded)
    expected = levels[:3].astype(int) @ levels[1024:].astype(int).T
    assert decoded[: 3 * 1024].tolist() == expected.ravel().tolist()


@pytest.mark.parametrize("shape", [(200, 90), (90, 200), (10, 300), (300, 10)])
def test_low_rank_comes_close_to_the_best_matrix_of_its_rank(shape):
    strengths = 1 / np.arange(1, min(shape) + 1) ** 0.5
    error = send_tensor("low_rank;rank=4", with_strengths(*shape, strengths)).error
    assert np.linalg.norm(error) == pytest.approx(np.linalg.norm(strengths[4:]), rel=0.005)


@pytest.mark.parametrize("shape", [(100, 60), (3, 60), (20, 60)])
def test_a_matrix_of_lower_rank_loses_only_the_rounding_of_its_factors(shape):
    matrix = with_strengths(*shape, [5, 0.5])
    assert np.linalg.norm(send_tensor("low_rank", matrix).error) < 0.01 * np.linalg.norm(matrix)


def test_low_rank_gives_the_same_bytes_for_a_resend():
    matrix = np.random.default_rng(0).normal(size=(80, 70))
    assert np.array_equal(*(send_tensor("low_rank", matrix).coded for _ in range(2)))


def test_low_rank_never_sends_a_subnormal():
    matrix = np.random.default_rng(0).normal(size=(40, 50)) * 1e-38
    magnitudes = abs(send_tensor("low_rank", matrix).rounded)
    assert magnitudes[magnitudes > 0].min() >= np.finfo(np.float32).smallest_normal


@pytest.mark.parametrize(
    ("codec", "shape", "nbytes"),
    [
        ("low_rank", (512, 512), 1024 * 18),
        ("low_rank", (64, 3, 3, 3), 91 * 18),
        ("low_rank", (500,), 2000),
        ("low_rank", (2, 2), 16),
        ("top_k", (1,), 4),
        ("top_k", (49,), 4),
        ("top_k", (65536,), 1310 * 4),
        ("top_k", (65537,), 1310 * 6),
        ("top_k;fraction=1", (10,), 40),
    ],
)
def test_a_tensor_is_coded_only_if_that_is_smaller(codec, shape, nbytes):
    tensor = np.random.default_rng(0).normal(size=shape)
    sent = send_tensor(codec, tensor)
    assert len(sent.coded) == nbytes
    assert sent.error.any() == (nbytes < 4 * tensor.size)


def test_top_k_in_literal_bytes_prefers_the_lower_index_among_equals():
    sent = send_tensor("top_k;fraction=0.5", [1, -2, 2, 0, 2, 3.01])
    assert sent.coded.tobytes().hex(" ", 2) == "0100 0200 0500 00c0 0040 4040"
    assert sent.rounded.tolist() == [0, -2, 2, 0, 0, 3]


@pytest.mark.parametrize("size", [65536, 65537])
def test_top_k_reaches_the_last_value_of_a_large_tensor(size):
    rounded = send_tensor("top_k", np.arange(size)).rounded
    assert np.flatnonzero(rounded).tolist() == list(range(size - 1310, size))


@pytest.mark.parametrize("indices", [(1, 8), (2, 1), (1, 1)])
def test_top_k_indices_out_of_range_or_order_spoil_only_their_tensor(indices):
    coding = coding_of("top_k;fraction=0.25", {"bad": (8,), "good": (8,)})
    coded = np.array([*indices, 0x3F80, 0x3F80, 0, 7, 0x3F80, 0x4000], "<u2").tobytes()
    bad, good = receive(coding, coded).reshape(2, 8)
    assert np.isnan(bad).all()
    assert good.tolist() == [1, 0, 0, 0, 0, 0, 0, 2]


def test_bodies_with_ever_new_exact_tensors_leave_nothing_behind():
    selection = Layout({f"w{n}": (8, 8) for n in range(500)}, "float32").everything
    tracemalloc.start()
    try:
        for mask in np.eye(500, dtype=bool)[:100]:
            assert Coding(codec_of("top_k"), selection, mask).nbytes == 499 * 4 + 256
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 600_000  # The masks take 250 kB, and each form about 10 kB.

"""What every codec promises once bound to tensors, against a decoder written from the docs."""

from itertools import pairwise

import numpy as np
import pytest

from gradwire.protocol.codecs import BLOCK, CODECS, codec_of
from gradwire.protocol.coding import Coding
from gradwire.protocol.layout import Layout, Selection
from tests.protocol.codings import coding_of, receive, send
from tests.service.wires import decode_body, encode_body

DOCUMENTED = ["bfloat16", "int8", "int4", "low_rank;rank=3", "top_k;fraction=0.1"]
DIVISIBLE = [name for name, codec in CODECS.items() if codec.is_divisible]
SHAPES = {"a": (40, 50), "mean": (5,), "b": (9, 8, 7), "c": (40, 50), "none": (0, 3), "var": (300,)}
SOME_SHAPES = [(), (1,), (0, 4), (7,), (256,), (700,), (1, 9), (9, 1), (5, 5), (31, 4, 3), (20, 33)]

each_codec = pytest.mark.parametrize("codec", CODECS)
each_dtype = pytest.mark.parametrize("dtype", ["float32", "float64"])
exact_or_not = pytest.mark.parametrize("exact", [None, ("mean", "var")], ids=["lossy", "exact"])


def random_case(seed):
    random = np.random.default_rng(seed)
    picks = random.integers(len(SOME_SHAPES), size=random.integers(1, 15))
    shapes = {f"t{place}": SOME_SHAPES[pick] for place, pick in enumerate(picks)}
    exact = [name for name in shapes if random.random() < seed % 3 / 4]
    return random, shapes, exact


def flat(tensors):
    return np.concatenate([tensor.ravel() for tensor in tensors.values()])


def normal(coding, seed=0):
    values = np.random.default_rng(seed).normal(size=coding.selection.size)
    return values.astype(coding.selection.layout.dtype)


@pytest.mark.parametrize("label", DOCUMENTED)
@each_dtype
def test_bodies_are_as_the_docs_say(label, dtype):
    for seed in range(60):
        _, shapes, exact = random_case(seed)
        coding = coding_of(label, shapes, dtype, exact)
        values, error = normal(coding, seed), normal(coding, seed + 1) / 8
        sent = send(coding, values, error)
        expected = flat(decode_body(sent.coded.tobytes(), shapes, label, dtype, exact))
        assert sent.rounded.tobytes() == receive(coding, sent.coded).tobytes() == expected.tobytes()
        assert np.array_equal(sent.error, values + error - expected)

        theirs = encode_body(coding.selection.layout.split(values + error), label, dtype, exact)
        decoded = flat(decode_body(theirs, shapes, label, dtype, exact))
        assert receive(coding, theirs).tobytes() == decoded.tobytes()
        their_error = values + error - decoded
        assert np.linalg.norm(sent.error) <= 1.05 * np.linalg.norm(their_error) + 0.05


@pytest.mark.parametrize("label", DOCUMENTED)
def test_any_bytes_decode_as_the_docs_say(label):
    for seed in range(40):
        random, shapes, exact = random_case(seed)
        coding = coding_of(label, shapes, "float32", exact)
        coded = random.bytes(coding.nbytes)
        expected = flat(decode_body(coded, shapes, label, "float32", exact))
        assert np.array_equal(receive(coding, coded), expected, equal_nan=True)


@each_codec
@each_dtype
@exact_or_not
def test_any_bytes_decode_quietly_and_within_bounds(codec, dtype, exact):
    coding, random = coding_of(codec, SHAPES, dtype, exact), np.random.default_rng(0)
    for coded in [b"\xff" * coding.nbytes, *(random.bytes(coding.nbytes) for _ in range(20))]:
        guarded = np.full(coding.selection.size + 2 * BLOCK, 5, dtype)
        coding.decode(np.frombuffer(coded, np.uint8), guarded[BLOCK:-BLOCK])
        assert {*guarded[:BLOCK], *guarded[-BLOCK:]} == {5}


@each_codec
@each_dtype
@exact_or_not
def test_zero_bytes_and_zeros_both_decode_as_zeros(codec, dtype, exact):
    coding = coding_of(codec, SHAPES, dtype, exact)
    zeros = np.zeros(coding.selection.size, dtype)
    assert receive(coding, bytes(coding.nbytes)).tobytes() == zeros.tobytes()
    assert not receive(coding, send(coding, zeros).coded).any()


@each_codec
@each_dtype
@exact_or_not
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_stays_so_and_spares_other_tensors(codec, dtype, exact, bad):
    coding = coding_of(codec, SHAPES, dtype, exact)
    values, places = normal(coding), [*range(0, 1000, 3), 2002, -1]
    values[places] = bad
    sent = send(coding, values)
    for decoded in sent.rounded, receive(coding, sent.coded):
        assert not np.isfinite(decoded[places]).any()
        assert np.isfinite(decoded[2560:4352]).all()


@each_codec
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_size_of_the_values_does_not_matter(codec, scale):
    coding = coding_of(codec, SHAPES)
    errors = [
        send(coding, normal(coding) * np.float32(s)).error / np.float32(s) for s in (1, scale)
    ]
    assert np.linalg.norm(errors[1]) == pytest.approx(np.linalg.norm(errors[0]), rel=0.1)


@each_codec
def test_a_float64_past_the_range_of_float32_is_not_finite(codec):
    coding = coding_of(codec, {"w": (40, 50)}, "float64")
    assert not np.isfinite(send(coding, np.full(2000, 1e39)).rounded).any()


@each_codec
@each_dtype
def test_exact_tensors_lose_nothing_while_the_rest_is_lossy(codec, dtype):
    coding = coding_of(codec, SHAPES, dtype, ["mean", "var"])
    split, values = coding.selection.layout.split, normal(coding)
    sent = send(coding, values)
    for name in "mean", "var":
        assert np.array_equal(split(receive(coding, sent.coded))[name], split(values)[name])
        assert not split(sent.error)[name].any()
    assert split(sent.error)["a"].any()
    assert coding.nbytes < 0.7 * values.nbytes


@each_codec
def test_exact_is_a_mask_over_the_layout_and_not_the_selection(codec):
    layout = Layout({"skipped": (9,), "a": (64, 64), "b": (64, 64)}, "float32")
    selection = Selection(layout, np.array([1, 2]))
    coding = Coding(CODECS[codec], selection, np.array([False, True, False]))
    errors = send(coding, normal(coding)).error.reshape(2, -1)
    assert errors.any(axis=1).tolist() == [False, True]


@each_codec
def test_one_selection_can_be_coded_with_and_without_exact_tensors(codec):
    selection = Layout({"w": (64, 64)}, "float32").everything
    masks = [None, np.array([True]), np.array([False])]
    lossy, plain, lossy_again = (Coding(CODECS[codec], selection, mask).nbytes for mask in masks)
    assert lossy == lossy_again < plain == 4 * 64 * 64


@each_codec
@each_dtype
@exact_or_not
def test_outputs_may_be_inputs_and_the_error_a_broadcast(codec, dtype, exact):
    coding = coding_of(codec, SHAPES, dtype, exact)
    values = normal(coding)
    error = np.full_like(values, 0.25)
    expected = send(coding, values, error)
    shared = np.broadcast_to(error[0], values.shape)
    assert all(map(np.array_equal, send(coding, values, shared), expected))

    coded = np.empty(coding.nbytes + 1, np.uint8)[1:]  # A body need not be aligned.
    coding.encode_with_feedback(values, coded, error=error, new_error=error, rounded=values)
    assert all(map(np.array_equal, (coded, values, error), expected))


@each_codec
@exact_or_not
def test_feedback_sends_in_the_end_what_one_step_leaves_out(codec, exact):
    coding = coding_of(codec, SHAPES, "float64", exact)
    values, error, total = normal(coding), None, 0
    for _ in range(300):
        _, rounded, error = send(coding, values, error)
        total += rounded
    assert total + error == pytest.approx(300 * values, abs=1e-9)
    assert np.linalg.norm(error) < np.linalg.norm(300 * send(coding, values).error) / 5


@pytest.mark.parametrize("codec", DIVISIBLE)
@each_dtype
@pytest.mark.parametrize("seed", range(6))
def test_spans_make_up_the_whole(codec, dtype, seed):
    random, shapes, exact = random_case(seed)
    # One tensor is longer than the windows in which blocks among exact ones are coded.
    shapes = shapes | {"long": (600_000,), "tail": (3,)}
    coding = coding_of(codec, shapes, dtype, [*exact, "tail"] if seed else None)
    values, error, size = normal(coding), normal(coding, 1), coding.selection.size
    whole = send(coding, values, error)
    cuts = {0, size, *(BLOCK * random.integers(12, size=5)), BLOCK * random.integers(size // BLOCK)}
    for start, stop in pairwise(sorted(cuts)):
        span, expected = slice(start, stop), whole.coded[coding.offset(start) : coding.offset(stop)]
        coded, (new_error, rounded, decoded) = expected + 1, np.empty((3, stop - start), dtype)
        coding.encode_with_feedback(
            values[span], coded, start, error=error[span], new_error=new_error, rounded=rounded
        )
        coding.decode(coded, decoded, start)
        assert np.array_equal(coded, expected)
        assert np.array_equal(new_error, whole.error[span])
        assert rounded.tobytes() == decoded.tobytes() == whole.rounded[span].tobytes()


@pytest.mark.parametrize("codec", sorted(CODECS.keys() - DIVISIBLE))
def test_an_indivisible_body_is_only_coded_whole(codec):
    coding = coding_of(codec, SHAPES)
    assert (coding.offset(0), coding.offset(coding.selection.size)) == (0, coding.nbytes)
    with pytest.raises(ValueError, match="cannot be cut"):
        coding.offset(BLOCK)
    with pytest.raises(ValueError, match="only be coded whole"):
        coding.decode(np.zeros(coding.nbytes, np.uint8), np.empty(BLOCK, np.float32))


@pytest.mark.parametrize("label", DOCUMENTED)
def test_thousands_of_small_tensors_keep_their_places(label):
    shapes = {f"t{place}": [(12, 11), (5,), (11, 12)][place % 3] for place in range(2000)}
    exact = list(shapes)[::19]
    coding = coding_of(label, shapes, "float32", exact)
    sent = send(coding, values := normal(coding))
    expected = flat(decode_body(sent.coded.tobytes(), shapes, label, "float32", exact))
    assert sent.rounded.tobytes() == expected.tobytes()
    assert np.linalg.norm(sent.error) < 0.8 * np.linalg.norm(values)


@each_codec
@pytest.mark.parametrize("exact", [None, np.array([True])])
def test_an_empty_selection_has_no_bytes(codec, exact):
    nothing = Selection(Layout({"w": (3,)}, "float32"), np.empty(0, np.int64))
    coding = Coding(codec_of(codec), nothing, exact)
    assert send(coding, []).coded.size == receive(coding, b"").size == 0

"""The median, the trimmed mean and Krum, against their definitions in exact arithmetic."""

from fractions import Fraction
from functools import partial

import numpy as np
import pytest
from msgspec.structs import replace

from gradwire.protocol.errors import Invalid
from gradwire.protocol.layout import Rows
from gradwire_service.sessions.arrays.vectors import vector_of
from gradwire_service.sessions.machine import commands
from tests.machine.journal import LIMITS, Journal, created, gradient_step

DESCENT = {"name": "sgd", "lr": 1}


def mean(rows):
    return [sum(column) / len(rows) for column in zip(*rows, strict=True)]


def median(rows):
    columns = [sorted(column) for column in zip(*rows, strict=True)]
    return [(column[len(rows) // 2] + column[(len(rows) - 1) // 2]) / 2 for column in columns]


def trimmed_mean(rows, share):
    cut = share * len(rows) // 1
    kept = [sorted(column)[cut : len(rows) - cut] for column in zip(*rows, strict=True)]
    return [sum(column) / len(column) for column in kept]


def krum(rows, hostile, select=1):
    def score(place):
        others = rows[:place] + rows[place + 1 :]
        squares = [sum((a - b) ** 2 for a, b in zip(rows[place], o, strict=True)) for o in others]
        return sum(sorted(squares)[: len(rows) - hostile - 2])

    return mean([rows[place] for place in sorted(range(len(rows)), key=score)[:select]])


DEFINITIONS = [
    ("median", median),
    ({"name": "trimmed_mean", "fraction": 0.3}, partial(trimmed_mean, share=Fraction(3, 10))),
    ("krum", lambda rows: krum(rows, (len(rows) - 3) // 2)),
    ({"name": "krum", "hostile": 2}, partial(krum, hostile=2)),
    ({"name": "krum", "hostile": 2, "select": 4}, partial(krum, hostile=2, select=4)),
]
each_definition = pytest.mark.parametrize(("reduce", "definition"), DEFINITIONS)
each_dtype = pytest.mark.parametrize("dtype", ["float32", "float64"])
each_name = pytest.mark.parametrize("name", ["median", "trimmed_mean", "krum"])


def exactly(definition, gradients):
    rows = [[Fraction(value) for value in row] for row in gradients.tolist()]
    return np.array([float(value) for value in definition(rows)])


def combined(reduce, gradients, weights=None, **settings):
    """The gradient that a window of these makes."""
    count, size = gradients.shape
    settings = {"shapes": {"w": [size]}, "dtype": gradients.dtype.name} | settings
    journal = Journal(created(optimizer=DESCENT, reduce=reduce, accumulate=count, **settings))
    for values, weight in zip(gradients, weights or [1] * count, strict=True):
        result = journal.run(gradient_step(journal.live, values, weight=weight))
    assert journal.live.ledger.updates == 1
    return -result.vector.packed.values


def assert_as_defined(reduce, definition, gradients, **more):
    rounding = 8 * np.finfo(gradients.dtype).eps
    expected = exactly(definition, gradients)
    actual = combined(reduce, gradients, **more)
    np.testing.assert_allclose(actual, expected, rtol=rounding, atol=rounding)


def normal(count, dtype="float32", size=6):
    return np.random.default_rng(count).standard_normal((count, size)).astype(dtype)


def named_step(state, named):
    vector, step = (
        vector_of(state.setup.layout, named, {}),
        gradient_step(state, np.zeros(state.setup.layout.size)),
    )
    norm = state.setup.norm(vector.packed).finish()
    return replace(step, gradient=replace(step.gradient, vector=vector, norm=norm))


def team(reduce, count=5, **workers):
    workers = {"mode": "sync", "count": count} | workers
    return Journal(created(optimizer=DESCENT, reduce=reduce, workers=workers))


@each_definition
@each_dtype
@pytest.mark.parametrize("count", [7, 8, 13, 32, 33, 40])
def test_odd_and_even_counts(reduce, definition, dtype, count):
    assert_as_defined(reduce, definition, normal(count, dtype))


@each_definition
@pytest.mark.parametrize("count", range(7, 15))
def test_ties(reduce, definition, count):
    assert_as_defined(reduce, definition, normal(count, size=3).round())


@each_definition
@each_dtype
@pytest.mark.parametrize("signs", [(1, 1), (1, -1)])
def test_the_largest_finite_values_leave_the_honest_their_digits(reduce, definition, dtype, signs):
    gradients = 1000 + normal(9, dtype) * 1e6 * np.finfo(dtype).eps
    gradients[:2] = np.finfo(dtype).max * np.array(signs)[:, None]
    assert_as_defined(reduce, definition, gradients)


@each_definition
@each_dtype
def test_a_mean_of_huge_values_does_not_overflow(reduce, definition, dtype):
    gradients = np.full((8, 2), np.finfo(dtype).max / 1.5, dtype)
    assert_as_defined(reduce, definition, gradients)


@each_definition
def test_a_huge_weight_gains_nothing(reduce, definition):
    gradients = normal(8)
    gradients[3] += 50
    assert_as_defined(reduce, definition, gradients, weights=[1, 2, 3, 1e15, 5, 6, 7, 1e-9])


@each_definition
def test_averaged_buffers_are_defended_like_the_rest(reduce, definition):
    gradients = normal(8)
    gradients[0] = [0, 0, 0, 0, 1e30, 1e30]
    buffers = {"shapes": {"w": [4], "x": [2]}, "groups": [{"match": ["x"], "average": True}]}
    assert_as_defined(reduce, definition, gradients, **buffers)


@each_definition
def test_a_model_of_many_slabs(reduce, definition):
    gradients = normal(9)
    expected = np.tile(exactly(definition, gradients), 15_000)
    np.testing.assert_allclose(combined(reduce, np.tile(gradients, 15_000)), expected, rtol=1e-6)


@each_definition
def test_missing_tensors_and_rows_count_as_zeros(reduce, definition):
    shapes = {"table": [3, 2], "unused": [1], "w": [1]}
    journal = Journal(created(shapes=shapes, optimizer=DESCENT, reduce=reduce, accumulate=7))
    dense = np.zeros((7, 8), np.float32)
    for place, (drawn, row) in enumerate(zip(normal(7, size=5), dense, strict=True)):
        indices, values = np.array([0, 1 + (place < 2)]), drawn[:4].reshape(2, 2)
        named = {"table": Rows(indices, values)}
        row[:6].reshape(3, 2)[indices] = values
        if place:
            named["w"] = row[7:] = drawn[4:]
        else:
            named["unused"] = row[6:7] = np.float32([1e30])
        journal.run(named_step(journal.live, named))
    params = journal.live.tensors.optimizer.params
    np.testing.assert_allclose(-params, exactly(definition, dense), rtol=1e-6)
    assert params[6] == 0


@pytest.mark.parametrize(
    ("fraction", "share", "count"),
    [(0, "0", 5), (0.19, "0", 5), (0.29, "29/100", 100), (1 / 3, "1/3", 3), (0.5 - 1e-12, "0", 2)],
)
def test_the_share_to_trim_is_the_one_that_was_meant(fraction, share, count):
    reduce = {"name": "trimmed_mean", "fraction": fraction}
    assert_as_defined(reduce, partial(trimmed_mean, share=Fraction(share)), normal(count))


def test_krums_default_leaves_enough_honest_gradients_to_select():
    definition = partial(krum, hostile=1, select=8)
    assert_as_defined({"name": "krum", "select": 8}, definition, normal(9))


@pytest.mark.parametrize(
    ("options", "needed"), [({}, 3), ({"hostile": 2}, 7), ({"hostile": 1, "select": 8}, 9)]
)
def test_krum_is_refused_where_no_update_could_have_enough_gradients(options, needed):
    reduce, cause = {"name": "krum"} | options, f"needs {needed} gradients.*at most {needed - 1}"
    with pytest.raises(Invalid, match=cause):
        created(reduce=reduce, accumulate=needed - 1)
    journal = Journal(created(reduce=reduce, accumulate=needed))
    with pytest.raises(Invalid, match=cause):
        journal.run(commands.Patch({"accumulate": needed - 1}, limits=LIMITS))


def test_only_sync_rounds_count_towards_krums_gradients():
    reduce, workers = {"name": "krum", "hostile": 1}, {"mode": "sync", "count": 3}
    assert created(reduce=reduce, workers=workers, accumulate=2).setup.sizes.per_update == 6
    with pytest.raises(Invalid, match="at most 2"):
        created(reduce=reduce, workers=workers | {"mode": "ssp", "max_lead": 1}, accumulate=2)


@pytest.mark.parametrize(("hostile", "updates"), [(1, 0), (None, 1)])
def test_a_round_too_short_for_the_hostile_that_were_named_is_dropped(hostile, updates):
    journal = team({"name": "krum", "hostile": hostile}, quorum=4)
    for place in range(4):
        journal.run(step := gradient_step(journal.live, [place + 1], worker=str(place)))
    journal.pass_time(2)
    journal.run(step)
    ledger = journal.live.ledger
    assert (ledger.step, ledger.updates) == (1, updates)
    assert updates or "needs 5 gradients" in ledger.members["0"].receipt.reason


@each_name
def test_gradients_of_weight_0_cannot_outvote_the_rest(name):
    gradients = np.float32([[9], [9], [9], [9], [1], [1], [1]])
    assert combined(name, gradients, [0, 0, 0, 0, 1, 1, 1]) == 1


@pytest.mark.parametrize("count", range(1, 36))
def test_the_median_is_numpys_for_every_count(count):
    gradients = normal(count, size=2000)
    np.testing.assert_array_equal(combined("median", gradients), np.median(gradients, axis=0))


@each_name
@pytest.mark.parametrize(
    ("honest", "delta"), [([{}] * 4, -1), ([{"lr": 0.5}] * 4, -0.5), ([{"lr": 0.5}, {}] * 2, -1)]
)
@pytest.mark.parametrize("hostile", [{"lr": 1e9}, {"optimizer": {"maximize": True}}])
def test_a_rounds_own_options_need_a_majority(name, hostile, honest, delta):
    journal = team(name)
    for place, fields in enumerate([hostile, *honest]):
        result = journal.run(gradient_step(journal.live, [1], worker=str(place), **fields))
    assert result.vector.packed.values == delta


@each_name
def test_gradients_of_no_rows_make_an_update_that_moves_nothing(name):
    journal = Journal(created(shapes={"w": [2, 1]}, optimizer=DESCENT, reduce=name, accumulate=3))
    no_rows = Rows(np.empty(0, np.int64), np.empty((0, 1), np.float32))
    for _ in range(3):
        journal.run(named_step(journal.live, {"w": no_rows}))
    assert journal.live.ledger.updates == 1
    assert not journal.live.tensors.optimizer.params.any()

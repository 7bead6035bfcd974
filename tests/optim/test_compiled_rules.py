"""The compiled Adafactor and LAMB give the bits of the NumPy that wrote the first journals."""

import itertools
import math

import numpy as np
import pytest

from gradwire_service.optim import CompiledMatrixRule
from gradwire_service.optim.kernels import sums
from gradwire_service.optim.kernels.abi import Variant
from tests.optim.engine import Run, rule
from tests.optim.first_release import IN_NUMPY
from tests.optim.settings import RULE_SETTINGS

pytestmark = pytest.mark.slow

# On both sides of each length at which a sum changes its order or a loop is specialised.
SIDES = [1, 2, 3, 7, 8, 9, 33, 128, 129, 300]
LEADING = [(), (1,), (2,), (1, 1), (3, 3), (9, 1, 1)]
LONG = [(20_011,), (2, 20_011), (20_011, 1), (9001, 3), (1, 9001, 3), (2, 9001, 2), (9001, 3, 3)]
LONG += [(9001, 1, 1), (2, 9001, 8), (2, 2, 9001)]


def many_shapes(rng):
    grid = [(*lead, *pair) for lead in LEADING for pair in itertools.product(SIDES, SIDES)]
    drawn = [tuple(rng.integers(1, 20, rng.integers(1, 5)).tolist()) for _ in range(60)]
    small = [shape for shape in grid if math.prod(shape) < 10_000]
    return [(), (0,), (0, 3), (2, 0, 3), *((side,) for side in SIDES), *small, *LONG, *drawn]


def spread(rng, shape, dtype):
    """Values of many sizes, so that another order of adding gives other bits."""
    scale = rng.choice([0, 1e-21, 1e-4, 1, 1, 1, 1, 1, 1, 30])
    return np.asarray(scale * rng.standard_normal(shape) * rng.lognormal(0, 1, shape), dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", IN_NUMPY)
def test_every_shape_keeps_the_bits_of_the_first_release(name, dtype, monkeypatch):
    rng = np.random.default_rng(0)
    shapes = {str(place): shape for place, shape in enumerate(many_shapes(rng))}
    params = {key: spread(rng, shape, dtype) for key, shape in shapes.items()}
    settings = [one for one in RULE_SETTINGS if one["name"] == name]
    settings += [{"name": name, "lr": 0.7, "eps": [0, 0] if name == "adafactor" else 0}]
    group_of = rng.choice(4, len(shapes), p=[0.3, 0.4, 0.25, 0.05]).tolist()
    served, replayed = (Run([*settings, "adamw"], dtype, params, group_of=group_of) for _ in "ab")
    with monkeypatch.context() as patch:
        patch.setattr(Variant, "refining", None)
        in_numpy = [IN_NUMPY[name].model_validate(one) for one in settings]
        first = Run([*in_numpy, "adamw"], dtype, params, group_of=group_of)
    for step in range(6):
        present = [key for key in shapes if step % 2 or rng.random() > 0.2]
        grads = {key: spread(rng, shapes[key], dtype) for key in present}
        clip = {"clip_value": 2.0, "clip_factor": 0.7} if step % 3 == 2 else {}
        expected, deltas = first.step(grads, **clip), replayed.step(grads, **clip)
        assert not [
            shapes[key] for key in grads if deltas[key].tobytes() != expected[key].tobytes()
        ]
        served.optimizer.apply(*served.plan(grads, **clip), sent=served.flat(deltas.values()))
        assert served.bits() == replayed.bits() == first.bits()


@pytest.mark.parametrize("shape", [(), (5,), (4, 9), (2, 3, 3)])
def test_a_summary_that_overflows_is_refused(shape):
    run = Run("adafactor", "float32", {"w": np.ones(shape)})
    before = run.bits()
    assert run.step({"w": np.full(shape, 1e20)}) is None
    assert run.bits() == before
    assert run.step({"w": np.full(shape, 1e18)})


@pytest.mark.parametrize("count", [1, 7, 8, 127, 128, 129, 1000, 4099])
def test_the_pairwise_sum_is_numpys(count):
    values = np.random.default_rng(count).lognormal(0, 2, 3 * count + 1).astype(np.float32)
    assert sums.pairwise_sum(values, 1, count, 3, False) == values[1::3].sum()
    assert sums.pairwise_sum(values, 0, count, 1, True) == np.square(values[:count]).sum()


def test_a_compiled_rule_with_three_summaries_is_refused():
    class Hoarder(CompiledMatrixRule):
        def summaries(self, shape):
            return dict.fromkeys("abc", shape)

    with pytest.raises(TypeError, match="2 summaries at most"):
        Run(rule(Hoarder(name="hoarder")))

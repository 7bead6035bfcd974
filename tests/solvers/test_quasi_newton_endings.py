"""`lbfgs` blames a noisy loss or a wrong gradient, and never a sound one."""

import zlib

import numpy as np
import pytest

from gradwire_service.optim.solvers import endings
from gradwire_service.optim.solvers.quasi_newton import QuasiNewton
from tests.solvers.driver import run
from tests.solvers.losses import DECAY_BOX, bowl, rosenbrock, two_decays

LBFGS = QuasiNewton()
PROBLEMS = {
    "rosenbrock": (rosenbrock, [-1.2, 1], None),
    "bowl": (bowl(8, 100, least=5)[0], np.zeros(8), None),
    "fit": (two_decays, [1, 0.1, 0.5, 1], DECAY_BOX),
}
MISTAKES = {
    "flipped": lambda g: -g,
    "doubled": lambda g: 2 * g,
    "halved": lambda g: g / 2,
    "a tenth too large": lambda g: 1.1 * g,
    "far too large": lambda g: 1e3 * g,
    "far too small": lambda g: 1e-3 * g,
    "zero": lambda g: 0 * g,
    "biased": lambda g: g + 0.01,
    "one part zero": lambda g: np.append(g[:-1], 0),
    "one part flipped": lambda g: np.append(g[:-1], -g[-1]),
    "one part tripled": lambda g: np.append(g[:-1], 3 * g[-1]),
}
each_problem = pytest.mark.parametrize("problem", PROBLEMS)
with_and_without_tolerances = pytest.mark.parametrize("stop", [{}, {"gtol": 1e-6, "ftol": 1e-10}])


def ending_of(problem, spoil, **options):
    loss, start, box = PROBLEMS[problem]
    return run(LBFGS, lambda x: spoil(x, *loss(x)), start, box, **options).ending


@each_problem
@with_and_without_tolerances
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_wrong_gradient(problem, stop, mistake):
    ending = ending_of(problem, lambda x, loss, g: (loss, MISTAKES[mistake](g)), **stop)
    assert ending == endings.WRONG_GRADIENT


def test_a_flipped_gradient_that_seems_to_be_blocked_by_bounds():
    found = run(
        LBFGS, lambda x: ((x - 1) @ (x - 1), 2 - 2 * x), [0, 0], ([0, 0], [9, 9]), gtol=1e-6
    )
    assert found.ending == endings.WRONG_GRADIENT


@each_problem
@with_and_without_tolerances
@pytest.mark.parametrize("size", [1e-7, 1e-4, 0.1, 10])
def test_a_noisy_loss(problem, stop, size):
    noise = np.random.default_rng(0).normal
    ending = ending_of(problem, lambda x, loss, g: (loss + noise(0, size), g), **stop)
    assert ending == endings.NOISY_LOSS


@each_problem
@pytest.mark.parametrize("size", [1e-3, 0.1])
def test_noise_that_is_the_same_at_the_same_point(problem, size):
    def spoil(x, loss, gradient):
        return loss + size * zlib.crc32(x.tobytes()) / 2**32, gradient

    # The last bits of the points choose this noise, and by chance it can pass for the other fault.
    assert ending_of(problem, spoil) in (endings.NOISY_LOSS, endings.WRONG_GRADIENT)


@each_problem
@with_and_without_tolerances
@pytest.mark.parametrize("size", [1e-5, 1e-3, 0.1, 10])
def test_a_noisy_gradient_is_named_unless_it_did_no_harm(problem, stop, size):
    def noisy(x):
        loss, gradient = fun(x)
        return loss, gradient + noise(0, size, len(gradient))

    (fun, start, box), noise = PROBLEMS[problem], np.random.default_rng(0).normal
    least = min(run(LBFGS, fun, start, box).losses)
    for _ in range(8):
        found = run(LBFGS, noisy, start, box, max_steps=2000, **stop)
        is_solved = min(found.losses) == pytest.approx(least, rel=1e-8, abs=1e-8)
        assert found.ending in (endings.NOISY_GRADIENT, endings.WRONG_GRADIENT) or is_solved


@each_problem
def test_a_noisy_gradient_is_told_from_a_wrong_one(problem):
    noise = np.random.default_rng(0).normal
    ending = ending_of(
        problem, lambda x, loss, g: (loss, g + noise(0, 0.1, len(g))), max_steps=2000
    )
    assert ending == endings.NOISY_GRADIENT


@each_problem
def test_a_rounded_loss(problem):
    assert ending_of(problem, lambda x, loss, g: (round(loss, 1), g)) == endings.COARSE_LOSS


SOUND = {
    "ill-conditioned": (bowl(10, 1e10, least=1)[0], np.zeros(10)),
    "quartic": (lambda x: (((x - 1) ** 4).sum(), 4 * (x - 1) ** 3), [3, -4]),
    "cancelling": (lambda x: (x @ x - 200 * x.sum() + 2e4, 2 * x - 200), [3, 5]),
    "hinge": (lambda x: ((np.maximum(1 - x, 0) ** 2).sum(), -2 * np.maximum(1 - x, 0)), [-3, 0.2]),
    "fading": (lambda x: (np.exp(-x[0]), -np.exp(-x)), [1]),
    "one part unused": (lambda x: ((x[0] - 1) ** 2, [2 * (x[0] - 1), 0]), [3, 5]),
    "at its minimum": (rosenbrock, [1, 1]),
}


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_loss_is_not_accused(name, dtype):
    assert run(LBFGS, *SOUND[name], dtype=dtype).ending == endings.AT_PRECISION


def test_a_level_loss_is_not_probed_far_away():
    found = run(LBFGS, lambda x: (1, 0 * x), [1, 2])
    assert found.ending == endings.AT_PRECISION
    assert np.abs(found.points).max() < 100


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_wall_before_the_minimum(dtype):
    def loss(x):
        return x @ x if x[0] > 1 else np.nan, 2 * x

    assert run(LBFGS, loss, [3, 1], dtype=dtype, max_steps=1000).ending == endings.NOT_FINITE


@pytest.mark.parametrize("loss", [lambda x: (x.sum(), np.ones(2)), lambda x: (-x @ x, -2 * x)])
def test_a_loss_without_a_minimum(loss):
    assert run(LBFGS, loss, [1, 1]).ending == endings.UNBOUNDED


@pytest.mark.parametrize("seed", range(20))
def test_nonsense_of_any_size_leads_only_to_finite_points(seed):
    chance = np.random.default_rng(seed)

    def nonsense(size=None):
        return chance.normal(size=size) * 10 ** chance.uniform(-300, 300, size)

    start = nonsense(3)
    box = (start - abs(nonsense(3)), start + abs(nonsense(3))) if seed % 2 else None
    found = run(LBFGS, lambda x: (nonsense(), nonsense(3)), start, box, max_steps=50)
    assert np.isfinite(found.points).all()

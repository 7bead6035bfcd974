"""`newton`'s trust region, when the caller's loss, gradient or Hessian is wrong."""

import numpy as np
import pytest

from gradwire_service.optim.solvers import endings
from tests.solvers.newton_problems import DECAY, PROBLEMS, Problem

each_problem = pytest.mark.parametrize("problem", PROBLEMS.values(), ids=PROBLEMS)

WRONG_GRADIENTS = {
    "flipped": np.negative,
    "doubled": lambda gradient: 2 * gradient,
    "halved": lambda gradient: gradient / 2,
    "far too large": lambda gradient: 100 * gradient,
    "far too small": lambda gradient: gradient / 100,
    "zero": np.zeros_like,
    "one flipped": lambda gradient: np.r_[-gradient[0], gradient[1:]],
    "one missing": lambda gradient: np.r_[0, gradient[1:]],
    "one tripled": lambda gradient: np.r_[3 * gradient[0], gradient[1:]],
    "biased": lambda gradient: gradient + 0.1,
}
ROUGH_HESSIANS = {
    "halved": lambda hessian: hessian / 2,
    "far too small": lambda hessian: hessian / 100,
    "far too large": lambda hessian: hessian * 1e6,
    "float32": lambda hessian: hessian.astype(np.float32).astype(float),
    "damped": lambda hessian: hessian + 0.1 * np.eye(len(hessian)),
    "diagonal": lambda hessian: np.diag(hessian.diagonal()),
    "identity": lambda hessian: np.eye(len(hessian)),
}


@each_problem
@pytest.mark.parametrize("spoil", WRONG_GRADIENTS.values(), ids=WRONG_GRADIENTS)
def test_a_wrong_gradient_is_named(problem, spoil):
    wrong = problem.spoiled(gradient=spoil)
    assert wrong.solve().ending == wrong.solve(ftol=1e-9).ending == endings.WRONG_GRADIENT
    # An error that has shrunk to within gtol is no error, as the true gradient is then as small.
    run = wrong.solve(gtol=1e-6)
    assert run.ending == endings.WRONG_GRADIENT or abs(problem.fun(run.best)[1]).max() <= 2e-6


@each_problem
@pytest.mark.parametrize("size", [1e-9, 1e-6, 1e-3, 0.1])
def test_a_noisy_loss_is_named(problem, size):
    rng = np.random.default_rng(0)
    noisy = problem.spoiled(loss=lambda loss: loss + size * max(loss, 1) * rng.normal())
    for _ in range(3):
        assert noisy.solve().ending == endings.NOISY_LOSS


@each_problem
@pytest.mark.parametrize("size", [1e-5, 1e-3, 0.1, 10])
def test_a_noisy_gradient_is_named_unless_it_did_no_harm(problem, size):
    noise, least = np.random.default_rng(0).normal, min(problem.solve().losses)
    noisy = problem.spoiled(gradient=lambda gradient: gradient + noise(0, size, len(gradient)))
    for _ in range(8):
        run = noisy.solve()
        is_solved = min(run.losses) == pytest.approx(least, rel=1e-6, abs=1e-6)
        assert run.ending in (endings.NOISY_GRADIENT, endings.WRONG_GRADIENT) or is_solved


@each_problem
def test_noise_that_repeats_at_each_point_is_no_convergence(problem):
    def fun(x):
        loss, *derivatives = problem.fun(x)
        noise = np.random.default_rng(list(x.tobytes())).normal(0, 0.01)
        return loss + noise * max(loss, 1), *derivatives

    assert not problem._replace(fun=fun).solve().ending.converged


@each_problem
def test_a_loss_that_was_rounded_to_float32_is_not_called_noisy(problem):
    run = problem.spoiled(loss=np.float32).solve()
    assert run.ending.converged
    assert min(run.losses) == pytest.approx(min(problem.solve().losses), rel=1e-6, abs=1e-12)


@each_problem
@pytest.mark.parametrize("spoil", ROUGH_HESSIANS.values(), ids=ROUGH_HESSIANS)
def test_a_rough_hessian_converges(problem, spoil):
    run = problem.spoiled(hessian=spoil).solve()
    assert run.ending.converged
    assert min(run.losses) <= min(problem.solve().losses) * (1 + 1e-9) + 1e-15


def test_a_hessian_of_zeros_gives_no_false_convergence():
    run = DECAY.spoiled(hessian=np.zeros_like).solve()
    is_solved = min(run.losses) == pytest.approx(min(DECAY.solve().losses))
    assert is_solved or not (run.ending and run.ending.converged)


def test_a_kink_is_no_convergence_away_from_the_minimum():
    def crease(x):
        across = x[0] - x[1]
        return 10 * abs(across) + x @ x / 2, x + np.copysign(10, [across, -across]), np.eye(2)

    run = Problem(crease, [3, 2]).solve()
    assert min(run.losses) < 1e-9 or not run.ending.converged

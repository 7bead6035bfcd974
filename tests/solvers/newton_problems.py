"""Losses with their gradients and Hessians, for the tests of `newton`'s trust region."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import rosen, rosen_der, rosen_hess

from gradwire_service.optim.solvers.trust_region import TrustRegion
from tests.solvers import driver


class Problem(NamedTuple):
    fun: Callable
    start: list
    box: tuple | None = None

    def solve(self, **options):
        return driver.run(TrustRegion(), lambda x: self.fun(x.astype(float)), *self[1:], **options)

    def spoiled(self, loss=None, gradient=None, hessian=None):
        """Each argument is a function of the true value."""

        def fun(x):
            pairs = zip((loss, gradient, hessian), self.fun(x), strict=True)
            return [spoil(value) if spoil else value for spoil, value in pairs]

        return self._replace(fun=fun)

    def in_units(self, units):
        def fun(x):
            loss, gradient, hessian = self.fun(x * units)
            return loss, gradient * units, hessian * np.outer(units, units)

        return Problem(fun, self.start / units, self.box and [side / units for side in self.box])


def quadratic(size):
    rng = np.random.default_rng(0)
    axes = np.linalg.qr(rng.normal(size=(size, size)))[0]
    hessian, lowest = axes * np.geomspace(1, 1e3, size) @ axes.T, rng.normal(size=size)

    def fun(x):
        gradient = hessian @ (x - lowest)
        return 1 + gradient @ (x - lowest) / 2, gradient, hessian

    return Problem(fun, np.zeros(size))


def _valley(x):
    return rosen(x), rosen_der(x), rosen_hess(x)


def _hyperbolas(x):
    """Plain Newton diverges from beyond 1."""
    heights = np.hypot(1, x)
    return heights.sum(), x / heights, np.diag(heights**-3)


_TIMES = np.linspace(0, 10, 60)


def _two_decays(x):
    fast, slow = np.exp(-np.outer(x[:2], _TIMES))
    share, amplitude = x[2:]
    mixture = share * fast + (1 - share) * slow
    slopes = amplitude * np.array(
        [-share * _TIMES * fast, (share - 1) * _TIMES * slow, fast - slow]
    )
    return amplitude * mixture, np.vstack([slopes, mixture]).T


DECAY_TRUTH = np.array([2, 0.2, 0.3, 1000])
_COUNTS = _two_decays(DECAY_TRUTH)[0] + np.random.default_rng(0).normal(0, 3, len(_TIMES))


def decay_residuals(x):
    return _two_decays(x)[0] - _COUNTS


def _decay_fit(x):
    residuals, jacobian = decay_residuals(x), _two_decays(x)[1]
    return residuals @ residuals / 2, jacobian.T @ residuals, jacobian.T @ jacobian


ROSENBROCK = Problem(_valley, [-1.2, 1])
DECAY = Problem(_decay_fit, [1, 0.5, 0.5, 500], ([0] * 4, [np.inf, np.inf, 1, np.inf]))
PROBLEMS = {
    "rosenbrock": ROSENBROCK,
    "long valley": Problem(_valley, [-1.2, 1] * 3),
    "quadratic": quadratic(8),
    "boxed quadratic": quadratic(8)._replace(box=([-0.3] * 8, [0.3] * 8)),
    "hyperbolas": Problem(_hyperbolas, [10, -300]),
    "decay": DECAY,
}

"""Losses with known minima. Each gives its value and its gradient."""

import numpy as np
from scipy.optimize import rosen, rosen_der

DECAY_BOX = [0, 0, 0, 0], [np.inf, np.inf, 1, np.inf]


def rosenbrock(x):
    return rosen(x), rosen_der(x)


def bowl(size, condition, *, least=0.0):
    """A rotated quadratic, and its lowest point."""
    chance = np.random.default_rng(size)
    rotation, _ = np.linalg.qr(chance.normal(size=(size, size)))
    curvatures, centre = np.geomspace(1, condition, size), chance.normal(size=size)

    def loss(x):
        offsets = rotation @ (x - centre)
        return least + curvatures @ offsets**2 / 2, rotation.T @ (curvatures * offsets)

    return loss, centre


def two_decays(x):
    """A fit of two rates, a probability and an amplitude, computed in the dtype of `x`."""
    times = np.linspace(0, 10, 60)
    observed = 3 * (0.3 * np.exp(-2 * times) + 0.7 * np.exp(-times / 4))
    observed += np.random.default_rng(0).normal(0, 0.02, len(times))
    times, observed = times.astype(x.dtype), observed.astype(x.dtype)
    first_rate, second_rate, share, amplitude = x
    first, second = np.exp(-first_rate * times), np.exp(-second_rate * times)
    mixture = share * first + (1 - share) * second
    residuals = amplitude * mixture - observed
    columns = -share * times * first, (share - 1) * times * second, first - second
    jacobian = np.array([*(amplitude * column for column in columns), mixture])
    return residuals @ residuals, 2 * jacobian @ residuals


def in_units(loss, units):
    """The same loss, with each parameter measured in another unit."""

    def rescaled(x):
        value, gradient = loss(x * units)
        return value, gradient * units

    return rescaled

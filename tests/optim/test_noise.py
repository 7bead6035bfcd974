"""The Gaussian mechanism, against dp-accounting and SciPy."""

import dp_accounting
import numpy as np
import pytest
from dp_accounting import pld, rdp
from scipy import stats

from gradwire_service.optim.noise import add_noise, epsilon_of


@pytest.mark.parametrize("delta", [1e-3, 1e-5, 1e-9])
@pytest.mark.parametrize(
    "releases", [[(1.0, 1)], [(0.7, 3), (4.0, 50)], [(30.0, 2)], [(2.0, 200)]], ids=str
)
def test_epsilon_is_that_of_the_tightest_accountant(releases, delta):
    accountants = pld.PLDAccountant(value_discretization_interval=1e-3), rdp.RdpAccountant()
    for accountant in accountants:
        for multiplier, count in releases:
            accountant.compose(dp_accounting.GaussianDpEvent(multiplier), count)
    tight, loose = (accountant.get_epsilon(delta) for accountant in accountants)
    epsilon = epsilon_of(sum(count / multiplier**2 for multiplier, count in releases), delta)
    assert epsilon == pytest.approx(tight, abs=2e-3) and epsilon < loose


@pytest.mark.parametrize("multiplier", [1e-3, 0.02, 0.03, 0.1, 100.0, 1e4])
@pytest.mark.parametrize("delta", [1e-5, 1e-30])
def test_epsilon_is_never_below_the_exact_one(multiplier, delta):
    exact = dp_accounting.get_epsilon_gaussian(multiplier, delta)
    assert exact - 1e-11 <= epsilon_of(multiplier**-2, delta) <= exact * (1 + 1e-6) + 1e-11


def test_epsilon_starts_at_zero_and_only_grows():
    epsilons = [epsilon_of(cost, 1e-5) for cost in [0, *np.geomspace(1e-24, 1e100, 500)]]
    assert epsilons[0] == 0 and epsilons == sorted(epsilons) and np.isfinite(epsilons).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_noise_is_gaussian_independent_and_new_each_time(dtype):
    np.random.seed(0)
    add_noise(first := np.ones(200_001, dtype), 3.0)
    np.random.seed(0)
    add_noise(second := np.ones(200_001, dtype), 3.0)
    # It has no seed, so these bounds are what chance passes once in a billion runs.
    assert stats.kstest(first, stats.norm(1, 3).cdf).pvalue > 1e-9
    for other in (second, *(np.roll(first, lag) for lag in (1, 1 << 14))):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.015

"""The confidence interval of an error rate, against SciPy's binomial intervals."""

import numpy as np
import pytest
from scipy.stats import binomtest

from vmffl.metrics.bootstrap import DRAWS, Resampling, Sample, rate_interval

IDENTITIES = 200
PAIRS_EACH = 10
PAIRS = IDENTITIES * PAIRS_EACH


def binomial_interval(errors, pairs, method="wilson"):
    return tuple(binomtest(errors, pairs).proportion_ci(0.95, method))


def bootstrap_interval(is_error):
    """Return the interval for pairs that are listed identity by identity."""
    pairs = Sample(np.repeat(np.arange(IDENTITIES), PAIRS_EACH), None, np.zeros(PAIRS))
    resampling = Resampling(IDENTITIES)
    rates = resampling.count(pairs.where(is_error)) / resampling.count(pairs)
    return rate_interval(rates, int(is_error.sum()), PAIRS)


def test_independent_errors_give_about_the_exact_binomial_interval():
    is_error = np.random.default_rng(0).random(PAIRS) < 0.1
    wanted = binomial_interval(int(is_error.sum()), PAIRS, "exact")
    assert bootstrap_interval(is_error) == pytest.approx(wanted, abs=0.003)


def test_errors_in_a_few_identities_give_a_wider_interval():
    wrong_identities = 20
    errors = wrong_identities * PAIRS_EACH
    low, high = bootstrap_interval(np.arange(PAIRS) < errors)
    by_pair_low, by_pair_high = binomial_interval(errors, PAIRS)
    assert low < by_pair_low - 0.01
    assert high > by_pair_high + 0.01
    # Each identity is wholly right or wholly wrong, so the identities are the independent trials.
    by_identity_low, by_identity_high = binomial_interval(wrong_identities, IDENTITIES)
    assert low == pytest.approx(by_identity_low, abs=0.015)
    assert high == pytest.approx(by_identity_high, abs=0.015)


@pytest.mark.parametrize(("errors", "pairs"), [(0, 50), (1, 50), (30, 100), (7, 5000), (50, 50)])
def test_draws_that_never_vary_give_wilsons_interval(errors, pairs):
    draws = np.full(DRAWS, errors / pairs)
    assert rate_interval(draws, errors, pairs) == pytest.approx(binomial_interval(errors, pairs), abs=1e-4)


def test_the_interval_stays_between_zero_and_one():
    low, _ = rate_interval(np.zeros(DRAWS), 0, 50)
    _, high = rate_interval(np.ones(DRAWS), 50, 50)
    assert low == 0
    assert high == 1


def test_each_end_is_the_wider_of_the_bootstraps_and_wilsons():
    wilson_low, wilson_high = binomial_interval(30, 100)
    high_draws = np.linspace(0.3, 0.7, DRAWS)  # Their 97.5% quantile is 0.69.
    low_draws = np.linspace(0.1, 0.3, DRAWS)  # Their 2.5% quantile is 0.105.
    assert rate_interval(high_draws, 30, 100) == pytest.approx((wilson_low, 0.69), abs=1e-4)
    assert rate_interval(low_draws, 30, 100) == pytest.approx((0.105, wilson_high), abs=1e-4)


def test_half_of_the_draws_must_have_a_rate():
    draws = np.full(DRAWS, 0.3)
    draws[: DRAWS // 2] = np.nan
    assert rate_interval(draws, 30, 100) == pytest.approx(binomial_interval(30, 100), abs=1e-4)
    draws[-1] = np.nan
    assert rate_interval(draws, 30, 100) == (0, 1)


def test_without_pairs_there_is_no_interval():
    assert rate_interval(np.full(DRAWS, np.nan), 0, 0) is None

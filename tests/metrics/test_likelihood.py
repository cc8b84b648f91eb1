"""Cllr and minimum Cllr."""

import numpy as np
import pytest
from helpers import naive_cllr
from hypothesis import given
from hypothesis import strategies as st
from sklearn.isotonic import IsotonicRegression

from vmffl import InputError
from vmffl.metrics import cllr, min_cllr

SEEDS = st.integers(0, 2**32 - 1)


def made_up_ratios(seed):
    """Ratios with many ties, and more of one kind of pair."""
    random = np.random.default_rng(seed)
    same = np.append(random.random(random.integers(1, 60)) < 0.3, [True, False])
    return (2 * random.normal(size=len(same)) + same).round(), same


@given(SEEDS)
def test_cllr_is_the_naive_formula(seed):
    log10_lr, same = made_up_ratios(seed)
    assert cllr(log10_lr, same) == pytest.approx(naive_cllr(log10_lr, same))


@given(SEEDS)
def test_min_cllr_is_cllr_after_scikit_learns_isotonic_regression(seed):
    log10_lr, same = made_up_ratios(seed)
    posterior = IsotonicRegression().fit_transform(log10_lr, same).clip(1e-15, 1 - 1e-15)
    best = np.log10(posterior / (1 - posterior) * (~same).sum() / same.sum())
    assert min_cllr(log10_lr, same) == pytest.approx(naive_cllr(best, same), abs=1e-9)


@pytest.mark.parametrize(
    ("log10_lr", "expected"), [([0, 0], 1), ([np.inf, -np.inf], 0), ([-1000, -1000], 500 * np.log2(10))]
)
def test_cllr_of_extreme_ratios(log10_lr, expected):
    assert cllr(log10_lr, [1, 0]) == pytest.approx(expected)


@pytest.mark.parametrize("metric", [cllr, min_cllr])
@pytest.mark.parametrize(
    ("log10_lr", "same", "message"),
    [
        ([1, 2], [1, 1], "both"),
        ([1, np.nan], [1, 0], "NaN in row 1"),
        ([1, 2, 3], [1, 0], "one entry for each"),
    ],
)
def test_unusable_pairs_are_refused(metric, log10_lr, same, message):
    with pytest.raises(InputError, match=message):
        metric(log10_lr, same)

"""Cllr, minimum Cllr and the error-versus-discard curve."""

import numpy as np
import pytest
from helpers import naive_cllr, naive_discard_curve
from hypothesis import given
from hypothesis import strategies as st
from sklearn.isotonic import IsotonicRegression

from vmffl import InputError
from vmffl.metrics import cllr, error_versus_discard, min_cllr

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


@given(SEEDS, st.sampled_from([1, 3, 1000]))
def test_a_discard_curve_discards_equal_qualities_together(seed, levels):
    random = np.random.default_rng(seed)
    quality = random.integers(levels, size=50)
    is_rejected = random.random(50) < 0.3
    discarded, fnmr = naive_discard_curve(is_rejected, quality)
    curve = error_versus_discard(is_rejected, quality)
    np.testing.assert_allclose(curve.discarded, discarded, atol=1e-12)
    np.testing.assert_allclose(curve.fnmr, fnmr)
    # Each of the first ten pairs adds a strip of the width 1/50.
    assert curve.partial_area() == pytest.approx(sum(curve.fnmr_at(count / 50) for count in range(10)) / 50)


def test_the_partial_area_is_that_of_the_reference_implementation():
    random = np.random.RandomState(0)
    quality = random.randint(40, size=(2, 500)).min(axis=0)
    scores = random.rand(500) + quality / 80
    # This is what `compute_edc_pauc` of dasec/quality-assessment-evaluation gives.
    assert error_versus_discard(scores < 0.3, quality).partial_area() == pytest.approx(0.027584883599783342)

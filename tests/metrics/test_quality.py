"""The error that remains when pairs of low quality are discarded."""

import numpy as np
import pytest
from helpers import naive_discard_curve
from hypothesis import given
from hypothesis import strategies as st

from vmffl.metrics import (
    error_against_rejection,
    error_versus_discard,
)

SEEDS = st.integers(0, 2**32 - 1)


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


def test_error_against_rejection():
    errors = np.array([1, 1, 0, 0, 0, 0, 0, 0], bool)
    assert error_against_rejection(errors, np.arange(8), [0, 0.125, 0.25]).tolist() == [2 / 8, 1 / 7, 0]
    assert error_against_rejection(errors, np.ones(8), [0, 0.5]).tolist() == [0.25, 0.25]

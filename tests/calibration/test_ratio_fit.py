"""Fitting a likelihood ratio, on pairs whose true ratio is known."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import made_up_faces
from scipy.stats import norm
from sklearn.linear_model import LogisticRegression

from vmffl.calibration import ratio as fitting
from vmffl.calibration.ratio import LabelledPairs, cross_validate, fit_ratio

DEVIATION = 0.1
GENUINE_MEANS = np.array([0.1, 0.2, 0.3])  # By the number of good faces in the pair.


def gaussian_pairs(identities, genuine_means=GENUINE_MEANS, each=8):
    """Impostors have the mean cosine 0. A poor face has κ = 10, and a good one κ = 100."""
    random = np.random.default_rng(0)
    first = np.tile(np.repeat(np.arange(identities), each), 2)
    same = np.arange(len(first)) < len(first) // 2
    second = np.where(same, first, (first + random.integers(1, identities, len(first))) % identities)
    is_good = random.random((2, len(first))) < 0.5
    cosines = random.normal(same * genuine_means[is_good.sum(axis=0)], DEVIATION)
    return LabelledPairs(cosines, np.where(is_good, 100.0, 10.0), np.stack([first, second]))


@pytest.mark.parametrize(("good_faces", "kappa"), [(0, (10, 10)), (1, (100, 10)), (2, (100, 100))])
def test_the_fit_recovers_the_true_ratio(good_faces, kappa):
    ratio = fit_ratio(gaussian_pairs(3000), "made-up pairs")
    cosines = np.array([0, 0.1, 0.2])
    truth = norm.pdf(cosines, GENUINE_MEANS[good_faces], DEVIATION) / norm.pdf(cosines, 0, DEVIATION)
    np.testing.assert_allclose(ratio(cosines, np.tile(kappa, (3, 1)).T), np.log10(truth), atol=0.1)


@pytest.mark.parametrize("kappa", [None, 50.0], ids=["no κ", "a constant κ"])
def test_without_a_useful_kappa_the_fit_is_scikit_learns_balanced_logistic_regression(kappa):
    pairs = gaussian_pairs(3000)
    pairs = pairs.where(pairs.same | (np.arange(len(pairs.same)) % 4 == 0))
    kappas = None if kappa is None else np.full(pairs.kappa.shape, kappa)
    ratio = fit_ratio(replace(pairs, kappa=kappas), "made-up pairs")
    peer = LogisticRegression(C=1e9, class_weight="balanced", tol=1e-8).fit(
        pairs.cosines[:, None], pairs.same
    )
    assert not ratio.uses_kappa
    assert ratio.slopes[0] == pytest.approx(peer.coef_.item() / np.log(10), rel=0.01)
    assert ratio.intercepts[0] == pytest.approx(peer.intercept_.item() / np.log(10), rel=0.01)


def test_the_fit_does_not_depend_on_the_range_of_a_models_cosines():
    pairs = gaussian_pairs(100)
    narrow = replace(pairs, cosines=0.95 + pairs.cosines / 20)
    expected = fit_ratio(pairs, "wide")(pairs.cosines, pairs.kappa)
    np.testing.assert_allclose(fit_ratio(narrow, "narrow")(narrow.cosines, narrow.kappa), expected, atol=0.01)


def test_a_slope_is_never_negative_even_if_the_data_say_so():
    ratio = fit_ratio(gaussian_pairs(300, np.array([-0.2, 0.2, 0.3])), "made-up pairs")
    assert ratio.slopes[0] == 0


def test_a_small_set_without_errors_supports_only_modest_ratios():
    pairs = gaussian_pairs(20, np.array([2, 2, 2]), each=20)
    ratio = fit_ratio(pairs, "made-up pairs")
    assert ratio.bounds == pytest.approx(np.log10([1 / 20, 190]), abs=1e-4)
    assert np.abs(ratio(np.array([0.7, 1.3]), np.full((2, 2), 100))).max() < 1


def test_a_line_without_genuine_pairs_stays_near_the_other_lines():
    pairs = gaussian_pairs(20, np.array([0.3, 0.3, 0.3]))
    has_two_poor_faces = (pairs.kappa == 10).all(axis=0)
    ratio = fit_ratio(pairs.where(~(pairs.same & has_two_poor_faces)), "made-up pairs")
    assert ratio(np.array([0.4]), np.full((2, 1), 10)).item() > 0


def test_an_identity_with_many_faces_does_not_dominate():
    pairs = gaussian_pairs(50)
    is_repeated = pairs.same & (pairs.identities[0] == 0)
    repeated = pairs.where(np.repeat(np.arange(len(is_repeated)), np.where(is_repeated, 5, 1)))
    assert fit_ratio(repeated, "more").slopes == pytest.approx(fit_ratio(pairs, "fewer").slopes, rel=0.002)


def test_two_versions_of_one_image_make_no_pair():
    faces = made_up_faces([4, 2], 8)
    pairs = LabelledPairs.among(faces, np.array([0, 0, 0, 0, 1, 1]), images=np.array([0, 1, 0, 1, 2, 3]))
    assert pairs.same.sum() == 5
    assert (~pairs.same).sum() == 8


def test_cross_validation_never_scores_an_identity_that_the_ratio_was_fitted_on(monkeypatch):
    scored = []

    def spying_fit(training_pairs, fitted_on):
        def ratio(cosines, kappa):
            assert not np.isin(kappa, training_pairs.kappa).any()
            scored.extend(kappa.ravel())
            return np.zeros(len(cosines))

        return ratio

    monkeypatch.setattr(fitting, "fit_ratio", spying_fit)
    pairs = gaussian_pairs(30)
    validation = cross_validate(replace(pairs, kappa=pairs.identities))  # Each κ then names its identity.
    assert set(scored) == set(range(30))
    assert validation.cllr == pytest.approx(1)

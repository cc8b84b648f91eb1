import numpy as np
import pytest
from helpers import unit
from scipy import stats
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score
from sklearn.utils.estimator_checks import parametrize_with_checks

from vmffl.vmf import VMFMixture


def planted(dim, kappas, counts=(500, 300, 200)):
    means = np.linalg.qr(np.random.default_rng(0).normal(size=(dim, 3)))[0].T
    parts = [
        stats.vonmises_fisher(m, k, seed=n).rvs(n) for m, k, n in zip(means, kappas, counts, strict=True)
    ]
    return np.concatenate(parts), np.repeat(range(3), counts), means


@parametrize_with_checks([VMFMixture(), VMFMixture(2, assignment="hard", shared_kappa=True)])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("assignment", ["soft", "hard"])
@pytest.mark.parametrize(("dim", "kappas"), [(3, (30, 60, 120)), (512, (250, 400, 900))])
def test_planted_mixtures_are_recovered(dim, kappas, assignment):
    points, labels, means = planted(dim, kappas)
    mixture = VMFMixture(3, assignment=assignment, n_init=3, random_state=0).fit(7 * points)
    order = (means @ mixture.means_.T).argmax(1)
    assert adjusted_rand_score(labels, mixture.predict(points)) > 0.99
    assert ((mixture.means_[order] * means).sum(1) > 0.98).all()
    np.testing.assert_allclose(mixture.kappas_[order], kappas, rtol=0.2 if dim == 3 else 0.03)
    np.testing.assert_allclose(mixture.weights_[order], [0.5, 0.3, 0.2], atol=0.01)


def test_densities_bic_and_samples():
    points, _, _ = planted(3, (40, 40, 40))
    fits = [
        VMFMixture(count, shared_kappa=True, n_init=2, random_state=0).fit(points) for count in (1, 2, 3, 4)
    ]
    assert np.argmin([fit.bic(points) for fit in fits]) == 2
    best = fits[2]
    assert len(set(best.kappas_)) == 1
    joint = np.array(
        [
            w * stats.vonmises_fisher(m, best.kappas_[0]).pdf(points)
            for w, m in zip(best.weights_, best.means_, strict=True)
        ]
    ).T
    np.testing.assert_allclose(best.score_samples(points), np.log(joint.sum(1)), atol=1e-9)
    np.testing.assert_allclose(best.predict_proba(points), joint / joint.sum(1, keepdims=True), atol=1e-9)
    drawn, labels = best.sample(2000)
    assert unit(drawn[labels == 1].mean(0)) @ best.means_[1] > 0.999
    np.testing.assert_array_equal(drawn, best.sample(2000)[0])


@pytest.mark.parametrize("assignment", ["soft", "hard"])
def test_identical_points_and_empty_components(assignment):
    points = np.repeat(np.eye(6)[:2], 10, axis=0)
    with pytest.warns(ConvergenceWarning, match="2 of 5 components collapsed"):
        mixture = VMFMixture(5, assignment=assignment, random_state=0).fit(points)
    assert np.isfinite(mixture.score_samples(points)).all()
    assert np.isfinite(mixture.kappas_).all()
    np.testing.assert_allclose(np.linalg.norm(mixture.means_, axis=1), 1)
    assert adjusted_rand_score(np.repeat([0, 1], 10), mixture.predict(points)) == 1


def two_clouds():
    return np.repeat(np.eye(12)[:2], 10, axis=0) + np.random.default_rng(3).normal(0, 0.2, (20, 12))


@pytest.mark.parametrize("assignment", ["soft", "hard"])
@pytest.mark.parametrize("max_kappa", [1e4, 1e9])
def test_a_collapsed_component_gives_a_warning(assignment, max_kappa):
    with pytest.warns(ConvergenceWarning, match="collapsed"):
        VMFMixture(11, assignment=assignment, max_kappa=max_kappa, random_state=0).fit(two_clouds())


@pytest.mark.filterwarnings("error")
def test_a_shared_kappa_does_not_collapse():
    assert VMFMixture(11, shared_kappa=True, random_state=0).fit(two_clouds()).kappas_.max() < 1e3


def test_a_start_that_collapsed_is_not_the_best():
    assert VMFMixture(4, n_init=4, tol=0.1, random_state=0).fit(two_clouds()).kappas_.max() < 1e4

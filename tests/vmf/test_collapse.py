"""A mixture's component that collapses onto a single point."""

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

from vmffl.vmf import VMFMixture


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

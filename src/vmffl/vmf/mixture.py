"""A mixture of von Mises-Fisher distributions, fitted by EM (Banerjee et al., 2005; Eq. 6-7 of the paper)."""

import math
import warnings
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.cluster import kmeans_plusplus
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state, check_scalar
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from vmffl.vmf.distribution import VonMisesFisher
from vmffl.vmf.normalizer import estimate_kappa, log_normalizer
from vmffl.vmf.sphere import split_direction

_EMPTY = 1e-10  # a component with fewer points than this keeps its direction and κ
_SEEDING_STEPS = 10


@dataclass(frozen=True)
class _Components:
    weights: Tensor  # (K,)
    means: Tensor  # (K, d)
    kappas: Tensor  # (K,)

    def log_joint(self, points: Tensor) -> Tensor:
        """(N, K): log π_j + log vMF(x | μ_j, κ_j)."""
        constant = self.weights.log() + log_normalizer(self.kappas, points.shape[1])
        return constant + self.kappas * (points @ self.means.T)


class VMFMixture(DensityMixin, BaseEstimator):
    """A vMF mixture with the interface of `sklearn.mixture.GaussianMixture`.

    Rows are scaled to unit length first. A zero row has no direction, and pulls on no mean.

    Args:
        n_components: the number of components.
        assignment: "soft" weighs each point by its posterior; "hard" gives it to its likeliest component.
        shared_kappa: one κ for all components, as in the vMF mixture loss.
        n_init: restarts; the likeliest is kept.
        max_iter, tol: EM stops when the mean log-likelihood gains less than `tol`.
        max_kappa: the κ of a component whose points are identical, which would be infinite.
        random_state: for the starts and for `sample`.

    Attributes:
        weights_ (K,), means_ (K, d), kappas_ (K,), converged_, n_iter_, lower_bound_.
    """

    def __init__(
        self,
        n_components: int = 1,
        *,
        assignment: Literal["soft", "hard"] = "soft",
        shared_kappa: bool = False,
        n_init: int = 1,
        max_iter: int = 100,
        tol: float = 1e-4,
        max_kappa: float = 1e9,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.n_components = n_components
        self.assignment = assignment
        self.shared_kappa = shared_kappa
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.max_kappa = max_kappa
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: Any = None) -> Self:
        for name in ("n_components", "n_init", "max_iter"):
            check_scalar(getattr(self, name), name, Integral, min_val=1)
        for name in ("tol", "max_kappa"):
            check_scalar(getattr(self, name), name, Real, min_val=0)
        if self.assignment not in ("soft", "hard"):
            raise ValueError(f"assignment must be 'soft' or 'hard', not {self.assignment!r}")
        points = self._points(X, ensure_min_features=2, ensure_min_samples=self.n_components)
        random = check_random_state(self.random_state)
        runs = (self._run_em(points, random) for _ in range(self.n_init))
        self.lower_bound_, best, self.n_iter_, self.converged_ = max(runs, key=lambda run: run[0])
        self.weights_, self.means_, self.kappas_ = (
            best.weights.numpy(),
            best.means.numpy(),
            best.kappas.numpy(),
        )
        if not self.converged_:
            warnings.warn("EM did not converge: raise max_iter or tol", ConvergenceWarning, stacklevel=2)
        return self

    def fit_predict(self, X: ArrayLike, y: Any = None) -> np.ndarray:
        return self.fit(X).predict(X)

    def predict(self, X: ArrayLike) -> np.ndarray:
        return self._log_joint(X).argmax(1).numpy()

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        return self._log_joint(X).softmax(1).numpy()

    def score_samples(self, X: ArrayLike) -> np.ndarray:
        """The log density of each row on the unit sphere."""
        return self._log_joint(X).logsumexp(1).numpy()

    def score(self, X: ArrayLike, y: Any = None) -> float:
        return float(self.score_samples(X).mean())

    def bic(self, X: ArrayLike) -> float:
        """The Bayesian information criterion: lower is better."""
        scores = self.score_samples(X)
        return float(-2 * scores.sum() + self._free_parameters() * math.log(len(scores)))

    def aic(self, X: ArrayLike) -> float:
        return float(-2 * self.score_samples(X).sum() + 2 * self._free_parameters())

    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Points (n, d), and the component of each."""
        check_is_fitted(self)
        check_scalar(n_samples, "n_samples", Integral, min_val=1)
        random = check_random_state(self.random_state)
        labels = random.choice(len(self.weights_), n_samples, p=self.weights_)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(random.randint(2**31 - 1)))
            points = VonMisesFisher(
                torch.tensor(self.means_[labels]), torch.tensor(self.kappas_[labels])
            ).sample()
        return points.numpy(), labels

    def _free_parameters(self) -> int:
        count, dim = self.means_.shape
        return count * (dim - 1) + (1 if self.shared_kappa else count) + count - 1

    def _points(self, X: ArrayLike, **checks: Any) -> Tensor:
        return split_direction(torch.tensor(validate_data(self, X, dtype=np.float64, order="C", **checks)))[0]

    def _log_joint(self, X: ArrayLike) -> Tensor:
        check_is_fitted(self)
        fitted = _Components(*map(torch.tensor, (self.weights_, self.means_, self.kappas_)))
        return fitted.log_joint(self._points(X, reset=False))

    def _run_em(self, points: Tensor, random: np.random.RandomState) -> tuple[float, _Components, int, bool]:
        components, previous = self._start(points, random), -math.inf
        log_joint = components.log_joint(points)
        for iteration in range(1, self.max_iter + 1):
            hard = self.assignment == "hard"
            posterior = _one_hot(log_joint) if hard else log_joint.softmax(1)
            components = self._maximise(points, posterior, components, self.shared_kappa)
            log_joint = components.log_joint(points)
            likelihood = float((log_joint.amax(1) if hard else log_joint.logsumexp(1)).mean())
            if abs(likelihood - previous) <= self.tol:
                return likelihood, components, iteration, True
            previous = likelihood
        return previous, components, self.max_iter, False

    def _start(self, points: Tensor, random: np.random.RandomState) -> _Components:
        """Spherical k-means with one κ: with a κ each from the start, one component swallows the rest."""
        seeds = torch.tensor(kmeans_plusplus(points.numpy(), self.n_components, random_state=random)[0])
        seeds[~seeds.any(dim=1), 0] = 1
        components = _Components(torch.empty(0), seeds, seeds.new_zeros(len(seeds)))
        for _ in range(_SEEDING_STEPS):
            components = self._maximise(points, _one_hot(points @ components.means.T), components, True)
        return components

    def _maximise(self, points: Tensor, posterior: Tensor, before: _Components, shared: bool) -> _Components:
        counts = posterior.sum(0)
        means, lengths = split_direction(posterior.T @ points)
        r_bar = (
            (lengths.sum() / len(points)).expand(len(counts))
            if shared
            else lengths / counts.clamp_min(_EMPTY)
        )
        kappas = estimate_kappa(r_bar, points.shape[1]).clamp_max(self.max_kappa)
        return _Components(
            counts / counts.sum(),
            torch.where((lengths > _EMPTY)[:, None], means, before.means),
            kappas if shared else torch.where(counts > _EMPTY, kappas, before.kappas),
        )


def _one_hot(scores: Tensor) -> Tensor:
    return torch.zeros_like(scores).scatter_(1, scores.argmax(1, keepdim=True), 1)

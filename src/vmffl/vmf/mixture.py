"""A mixture of von Mises-Fisher distributions, fitted by EM (Banerjee et al., 2005; Eq. 6-7 of the paper)."""

import math
import warnings
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal, Self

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
from vmffl.vmf.normalizer import estimate_kappa, from_torch, log_normalizer
from vmffl.vmf.sphere import split_direction

_EMPTY = 1e-10  # A component with fewer points than this keeps its direction and κ.
_ONE_POINT = 1 - 1e-9  # Points whose mean is this long are all the same.
_K_MEANS_STEPS = 10
_SEED_LIMIT = 2**31 - 1


@dataclass(frozen=True)
class _Components:
    weights: Tensor  # (K,)
    means: Tensor  # (K, d)
    kappas: Tensor  # (K,)

    def log_joint(self, points: Tensor) -> Tensor:
        """Return log π_j + log vMF(x | μ_j, κ_j) for each point and component, (N, K)."""
        constant = self.weights.log() + log_normalizer(self.kappas, points.shape[1])
        return constant + self.kappas * (points @ self.means.T)


@dataclass(frozen=True)
class _Run:
    """The result of EM from one initialisation."""

    components: _Components
    log_likelihood: float  # The mean over the points.
    iterations: int
    converged: bool
    collapsed: int  # The number of components whose κ is fitted to a single point.


class VMFMixture(DensityMixin, BaseEstimator):
    """A mixture of von Mises-Fisher (vMF) distributions, for clustering and density estimation.

    It is fitted by expectation-maximisation (EM; Banerjee et al., 2005), and has the interface of
    `sklearn.mixture.GaussianMixture`. Each row is first normalised to unit length. A row of zeros has no
    direction, and does not affect any mean direction.

    The methods that use the fitted mixture raise scikit-learn's `NotFittedError` before `fit`. They raise
    `ValueError` if `X` is not finite or has the wrong dimension.

    Args:
        n_components: The number of components K.
        assignment: "soft" weights each point by its posterior probability for each component. "hard" assigns
            each point to its most probable component.
        shared_kappa: Use one concentration κ for all components, as the vMF mixture loss does.
        n_init: The number of random initialisations. The fit with the highest likelihood is kept. A fit in
            which a component collapsed onto a single point is kept only if that happened in all of them.
        max_iter: The maximum number of EM iterations for each initialisation.
        tol: EM stops when the mean log-likelihood changes by at most this value in one iteration.
        max_kappa: The upper limit of κ. Without it, a component whose points are identical would have an
            infinite κ.
        random_state: The seed or the generator for the initialisations and for `sample`. None uses NumPy's
            global generator.

    Attributes:
        weights_: The mixing weights, (K,), which sum to 1.
        means_: The mean directions, (K, d).
        kappas_: The concentrations, (K,).
        converged_: Whether EM converged for the fit that was kept.
        n_iter_: The number of EM iterations of that fit.
        lower_bound_: The mean log-likelihood of the training points under that fit. With hard assignment,
            each point counts only under its own component.

    Example:
        >>> import numpy as np
        >>> from vmffl.vmf import VMFMixture
        >>> noise = 0.1 * np.random.default_rng(0).standard_normal((100, 8))
        >>> points = np.repeat(np.eye(8)[:2], [70, 30], axis=0) + noise
        >>> mixture = VMFMixture(n_components=2, random_state=0).fit(points)
        >>> sorted(mixture.weights_.round(2).tolist())
        [0.3, 0.7]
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

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Fit the mixture by EM.

        It issues a `ConvergenceWarning` if EM did not converge, or if a component collapsed onto a single
        point.

        Args:
            X: The points, (N, d), with d ≥ 2 and at least `n_components` rows.
            y: Ignored. It exists for compatibility with scikit-learn.

        Returns:
            The fitted mixture itself.

        Raises:
            ValueError: `X` is too small or is not finite, or a parameter is out of range.
        """
        self._check_parameters()
        rows = validate_data(
            self,
            from_torch(X),
            dtype=np.float64,
            order="C",
            ensure_min_features=2,
            ensure_min_samples=self.n_components,
        )
        points = _unit_rows(rows)
        random = check_random_state(self.random_state)
        runs = (self._run_em(points, random) for _ in range(self.n_init))
        # A collapsed component's likelihood is bounded only by `max_kappa`, so it would always win.
        best = max(runs, key=lambda run: (not run.collapsed, run.log_likelihood))
        self.lower_bound_ = best.log_likelihood
        self.n_iter_ = best.iterations
        self.converged_ = best.converged
        self.weights_ = best.components.weights.numpy()
        self.means_ = best.components.means.numpy()
        self.kappas_ = best.components.kappas.numpy()
        if not self.converged_:
            warnings.warn("EM did not converge. Increase max_iter or tol.", ConvergenceWarning, stacklevel=2)
        if best.collapsed:
            warnings.warn(
                f"{best.collapsed} of {self.n_components} components collapsed onto a single point, so the "
                "likelihood, BIC and AIC are misleading. Reduce n_components, set shared_kappa=True or "
                "increase n_init.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def fit_predict(self, X: ArrayLike, y: object = None) -> np.ndarray:
        """Fit the mixture, and assign each point to a component.

        Args:
            X: The points, (N, d).
            y: Ignored. It exists for compatibility with scikit-learn.

        Returns:
            The index of each point's most probable component, (N,).
        """
        return self.fit(X).predict(X)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Assign each point to a component.

        Args:
            X: The points, (N, d).

        Returns:
            The index of each point's most probable component, (N,).
        """
        return self._log_joint(X).argmax(1).numpy()

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Compute the posterior probability of each component.

        Args:
            X: The points, (N, d).

        Returns:
            The probabilities, (N, K). Each row sums to 1.
        """
        return self._log_joint(X).softmax(1).numpy()

    def score_samples(self, X: ArrayLike) -> np.ndarray:
        """Compute the log density of each point under the mixture.

        Args:
            X: The points, (N, d).

        Returns:
            The log density of each point's direction on the unit sphere, (N,).
        """
        return self._log_joint(X).logsumexp(1).numpy()

    def score(self, X: ArrayLike, y: object = None) -> float:
        """Compute the mean log-likelihood of the points.

        Args:
            X: The points, (N, d).
            y: Ignored. It exists for compatibility with scikit-learn.

        Returns:
            The mean of `score_samples`. Higher is better.
        """
        return float(self.score_samples(X).mean())

    def bic(self, X: ArrayLike) -> float:
        """Compute the Bayesian information criterion (BIC), for choosing the number of components.

        Args:
            X: The points, (N, d).

        Returns:
            The criterion. Lower is better.
        """
        scores = self.score_samples(X)
        return float(-2 * scores.sum() + self._free_parameters() * math.log(len(scores)))

    def aic(self, X: ArrayLike) -> float:
        """Compute the Akaike information criterion (AIC), for choosing the number of components.

        Args:
            X: The points, (N, d).

        Returns:
            The criterion. Lower is better.
        """
        return float(-2 * self.score_samples(X).sum() + 2 * self._free_parameters())

    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Draw random points from the fitted mixture.

        Args:
            n_samples: The number of points, at least 1.

        Returns:
            The unit vectors, (n_samples, d), and the index of each one's component, (n_samples,).
        """
        check_is_fitted(self)
        check_scalar(n_samples, "n_samples", Integral, min_val=1)
        random = check_random_state(self.random_state)
        labels = random.choice(len(self.weights_), n_samples, p=self.weights_)
        with torch.random.fork_rng(devices=[]):  # This restores the caller's generator afterwards.
            torch.default_generator.manual_seed(int(random.randint(_SEED_LIMIT)))
            means = torch.tensor(self.means_[labels])
            kappas = torch.tensor(self.kappas_[labels])
            points = VonMisesFisher(means, kappas).sample()
        return points.numpy(), labels

    def _check_parameters(self) -> None:
        check_scalar(self.n_components, "n_components", Integral, min_val=1)
        check_scalar(self.n_init, "n_init", Integral, min_val=1)
        check_scalar(self.max_iter, "max_iter", Integral, min_val=1)
        check_scalar(self.tol, "tol", Real, min_val=0)
        check_scalar(self.max_kappa, "max_kappa", Real, min_val=0)
        if self.assignment not in ("soft", "hard"):
            raise ValueError(f"assignment must be 'soft' or 'hard', not {self.assignment!r}")

    def _free_parameters(self) -> int:
        count, dim = self.means_.shape
        in_means = count * (dim - 1)  # Each has unit length.
        in_kappas = 1 if self.shared_kappa else count
        in_weights = count - 1  # They sum to 1.
        return in_means + in_kappas + in_weights

    def _log_joint(self, X: ArrayLike) -> Tensor:
        check_is_fitted(self)
        fitted = _Components(
            torch.tensor(self.weights_), torch.tensor(self.means_), torch.tensor(self.kappas_)
        )
        points = _unit_rows(validate_data(self, from_torch(X), dtype=np.float64, order="C", reset=False))
        return fitted.log_joint(points)

    def _run_em(self, points: Tensor, random: np.random.RandomState) -> _Run:
        is_hard = self.assignment == "hard"
        components = self._initial_components(points, random)
        log_joint = components.log_joint(points)
        log_likelihood = -math.inf
        iterations = 0
        converged = False
        while not converged and iterations < self.max_iter:
            posterior = _one_hot(log_joint) if is_hard else log_joint.softmax(1)
            components = self._maximise(points, posterior, components, shared_kappa=self.shared_kappa)
            log_joint = components.log_joint(points)
            previous = log_likelihood
            log_likelihood = float((log_joint.amax(1) if is_hard else log_joint.logsumexp(1)).mean())
            converged = bool(abs(log_likelihood - previous) <= self.tol)
            iterations += 1
        collapsed = self._count_collapsed(points, log_joint)
        return _Run(components, log_likelihood, iterations, converged, collapsed)

    def _count_collapsed(self, points: Tensor, log_joint: Tensor) -> int:
        """Return the number of components whose κ is fitted to one point, or to copies of it."""
        members = _one_hot(log_joint)
        counts = members.sum(0)
        lengths = (members.T @ points).norm(dim=1)
        is_used = counts > 0
        is_one_point = lengths[is_used] >= _ONE_POINT * counts[is_used]
        if self.shared_kappa and not is_one_point.all():  # The other components keep κ finite.
            return 0
        return int(is_one_point.sum())

    def _initial_components(self, points: Tensor, random: np.random.RandomState) -> _Components:
        """Run spherical k-means with a shared κ. With separate ones, one component would take every point."""
        centers, _ = kmeans_plusplus(points.numpy(), self.n_components, random_state=random)
        means = torch.tensor(centers)
        is_zero = ~means.any(dim=1)
        means[is_zero, 0] = 1  # A zero row has no direction, so it gets the first axis.
        components = _Components(weights=torch.empty(0), means=means, kappas=means.new_zeros(len(means)))
        for _ in range(_K_MEANS_STEPS):
            nearest = _one_hot(points @ components.means.T)
            components = self._maximise(points, nearest, components, shared_kappa=True)
        return components

    def _maximise(
        self, points: Tensor, posterior: Tensor, previous: _Components, *, shared_kappa: bool
    ) -> _Components:
        """Take EM's M step, given each point's posterior (N, K)."""
        counts = posterior.sum(0)
        means, lengths = split_direction(posterior.T @ points)
        means = torch.where((lengths > _EMPTY)[:, None], means, previous.means)
        if shared_kappa:
            r_bar = (lengths.sum() / len(points)).expand(len(counts))
        else:
            r_bar = lengths / counts.clamp_min(_EMPTY)
        kappas = estimate_kappa(r_bar, points.shape[1]).clamp_max(self.max_kappa)
        if not shared_kappa:
            kappas = torch.where(counts > _EMPTY, kappas, previous.kappas)
        return _Components(counts / counts.sum(), means, kappas)


def _unit_rows(rows: np.ndarray) -> Tensor:
    return split_direction(torch.tensor(rows))[0]


def _one_hot(scores: Tensor) -> Tensor:
    """Return 1 at the largest score of each row, and 0 elsewhere."""
    return torch.zeros_like(scores).scatter_(1, scores.argmax(1, keepdim=True), 1)

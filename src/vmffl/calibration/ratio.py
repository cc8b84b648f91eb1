"""Fitting a likelihood ratio to labelled faces, by logistic regression on their pairs."""

import logging
import math
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from vmffl.benchmarks.description import sample_all_pairs
from vmffl.calibration.samples import embed_clean, embed_degraded, few_of_each, rows_with_genuine_pairs
from vmffl.data.crops import Crops
from vmffl.embeddings import Embeddings
from vmffl.embeddings.decisions import below_kappa
from vmffl.embeddings.scores import LikelihoodRatio, line_weights, pool, score_pairs
from vmffl.metrics import cllr, min_cllr
from vmffl.model import FaceModel

logger = logging.getLogger(__name__)

# With fewer identities, the lowest ratio that the data support would hardly decide a pair at 10 to 1.
FEWEST_IDENTITIES = 20
FOLDS = 5

_MOST_FACES_PER_IDENTITY = 10
_MOST_FACES = 10_000  # More would hardly change so few coefficients.
_FEW_LOW_KAPPA = 0.05  # About 1% of clean faces have a low κ, and over a quarter of half-degraded ones.
_MOST_PAIRS = 500_000  # Of each kind.
_KAPPA_QUANTILES = (0.1, 0.9)  # Of the faces' κ: where a face counts as wholly poor, and as wholly good.
_LEAST_KAPPA_RANGE = 1e-3  # Relative. A κ that varies less carries no information.
_LEAST_DEVIATION = 1e-6  # It stands in for the standard deviation of cosines that are all equal.
# The lines are shrunk towards their mean by this, divided by the number of identities. That keeps a line
# sensible when a small set has few pairs for it.
_SHRINKAGE = 0.1
_DIGITS = 4  # Of the stored coefficients.


@dataclass(frozen=True)
class LabelledPairs:
    """Scored pairs of faces. `kappa` and `identities` are (2, N), with a row for each side."""

    cosines: np.ndarray
    kappa: np.ndarray | None
    identities: np.ndarray

    @classmethod
    def among(cls, faces: Embeddings, labels: np.ndarray, images: np.ndarray) -> "LabelledPairs":
        """Return a sample of all pairs. Two versions of one image, which `images` numbers, make no pair."""
        rows = np.arange(len(faces))
        pairs = sample_all_pairs(rows, labels, _MOST_PAIRS, _MOST_PAIRS).pairs
        pairs = pairs.where(images[pairs.left] != images[pairs.right])
        sides = np.stack([pairs.left, pairs.right])
        cosines = score_pairs(pool(faces, rows), pairs.left, pairs.right, "cosine")
        return cls(cosines, None if faces.kappa is None else faces.kappa[sides], labels[sides])

    @property
    def same(self) -> np.ndarray:
        """Whether each pair is genuine."""
        return self.identities[0] == self.identities[1]

    def where(self, kept: np.ndarray) -> "LabelledPairs":
        """Return the pairs that a mask selects."""
        kappa = None if self.kappa is None else self.kappa[:, kept]
        return LabelledPairs(self.cosines[kept], kappa, self.identities[:, kept])


@dataclass(frozen=True)
class CrossValidation:
    """How good the ratio is on identities that it was not fitted on."""

    identities: int
    cllr: float
    min_cllr: float


def shortage_of_identities(labels: np.ndarray) -> str | None:
    """Return why faces with these labels are too few for a likelihood ratio, or None if they are enough."""
    count = np.count_nonzero(np.bincount(labels) > 1)
    if count >= FEWEST_IDENTITIES:
        return None
    return (
        f"a likelihood ratio needs {FEWEST_IDENTITIES} identities with two or more faces each, but this set "
        f"has {count}"
    )


def pairs_of_crops(model: FaceModel, crops: Crops, indices: np.ndarray, labels: np.ndarray) -> LabelledPairs:
    """Embed each crop clean and degraded, so that the pairs have no, one or two degraded faces."""
    rows = _chosen_rows(labels)
    clean = embed_clean(model, crops, indices[rows])
    degraded = embed_degraded(model, crops, indices[rows], seed=0, share=1).faces
    both = np.tile(rows, 2)
    return LabelledPairs.among(Embeddings.join([clean, degraded]), labels[both], images=both)


def pairs_of_embeddings(model: FaceModel, faces: Embeddings, labels: np.ndarray) -> LabelledPairs:
    """Return pairs of the faces as they are, with a warning if few of them have a low κ."""
    rows = _chosen_rows(labels)
    faces = faces.take(rows)
    limit = model.card.unsure_below
    if faces.kappa is not None and limit is not None:
        low_count = np.count_nonzero(below_kappa(faces.kappa, limit, len(faces)))
        if low_count < _FEW_LOW_KAPPA * len(faces):
            logger.warning(
                f"only {low_count:,} of {len(faces):,} faces have a low κ (below {limit:.1f}), so the "
                "likelihood ratio will be overconfident for low-quality images. Add some low-quality images, "
                "or calibrate on the folder of images instead"
            )
    return LabelledPairs.among(faces, labels[rows], images=rows)


def _chosen_rows(labels: np.ndarray) -> np.ndarray:
    """Return a seeded choice of identities that have genuine pairs, and of a few faces of each."""
    random = np.random.default_rng(0)
    rows = random.permutation(rows_with_genuine_pairs(labels))
    shuffled_labels = random.permutation(labels.max() + 1)[labels[rows]]
    return np.sort(rows[few_of_each(shuffled_labels, _MOST_FACES_PER_IDENTITY, _MOST_FACES)])


def fit_ratio(pairs: LabelledPairs, fitted_on: str) -> LikelihoodRatio:
    """Return the ratio with the lowest Cllr on these pairs. `fitted_on` names their data set."""
    identity_count = len(np.unique(pairs.identities[0, pairs.same]))
    kappa_range = _kappa_range(pairs.kappa)
    blend = line_weights(kappa_range, pairs.kappa, len(pairs.cosines))
    # Models use very different parts of the cosine's range, so the regression gets standard scores.
    centre = pairs.cosines.mean()
    deviation = max(pairs.cosines.std(), _LEAST_DEVIATION)
    slopes, intercepts = _fit_lines((pairs.cosines - centre) / deviation, blend, pairs, identity_count)
    slopes = slopes / deviation
    intercepts = intercepts - slopes * centre

    # N independent trials cannot show a rate below 1/N, and the pairs of one identity are not independent.
    impostor_trials = min(math.comb(identity_count, 2), int((~pairs.same).sum()))
    lowest, highest = _rounded(np.log10([1 / identity_count, impostor_trials]))
    return LikelihoodRatio(
        kappa_range=kappa_range,
        slopes=_rounded(slopes / math.log(10)),
        intercepts=_rounded(intercepts / math.log(10)),
        bounds=(lowest, highest),
        fitted_on=fitted_on,
    )


def cross_validate(pairs: LabelledPairs) -> CrossValidation:
    """Score the pairs within each fold of the identities by a ratio that is fitted on the other folds."""
    identities = np.unique(pairs.identities)
    folds = np.searchsorted(identities, pairs.identities) % FOLDS
    log10_lrs = []
    same = []
    for fold in range(FOLDS):
        ratio = fit_ratio(pairs.where((folds != fold).all(axis=0)), fitted_on="the other folds")
        test = pairs.where((folds == fold).all(axis=0))
        log10_lrs.append(ratio(test.cosines, test.kappa))
        same.append(test.same)
    results = np.concatenate(log10_lrs), np.concatenate(same)
    return CrossValidation(len(identities), cllr(*results), min_cllr(*results))


def _kappa_range(kappa: np.ndarray | None) -> tuple[float, float] | None:
    if kappa is None:
        return None
    poor, good = _rounded(np.quantile(kappa.astype(np.float64), _KAPPA_QUANTILES))
    return (poor, good) if good - poor > _LEAST_KAPPA_RANGE * good else None


def _fit_lines(
    scores: np.ndarray, blend: np.ndarray, pairs: LabelledPairs, identity_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the slope and the intercept of each line, in natural logarithms of the ratio.

    This is not scikit-learn's logistic regression, because that cannot keep the slopes from being negative.
    """
    features = np.hstack([blend * scores[:, None], blend])
    weights = _pair_weights(pairs)
    # Platt's soft targets keep the slopes finite when a small set has no errors at all.
    doubt = 1 / (identity_count + 2)
    targets = np.where(pairs.same, 1 - doubt, doubt)
    shrinkage = _SHRINKAGE / identity_count

    def loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        logits = features @ parameters
        loss = weights @ (np.logaddexp(0, logits) - targets * logits)
        gradient = (weights * (expit(logits) - targets)) @ features
        by_line = parameters.reshape(2, -1)
        spread = (by_line - by_line.mean(axis=1, keepdims=True)).ravel()
        return loss + shrinkage * spread @ spread, gradient + 2 * shrinkage * spread

    lines = blend.shape[1]
    limits = [(0, None)] * lines + [(None, None)] * lines
    fit = minimize(
        loss_and_gradient, np.zeros(2 * lines), jac=True, method="L-BFGS-B", bounds=limits, tol=1e-9
    )
    return fit.x[:lines], fit.x[lines:]


def _pair_weights(pairs: LabelledPairs) -> np.ndarray:
    """Give each kind of pair half of the weight, so that the regression's log odds are the log ratio.

    Among the genuine pairs, every identity counts equally.
    """
    same = pairs.same
    _, identity_of_pair, pair_counts = np.unique(
        pairs.identities[0, same], return_inverse=True, return_counts=True
    )
    weights = np.full(len(same), 0.5 / np.count_nonzero(~same))
    weights[same] = 0.5 / (len(pair_counts) * pair_counts[identity_of_pair])
    return weights


def _rounded(values: np.ndarray) -> tuple[float, ...]:
    return tuple(values.round(_DIGITS).tolist())

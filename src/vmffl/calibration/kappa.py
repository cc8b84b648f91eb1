"""Fitting a model's confidence κ, from the length of its feature or for a newly trained head.

Both are fitted so that the mutual likelihood score separates identities as well as possible, on clean and
degraded faces.
"""

import logging
import math
from itertools import product

import numpy as np
import torch

from vmffl.calibration.samples import embed_clean, embed_degraded, few_of_each, rows_with_genuine_pairs
from vmffl.data.crops import Crops
from vmffl.embeddings import Embeddings
from vmffl.embeddings.calibration import LengthKappa
from vmffl.errors import InputError
from vmffl.metrics import Scores
from vmffl.model import FaceModel
from vmffl.vmf import mutual_likelihood_from_cosine

logger = logging.getLogger(__name__)

_FARS = (0.1, 0.01, 0.001)
_MOST_IMPOSTOR_PAIRS = 200_000  # Every pair is scored again for each candidate κ.
_UNSURE_SHARE = 0.01  # This fraction of clean faces falls below the limit for a low κ.
# The candidates for the three numbers of a LengthKappa.
_CEILINGS_PER_DIMENSION = (0.5, 1, 2, 4, 8)
_LENGTH_QUANTILES = (0.01, 0.05, 0.2, 0.5)  # Of the clean faces' feature lengths.
_POWERS = (2, 4, 8, 16)
# Feature lengths whose range is below this fraction of the longest count as constant.
_LEAST_RELATIVE_RANGE = 1e-3
# The candidates for a typical face's κ / d with a head, from 32 down to 1/32.
_LEVELS = [2 ** (-step / 4) for step in range(-20, 21)]


class Merit:
    """How well a score separates these identities: its AUC plus its TAR at three FARs. Higher is better.

    It uses every genuine pair, and a fixed random sample of the impostor pairs.
    """

    def __init__(self, faces: Embeddings, labels: np.ndarray) -> None:
        left, right = np.triu_indices(len(labels), 1)
        is_genuine = labels[left] == labels[right]
        sampled_share = _MOST_IMPOSTOR_PAIRS / len(is_genuine)
        is_sampled = np.random.default_rng(0).random(len(is_genuine)) < sampled_share
        kept = is_genuine | is_sampled
        self._left = left[kept]
        self._right = right[kept]
        self._is_genuine = is_genuine[kept]
        all_cosines = faces.embeddings @ faces.embeddings.T
        self._cosines = all_cosines[self._left, self._right]
        self._dim = faces.embeddings.shape[1]

    def of_cosine(self) -> float:
        """Return the merit of the cosine, which uses no κ."""
        return self._of_scores(self._cosines)

    def of_kappa(self, kappa: np.ndarray) -> float:
        """Return the merit of the mutual likelihood score, given one κ for each face."""
        scores = mutual_likelihood_from_cosine(
            torch.from_numpy(self._cosines),
            torch.from_numpy(kappa[self._left]),
            torch.from_numpy(kappa[self._right]),
            self._dim,
        )
        return self._of_scores(scores.numpy())

    def _of_scores(self, pair_scores: np.ndarray) -> float:
        scores = Scores.of(pair_scores[self._is_genuine], pair_scores[~self._is_genuine])
        tars = [scores.tar_at_far(far) for far in _FARS]  # None where there are too few impostor pairs.
        return scores.auc() + sum(tar for tar in tars if tar is not None)


class ConstantLength(InputError):
    """The model normalises its features, so their length cannot give a κ."""


def calibrate_length(model: FaceModel, crops: Crops, indices: np.ndarray, labels: np.ndarray) -> None:
    """Fit a LengthKappa to the crops at `indices`, and put it in the model card with the unsure limit."""
    rows = rows_with_genuine_pairs(labels)
    rows = rows[few_of_each(labels[rows])]
    indices = indices[rows]
    labels = labels[rows]
    if len(np.unique(labels)) < 2:
        raise InputError("calibration needs at least two identities with two or more images each")

    clean = embed_clean(model, crops, indices)
    degraded = embed_degraded(model, crops, indices, seed=0).faces
    assert clean.norms is not None
    assert degraded.norms is not None
    if np.ptp(degraded.norms) < _LEAST_RELATIVE_RANGE * degraded.norms.max():
        raise ConstantLength(
            "this model's features all have the same length, so κ cannot be derived from the length. "
            "Train a κ head instead"
        )

    clean_merit = Merit(clean, labels)
    degraded_merit = Merit(degraded, labels)
    ceilings = [clean.embeddings.shape[1] * factor for factor in _CEILINGS_PER_DIMENSION]
    lengths = np.quantile(clean.norms, _LENGTH_QUANTILES).tolist()
    candidates = [
        LengthKappa(ceiling=ceiling, length=length, power=power)
        for ceiling, length, power in product(ceilings, lengths, _POWERS)
    ]
    length_kappa = _best_candidate(candidates, clean_merit, clean.norms, degraded_merit, degraded.norms)
    limit = float(np.quantile(length_kappa(clean.norms), _UNSURE_SHARE))
    earlier = model.card
    fitted = {"length_kappa": length_kappa, "unsure_below": limit}
    model.card = earlier.without_kappa().model_copy(update=fitted)
    if earlier.threshold is not None and model.card.threshold is None:
        logger.warning(
            "the model's threshold is dropped, because it was chosen for the earlier κ. "
            "Store a new one with `vmffl eval --store-threshold`"
        )
    if earlier.likelihood_ratio is not None and model.card.likelihood_ratio is None:
        logger.info(
            "The model's earlier likelihood ratio is dropped, because it was fitted for the earlier κ"
        )
    if degraded_merit.of_kappa(length_kappa(degraded.norms)) <= degraded_merit.of_cosine():
        logger.warning(
            "this model's feature length is a poor measure of face quality. A κ head would give a better κ"
        )
    logger.info(
        f"Fitted κ = {length_kappa} on {len(rows):,} faces. A κ below {limit:.1f} counts as low confidence"
    )


def _best_candidate(
    candidates: list[LengthKappa],
    clean_merit: Merit,
    clean_norms: np.ndarray,
    degraded_merit: Merit,
    degraded_norms: np.ndarray,
) -> LengthKappa:
    """Return the best on degraded faces, among the candidates that lose least to the cosine on clean ones."""
    cosine_merit = clean_merit.of_cosine()

    def preference(candidate: LengthKappa) -> tuple[float, float]:
        gain_on_clean = clean_merit.of_kappa(candidate(clean_norms)) - cosine_merit
        # All candidates that lose nothing tie on the first number, so the second decides among them.
        return min(gain_on_clean, 0), degraded_merit.of_kappa(candidate(degraded_norms))

    return max(candidates, key=preference)


def calibrate_head(
    model: FaceModel, crops: Crops, indices: np.ndarray, labels: np.ndarray, can_scale: bool
) -> None:
    """Fit a new head's κ to the mutual likelihood score, and set the κ below which a face is unsure.

    The head has learned how close a face lies to an identity that the backbone has memorised. New identities
    scatter more, however sharp the image, so a typical face's variance 1/κ is added to every face's. Then κ
    is scaled, if `can_scale` says that the faces are of unseen identities and give both kinds of pair.
    """
    head = model.encoder.head
    assert head is not None
    clean = embed_clean(model, crops, indices)
    assert clean.kappa is not None
    median_kappa = float(np.median(clean.kappa))

    # From here on the head adds that variance itself. The clean faces are embedded already, so add it here.
    head.ceiling.fill_(math.log(median_kappa))
    clean_kappa = 1 / (1 / clean.kappa + 1 / median_kappa)
    typical_kappa = median_kappa / 2

    if can_scale:
        degraded = embed_degraded(model, crops, indices, seed=0).faces
        scales = [level * model.encoder.traits.dim / typical_kappa for level in _LEVELS]
        scale = _best_scale(scales, clean, clean_kappa, degraded, labels)
    else:
        scale = 1.0
        logger.warning(
            "κ is not scaled, because too few identities are held out. The limit for a low κ comes from "
            "identities that the network was trained on. Add at least two identities that the network was "
            "not trained on to the data"
        )

    head.offset += math.log(scale)
    limit = scale * float(np.quantile(clean_kappa, _UNSURE_SHARE))
    model.card = model.card.model_copy(update={"unsure_below": limit})
    logger.info(
        f"A typical face has κ = {scale * typical_kappa:.1f}. A κ below {limit:.1f} counts as low confidence"
    )


def _best_scale(
    scales: list[float], clean: Embeddings, clean_kappa: np.ndarray, degraded: Embeddings, labels: np.ndarray
) -> float:
    """Return the factor for κ that does best on the clean and the degraded faces together."""
    degraded_kappa = degraded.kappa
    assert degraded_kappa is not None
    clean_merit = Merit(clean, labels)
    degraded_merit = Merit(degraded, labels)

    def total_merit(scale: float) -> float:
        return clean_merit.of_kappa(scale * clean_kappa) + degraded_merit.of_kappa(scale * degraded_kappa)

    return max(scales, key=total_merit)

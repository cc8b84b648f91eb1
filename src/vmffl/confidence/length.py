"""Giving a model without a confidence head a κ from the length of its feature."""

import logging
from itertools import product

import numpy as np

from vmffl.confidence.degraded import embed_degraded
from vmffl.confidence.merit import Merit
from vmffl.confidence.selection import few_of_each, rows_with_genuine_pairs
from vmffl.confidence.unsure import unsure_limit
from vmffl.data.crops import Crops
from vmffl.embeddings import Embeddings
from vmffl.errors import InputError
from vmffl.model import FaceModel
from vmffl.model.spec import LengthKappa

logger = logging.getLogger(__name__)
# The candidates for the three numbers of a LengthKappa.
_CEILINGS_PER_DIMENSION = (0.5, 1, 2, 4, 8)
_LENGTH_QUANTILES = (0.01, 0.05, 0.2, 0.5)  # Of the clean faces' feature lengths.
_POWERS = (2, 4, 8, 16)
# Feature lengths whose range is below this fraction of the longest count as constant.
_LEAST_RELATIVE_RANGE = 1e-3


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

    clean = Embeddings.join(model.embed_stored(crops, indices))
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
    candidates = _candidates(clean.norms, dim=clean.embeddings.shape[1])
    length_kappa = _best_candidate(candidates, clean_merit, clean.norms, degraded_merit, degraded.norms)
    limit = unsure_limit(length_kappa(clean.norms))
    _update_card(model, length_kappa, limit)
    if degraded_merit.of_kappa(length_kappa(degraded.norms)) <= degraded_merit.of_cosine():
        logger.warning(
            "this model's feature length is a poor measure of face quality. A κ head would give a better κ"
        )
    logger.info(
        f"Fitted κ = {length_kappa} on {len(rows):,} faces. A κ below {limit:.1f} counts as low confidence"
    )


def _candidates(clean_norms: np.ndarray, dim: int) -> list[LengthKappa]:
    ceilings = [dim * factor for factor in _CEILINGS_PER_DIMENSION]
    lengths = np.quantile(clean_norms, _LENGTH_QUANTILES).tolist()
    return [
        LengthKappa(ceiling=ceiling, length=length, power=power)
        for ceiling, length, power in product(ceilings, lengths, _POWERS)
    ]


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


def _update_card(model: FaceModel, length_kappa: LengthKappa, limit: float) -> None:
    threshold = model.card.threshold
    if threshold is not None and (threshold.score == "mls" or threshold.pool == "kappa"):
        logger.warning(
            "the model's threshold is dropped, because it was chosen for the earlier κ. "
            "Store a new one with `vmffl eval --store-threshold`"
        )
        threshold = None
    if model.card.likelihood_ratio is not None and model.card.likelihood_ratio.uses_kappa:
        logger.info(
            "The model's earlier likelihood ratio is dropped, because it was fitted for the earlier κ"
        )
        model.use_ratio(None)
    model.card = model.card.model_copy(
        update={"length_kappa": length_kappa, "unsure_below": limit, "threshold": threshold}
    )

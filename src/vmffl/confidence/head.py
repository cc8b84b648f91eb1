"""Calibrating the κ of a newly trained confidence head."""

import logging
import math

import numpy as np

from vmffl.confidence.degraded import embed_degraded
from vmffl.confidence.merit import Merit
from vmffl.confidence.unsure import unsure_limit
from vmffl.data.crops import Crops
from vmffl.embeddings import Embeddings
from vmffl.model import FaceModel

logger = logging.getLogger(__name__)
# Candidates for a typical face's κ / d, from 32 down to 1/32. They do not depend on the head's own scale.
_LEVELS = [2 ** (-step / 4) for step in range(-20, 21)]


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
    clean = Embeddings.join(model.embed_stored(crops, indices))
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
    limit = scale * unsure_limit(clean_kappa)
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

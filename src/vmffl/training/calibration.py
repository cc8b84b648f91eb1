"""Calibrating a trained confidence head on people whom its backbone never saw."""

import logging
import math

import numpy as np

from vmffl.confidence.fitting import UNSURE_SHARE, Merit, embed_degraded, few_of_each
from vmffl.embeddings import Embeddings
from vmffl.model import FaceModel
from vmffl.training.dataset import TrainingData

logger = logging.getLogger(__name__)
# A typical face's κ / d is sought among these, so that the head's own scale does not matter.
_LEVELS = [2 ** (-step / 4) for step in range(-20, 21)]


def calibrate(model: FaceModel, data: TrainingData) -> None:
    """Fit a new head's κ to the mutual likelihood score, and set the κ below which a face is unsure.

    The head has learned how close a face lies to a person whom the backbone has memorised. New people scatter
    more, however sharp the picture, so a typical face's variance 1/κ is added to all. Then κ is scaled.
    """
    head, scale = model.encoder.head, 1.0
    assert head is not None
    faces = data.unseen if data.unseen.has_both_kinds_of_pair else data.train
    faces = faces.where(few_of_each(faces.labels))
    clean = Embeddings.join(model.embed_stored(data.crops, faces.indices))
    assert clean.kappa is not None
    typical = float(np.median(clean.kappa))
    head.ceiling.fill_(math.log(typical))
    kappa = 1 / (1 / clean.kappa + 1 / typical)
    if data.unseen.has_both_kinds_of_pair and faces.has_both_kinds_of_pair:
        degraded = embed_degraded(model, data.crops, faces.indices, seed=0)[0]
        assert degraded.kappa is not None
        tests = (Merit(clean, faces.labels), kappa), (Merit(degraded, faces.labels), degraded.kappa)
        scales = [level * model.encoder.traits.dim / (typical / 2) for level in _LEVELS]
        scale = max(scales, key=lambda scale: sum(merit(scale * values) for merit, values in tests))
    else:
        logger.warning(
            "κ is not scaled, and its limit comes from people whom the network has seen, since too few "
            "are held out: add two or more people whom it has not seen to the data"
        )
    head.offset += math.log(scale)
    limit = scale * float(np.quantile(kappa, UNSURE_SHARE))
    model.card = model.card.model_copy(update={"unsure_below": limit})
    logger.info(f"A typical face has κ {scale * typical / 2:.1f}; one below {limit:.1f} is unsure")

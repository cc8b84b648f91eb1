"""Calibrating a trained confidence head on people whom its backbone never saw."""

import logging
import math
from dataclasses import replace

import numpy as np
import torch

from vmffl.benchmarks import Benchmark, all_pairs_of
from vmffl.data.crops import Crops
from vmffl.data.degrade import KINDS, degrade
from vmffl.embeddings import Embeddings
from vmffl.evaluation import evaluate
from vmffl.model import FaceModel
from vmffl.model.preprocessing import to_input, to_pixels
from vmffl.training.dataset import Split, TrainingData

logger = logging.getLogger(__name__)
_BATCH = 64
_MOST_FACES, _MOST_OF_A_PERSON = 2000, 20
# A typical face's κ / d is sought among these, so that the head's own scale does not matter.
_LEVELS = [2 ** (-step / 4) for step in range(-20, 21)]
_UNSURE_SHARE = 0.01  # of faces as they are, not degraded
_LEAST_SEVERITY = 0.2


def embed_degraded(
    model: FaceModel, crops: Crops, indices: np.ndarray, seed: int
) -> tuple[Embeddings, np.ndarray, np.ndarray]:
    """Embed with about half of the crops degraded. Also returns each one's kind and severity, 0 if clean."""
    draws = torch.from_numpy(np.random.default_rng(seed).random((len(indices), 6), np.float32))
    kinds = (draws[:, 0] * len(KINDS)).floor()
    severity = (_LEAST_SEVERITY + (1 - _LEAST_SEVERITY) * draws[:, 1]) * (draws[:, 2] < 0.5)
    parts = []
    for start in range(0, len(indices), _BATCH):
        rows = slice(start, start + _BATCH)
        images = to_input(torch.from_numpy(crops.take(indices[rows])))
        images = degrade(images, kinds[rows], severity[rows], draws[rows, 3:])
        parts.append(model.embed_crops(to_pixels(images).numpy()))
    return Embeddings.join(parts), kinds.numpy(), severity.numpy()


def calibrate(model: FaceModel, data: TrainingData) -> None:
    """Fit a new head's κ to the mutual likelihood score, and set the κ below which a face is unsure.

    The head has learned how close a face lies to a person whom the backbone has memorised. New people scatter
    more, however sharp the picture, so a typical face's variance 1/κ is added to all. Then κ is scaled.
    """
    head, scale = model.encoder.head, 1.0
    assert head is not None
    faces = _sample(data.unseen if data.unseen.has_both_kinds_of_pair else data.train)
    clean = Embeddings.join(model.embed_stored(data.crops, faces.indices))
    assert clean.kappa is not None
    typical = float(np.median(clean.kappa))
    head.ceiling.fill_(math.log(typical))
    kappa = 1 / (1 / clean.kappa + 1 / typical)
    clean = replace(clean, kappa=kappa)
    if data.unseen.has_both_kinds_of_pair:
        degraded = embed_degraded(model, data.crops, faces.indices, seed=0)[0]
        pairs = all_pairs_of("held-out people", faces.labels)
        scales = [level * model.encoder.traits.dim / (typical / 2) for level in _LEVELS]
        scale = max(scales, key=lambda scale: sum(_merit(pairs, part, scale) for part in (clean, degraded)))
    else:
        logger.warning(
            "κ is not scaled, and its limit comes from people whom the network has seen, since too few "
            "are held out: add two or more people whom it has not seen to the data"
        )
    head.offset += math.log(scale)
    limit = scale * float(np.quantile(kappa, _UNSURE_SHARE))
    model.card = model.card.model_copy(update={"unsure_below": limit})
    logger.info(f"A typical face has κ {scale * typical / 2:.1f}; one below {limit:.1f} is unsure")


def _sample(faces: Split) -> Split:
    """A few faces of each person, so that nobody with many decides alone."""
    faces = faces.where(np.argsort(faces.labels, kind="stable"))
    place_in_person = np.arange(len(faces)) - np.searchsorted(faces.labels, faces.labels)
    return faces.where(place_in_person < _MOST_OF_A_PERSON).where(slice(_MOST_FACES))


def _merit(pairs: Benchmark, faces: Embeddings, scale: float) -> float:
    assert faces.kappa is not None
    figures = evaluate(pairs, replace(faces, kappa=scale * faces.kappa), "mls").figures
    return figures["auc"] + sum(figures["tar_at_far"][far] or 0 for far in ("0.1", "0.01", "0.001"))

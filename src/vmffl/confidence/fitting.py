"""Fitting κ to the mutual likelihood score, on labelled faces as they are and half degraded."""

import logging
from itertools import product

import numpy as np
import torch

from vmffl.data.crops import CachedCrops, Crops
from vmffl.data.degrade import KINDS, degrade
from vmffl.embeddings import Embeddings
from vmffl.errors import InputError
from vmffl.evaluation import BenchmarkSettings, open_benchmark
from vmffl.evaluation.faces import overlap_note
from vmffl.metrics import Scores
from vmffl.model import FaceModel
from vmffl.model.preprocessing import to_input, to_pixels
from vmffl.model.spec import LengthKappa
from vmffl.vmf import mutual_likelihood_from_cosine

logger = logging.getLogger(__name__)
UNSURE_SHARE = 0.01  # of faces as they are, not degraded
_BATCH = 64
_MOST_FACES, _MOST_OF_A_PERSON, _MOST_IMPOSTORS = 2000, 20, 200_000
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


def few_of_each(
    labels: np.ndarray, most: int = _MOST_OF_A_PERSON, in_all: int | None = _MOST_FACES
) -> np.ndarray:
    """The rows of a few faces of each person, so that nobody with many decides alone."""
    order = np.argsort(labels, kind="stable")
    place_in_person = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    return order[place_in_person < most][:in_all]


class Merit:
    """How well faces are told apart, by AUC and three TARs, on a sample of their impostor pairs."""

    def __init__(self, faces: Embeddings, labels: np.ndarray) -> None:
        left, right = np.triu_indices(len(labels), 1)
        same = labels[left] == labels[right]
        kept = same | (np.random.default_rng(0).random(len(same)) < _MOST_IMPOSTORS / len(same))
        self._left, self._right, self._same = left[kept], right[kept], same[kept]
        self._cosines, self._dim = (
            (faces.embeddings @ faces.embeddings.T)[self._left, self._right],
            faces.embeddings.shape[1],
        )

    def __call__(self, kappa: np.ndarray | None) -> float:
        """By the mutual likelihood score with these κ; with none, by cosine."""
        values = self._cosines
        if kappa is not None:
            cosines, first, second = map(torch.from_numpy, (values, kappa[self._left], kappa[self._right]))
            values = mutual_likelihood_from_cosine(cosines, first, second, self._dim).numpy()
        scores = Scores.of(values[self._same], values[~self._same])
        return scores.auc() + sum(scores.tar_at_far(far) or 0 for far in (0.1, 0.01, 0.001))


def calibrate_length(model: FaceModel, crops: Crops, indices: np.ndarray, labels: np.ndarray) -> None:
    """Give a model without a head a κ from its feature's length, at no cost to clean pairs if that can be."""
    if model.card.has_head:
        raise InputError("this model has a κ head already, which was calibrated when it was trained")
    has_others = np.bincount(labels)[labels] > 1
    rows = np.flatnonzero(has_others)[few_of_each(labels[has_others])]
    if len(np.unique(labels[rows])) < 2:
        raise InputError("calibration needs at least two people with two or more photographs each")
    clean = Embeddings.join(model.embed_stored(crops, indices[rows]))
    degraded = embed_degraded(model, crops, indices[rows], seed=0)[0]
    assert clean.norms is not None and degraded.norms is not None
    if np.ptp(degraded.norms) < 1e-3 * degraded.norms.max():
        raise InputError(
            "this model's features all have one length, which so says nothing: train a κ head instead"
        )
    on_clean, on_degraded = Merit(clean, labels[rows]), Merit(degraded, labels[rows])
    lengths = np.quantile(clean.norms, (0.01, 0.05, 0.2, 0.5)).tolist()
    ceilings = [clean.embeddings.shape[1] * 2**step for step in range(-1, 4)]
    rules = [
        LengthKappa(ceiling=c, length=n, power=p) for c, n, p in product(ceilings, lengths, (2, 4, 8, 16))
    ]
    by_cosine, clean_norms, degraded_norms = on_clean(None), clean.norms, degraded.norms

    def merit(rule: LengthKappa) -> tuple[float, float]:
        return min(on_clean(rule(clean_norms)) - by_cosine, 0), on_degraded(rule(degraded_norms))

    rule = max(rules, key=merit)
    limit = float(np.quantile(rule(clean.norms), UNSURE_SHARE))
    threshold = model.card.threshold
    if threshold is not None and (threshold.score == "mls" or threshold.pool == "kappa"):
        logger.warning("the model's threshold was for its earlier κ: store one again")
        threshold = None
    model.card = model.card.model_copy(
        update={"length_kappa": rule, "unsure_below": limit, "threshold": threshold}
    )
    if on_degraded(rule(degraded.norms)) <= on_degraded(None):
        logger.warning(
            "this model's feature length says little about a face's quality: a κ head would do better"
        )
    logger.info(f"On {len(rows):,} faces, κ = {rule}; a face below {limit:.1f} is unsure")


def calibrate_on(model: FaceModel, folder: BenchmarkSettings) -> None:
    benchmark = open_benchmark(folder, crop=model.card.model.crop)
    if note := overlap_note(model, benchmark, "κ will be too high"):
        logger.warning(note)
    assert benchmark.subjects is not None
    crops = CachedCrops(benchmark.faces, model.card.model.crop, str(model.device))
    calibrate_length(model, crops, np.flatnonzero(crops.usable), benchmark.subjects[crops.usable])

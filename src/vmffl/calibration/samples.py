"""The faces that a model is calibrated on: a few of each identity, clean and degraded."""

from typing import NamedTuple

import numpy as np
import torch

from vmffl.data.augment import KINDS, degrade
from vmffl.data.crops import Crops
from vmffl.embeddings import Embeddings
from vmffl.model import FaceModel
from vmffl.model.preprocessing import to_input, to_pixels

_MOST_FACES_PER_IDENTITY = 20
_MOST_FACES = 2000  # Calibration compares every pair of them.
_BATCH_SIZE = 64
_LEAST_SEVERITY = 0.2
_DRAWS_PER_FACE = 6  # The kind, the severity, whether to degrade, and three for an occlusion.


def few_of_each(
    labels: np.ndarray, most: int = _MOST_FACES_PER_IDENTITY, in_all: int | None = _MOST_FACES
) -> np.ndarray:
    """Return the rows of the first `most` faces of each identity, so that no identity dominates.

    The rows are sorted by label. Only the first `in_all` of them are returned, unless it is None.
    """
    order = np.argsort(labels, kind="stable")
    sorted_labels = labels[order]
    start_of_identity = np.searchsorted(sorted_labels, sorted_labels)
    place_in_identity = np.arange(len(order)) - start_of_identity
    rows = order[place_in_identity < most]
    return rows[:in_all]


def rows_with_genuine_pairs(labels: np.ndarray) -> np.ndarray:
    """Return the rows of the identities that have more than one face."""
    return np.flatnonzero(np.bincount(labels)[labels] > 1)


class DegradedFaces(NamedTuple):
    """Embeddings, and what was done to each face."""

    faces: Embeddings
    kinds: np.ndarray  # (N,) positions in KINDS
    severities: np.ndarray  # (N,) up to 1, and 0 for a face that was left clean


def embed_clean(model: FaceModel, crops: Crops, indices: np.ndarray) -> Embeddings:
    """Embed the crops at `indices` as they are."""
    return Embeddings.join(model.snapshot().stored(crops, indices))


def embed_degraded(
    model: FaceModel, crops: Crops, indices: np.ndarray, seed: int, share: float = 0.5
) -> DegradedFaces:
    """Embed the crops at `indices`, after degrading a random fraction of them, about `share`."""
    generator = np.random.default_rng(seed)
    draws = torch.from_numpy(generator.random((len(indices), _DRAWS_PER_FACE), np.float32))
    kinds = (draws[:, 0] * len(KINDS)).floor()
    drawn_severities = _LEAST_SEVERITY + (1 - _LEAST_SEVERITY) * draws[:, 1]
    is_degraded = draws[:, 2] < share
    severities = torch.where(is_degraded, drawn_severities, 0)
    occlusion_draws = draws[:, 3:]

    embedder = model.snapshot()
    batches = []
    for start in range(0, len(indices), _BATCH_SIZE):
        rows = slice(start, start + _BATCH_SIZE)
        images = to_input(torch.from_numpy(crops.take(indices[rows])))
        images = degrade(images, kinds[rows], severities[rows], occlusion_draws[rows])
        batches.append(embedder.embed(to_pixels(images).numpy()))
    return DegradedFaces(Embeddings.join(batches), kinds.numpy(), severities.numpy())

"""Choosing and embedding the pairs that a likelihood ratio is fitted on."""

import logging

import numpy as np

from vmffl.confidence.degraded import embed_degraded
from vmffl.confidence.ratio import FEWEST_IDENTITIES, LabelledPairs
from vmffl.confidence.selection import few_of_each, rows_with_genuine_pairs
from vmffl.data.crops import Crops
from vmffl.embeddings import Embeddings
from vmffl.embeddings.scoring import below_kappa
from vmffl.model import FaceModel

logger = logging.getLogger(__name__)
_MOST_FACES_PER_IDENTITY = 10
_MOST_FACES = 10_000  # More would hardly change so few coefficients.
_FEW_LOW_KAPPA = 0.05  # About 1% of clean faces have a low κ, and over a quarter of half-degraded ones.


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
    clean = Embeddings.join(model.embed_stored(crops, indices[rows]))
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

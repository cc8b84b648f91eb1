"""Fitting the distribution of a model's non-mated scores, which sets the threshold of a gallery."""

import numpy as np

from vmffl.calibration.ratio import FEWEST_IDENTITIES
from vmffl.calibration.samples import embed_clean, few_of_each
from vmffl.data.crops import Crops
from vmffl.embeddings import Embeddings
from vmffl.embeddings.arrays import unit_rows
from vmffl.embeddings.calibration import NonMatedScores
from vmffl.embeddings.decisions import below_kappa
from vmffl.model import FaceModel

_MOST_FACES_PER_IDENTITY = 3
_MOST_FACES = 5000  # Every pair of them is scored.


def non_mated_of_crops(
    model: FaceModel, crops: Crops, indices: np.ndarray, labels: np.ndarray
) -> NonMatedScores:
    """Embed a few crops of each identity as they are, and return the distribution of their scores."""
    rows = few_of_each(labels, _MOST_FACES_PER_IDENTITY, _MOST_FACES)
    return non_mated_of_embeddings(model, embed_clean(model, crops, indices[rows]), labels[rows])


def non_mated_of_embeddings(model: FaceModel, faces: Embeddings, labels: np.ndarray) -> NonMatedScores:
    """Return the distribution of the cosines between these identities' faces."""
    # Poor faces resemble each other, but a poor probe is not accepted by the threshold alone.
    rows = np.flatnonzero(~below_kappa(faces.kappa, model.card.unsure_below, len(faces)))
    if len(np.unique(labels[rows])) < FEWEST_IDENTITIES:
        rows = np.arange(len(faces))
    rows = rows[few_of_each(labels[rows], _MOST_FACES_PER_IDENTITY, _MOST_FACES)]
    units = unit_rows(faces.embeddings[rows])
    is_non_mated = labels[rows, None] < labels[rows]
    return NonMatedScores.of((units @ units.T)[is_non_mated], len(np.unique(labels[rows])))

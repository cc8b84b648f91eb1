"""Standardising a face's best score by its scores with a cohort of the gallery's identities (T-norm).

A student's non-mated scores have a different spread from its teacher's. Measured in standard deviations of
each face's own scores, they agree well enough for one threshold to serve both.
"""

import numpy as np

from vmffl.embeddings.arrays import blocks, unit_rows
from vmffl.embeddings.enrolled import EnrolledFaces
from vmffl.embeddings.file import Embeddings
from vmffl.embeddings.pooling import pool_into

FEWEST_IDENTITIES = 20  # Fewer scores give no usable standard deviation.
_MOST_IDENTITIES = 2000
_FACES_AT_A_TIME = 1024
_SMALLEST_DEVIATION = 1e-6


class Cohort:
    """The templates of a seeded sample of a gallery's identities."""

    def __init__(self, faces: EnrolledFaces) -> None:
        labels = np.unique(faces.labels[faces.rows()])
        labels = np.sort(np.random.default_rng(0).permutation(labels)[:_MOST_IDENTITIES])
        sums = np.zeros((len(labels), faces.dim), np.float32)
        for part in faces.by_batch(faces.rows_of(labels)):
            owners = np.searchsorted(labels, faces.labels[part.rows])
            pool_into(sums, part.batch.embeddings, owners, part.rows_in_batch, faces.scale[part.rows])
        self._templates = unit_rows(sums)

    def standardised(self, enrolled: Embeddings, best_scores: np.ndarray) -> np.ndarray:
        """Return enrolled faces' best non-mated scores (N,), in standard deviations above their means."""
        means, deviations = self._statistics(enrolled, left_out=2)  # The mate, and the score itself.
        return (best_scores - means) / deviations

    def thresholds(self, probes: Embeddings, standardised_threshold: float) -> np.ndarray:
        """Return the cosine (N,) at which each probe's best score reaches a standardised threshold."""
        means, deviations = self._statistics(probes, left_out=1)  # The best score, which may be a mate's.
        return means + standardised_threshold * deviations

    def _statistics(self, faces: Embeddings, left_out: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the standard deviation of each face's scores, without its highest ones."""
        means = np.empty(len(faces))
        deviations = np.empty(len(faces))
        for block in blocks(len(faces), _FACES_AT_A_TIME):
            scores = unit_rows(faces.embeddings[block]) @ self._templates.T
            others = np.partition(scores, -left_out, axis=1)[:, :-left_out]
            means[block] = others.mean(axis=1)
            deviations[block] = others.std(axis=1)
        return means, np.maximum(deviations, _SMALLEST_DEVIATION)

"""Detecting whether one image is enrolled under two identities of a gallery."""

import numpy as np

from vmffl.embeddings.enrolled import EnrolledFaces
from vmffl.embeddings.nearest import nearest

_COPY_SHARE = 0.05  # A copy is within this fraction of the usual distance between neighbouring identities.
_ROUNDING = 1e-5  # The cosine distance between exact copies is below this in float32.
_NEIGHBOURS_MEASURED = 15


class SharedImages:
    """Compares the faces of two identities, to find copies of one image.

    How near a copy is depends on the model. So it is measured against the distances from the identities
    `labels` to their `neighbours`.
    """

    def __init__(self, faces: EnrolledFaces, labels: np.ndarray, neighbours: np.ndarray) -> None:
        self._faces = faces
        self._distances: dict[tuple[int, int], float] = {}
        _, one_of_each = np.unique(labels, return_index=True)
        measured = np.random.default_rng(0).permutation(one_of_each)[:_NEIGHBOURS_MEASURED]
        distances = [self._distance(int(labels[place]), int(neighbours[place])) for place in measured]
        self._copy_distance = max(_COPY_SHARE * float(np.median(distances)), _ROUNDING)

    def between(self, first: int, second: int) -> bool:
        """Return whether the identities with these labels share an image."""
        return self._distance(first, second) <= self._copy_distance

    def pairs(self) -> list[tuple[int, int]]:
        """Return the pairs of labels that were compared so far and share an image."""
        return sorted(pair for pair in self._distances if self.between(*pair))

    def _distance(self, first: int, second: int) -> float:
        """Return the smallest cosine distance between the faces of two identities."""
        pair = (min(first, second), max(first, second))
        if pair not in self._distances:
            cosines = nearest(self._units_of(first), self._units_of(second)).scores
            self._distances[pair] = 1 - float(cosines.max())
        return self._distances[pair]

    def _units_of(self, label: int) -> np.ndarray:
        rows = self._faces.rows_of(np.array([label]))
        parts = [part.batch.embeddings[part.rows_in_batch] for part in self._faces.by_batch(rows)]
        return np.concatenate(parts) * self._faces.scale[rows, None]

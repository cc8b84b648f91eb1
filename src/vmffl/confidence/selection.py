"""Choosing a few faces of each identity."""

import numpy as np

_MOST_FACES_PER_IDENTITY = 20
_MOST_FACES = 2000  # Calibration compares every pair of them.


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

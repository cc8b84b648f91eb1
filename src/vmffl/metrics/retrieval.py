"""Recall@K and MAP@R (Musgrave et al., "A Metric Learning Reality Check", 2020)."""

from collections.abc import Sequence

import numpy as np


def retrieval_sums(is_right: np.ndarray, relevant: np.ndarray, ranks: Sequence[int]) -> np.ndarray:
    """Over these queries, the sum of Recall@K for each rank, and then of the average precision at R.

    `is_right` (queries, k) says which neighbours share a query's class, and `relevant` counts all who do.
    """
    places = np.arange(1, is_right.shape[1] + 1)
    counted = is_right & (places <= relevant[:, None])
    precision = (counted * counted.cumsum(axis=1) / places).sum(axis=1) / relevant
    return np.array([*(is_right[:, :rank].any(axis=1).sum() for rank in ranks), precision.sum()])

"""Recall@K and MAP@R (Musgrave et al., "A Metric Learning Reality Check", 2020)."""

from collections.abc import Sequence

import numpy as np


def retrieval_sums(is_right: np.ndarray, relevant: np.ndarray, ranks: Sequence[int]) -> np.ndarray:
    """Return sums over these queries: of Recall@K for each of `ranks`, and then of average precision at R.

    Args:
        is_right: Whether each nearest neighbour has the query's class, (queries, k), nearest first.
        relevant: R, the number of other items that have each query's class, (queries,).
        ranks: The values of K.
    """
    recalled = [is_right[:, :rank].any(axis=1).sum() for rank in ranks]
    positions = np.arange(1, is_right.shape[1] + 1)
    is_hit = is_right & (positions <= relevant[:, None])
    precision_at_hits = is_hit * is_hit.cumsum(axis=1) / positions  # It is zero at the other positions.
    average_precision = precision_at_hits.sum(axis=1) / relevant
    return np.array([*recalled, average_precision.sum()])

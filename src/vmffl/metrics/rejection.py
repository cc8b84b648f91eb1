"""The error rate that remains when the pairs of lowest quality are rejected."""

from collections.abc import Sequence

import numpy as np


def error_against_rejection(errors: np.ndarray, quality: np.ndarray, shares: Sequence[float]) -> np.ndarray:
    """Return, for each share, the error rate of the pairs that remain when that share is rejected.

    Pairs of equal quality are rejected in equal proportion, so a constant quality gives a flat curve.

    Args:
        errors: True for each pair that is decided wrongly, (N,).
        quality: each pair's quality, (N,). The lowest are rejected first.
        shares: the fractions of the pairs to reject, each at least 0 and below 1.
    """
    if not all(0 <= share < 1 for share in shares):
        raise ValueError("a rejected share must be at least 0 and below 1")
    # A level is one distinct quality, from the lowest.
    _, level_of_pair, pairs_by_level = np.unique(quality, return_inverse=True, return_counts=True)
    errors_by_level = np.bincount(level_of_pair, weights=errors)
    cumulative_pairs = np.cumsum([0, *pairs_by_level])
    cumulative_errors = np.cumsum([0, *errors_by_level])

    rejected_pairs = np.asarray(shares) * len(errors)
    rejected_errors = np.interp(rejected_pairs, cumulative_pairs, cumulative_errors)
    return (errors.sum() - rejected_errors) / (len(errors) - rejected_pairs)

"""The error rate that remains when the pairs of lowest quality are rejected."""

from collections.abc import Sequence

import numpy as np


def error_against_rejection(errors: np.ndarray, quality: np.ndarray, shares: Sequence[float]) -> np.ndarray:
    """Compute the error rate that remains when the pairs of lowest quality are rejected (left undecided).

    Pairs of equal quality are rejected in equal proportion, so a constant quality gives a flat curve.

    Args:
        errors: True for each pair that is decided wrongly, whether genuine or impostor, (N,).
        quality: The quality of each pair, (N,). The lowest are rejected first.
        shares: The fractions of the pairs to reject.

    Returns:
        The error rate of the remaining pairs for each fraction, (len(shares),).

    Raises:
        ValueError: If a fraction is negative, or is 1 or more.
    """
    if not all(0 <= share < 1 for share in shares):
        raise ValueError("each fraction in `shares` must be at least 0 and below 1")
    # A level is one distinct quality, from the lowest.
    _, level_of_pair, pairs_by_level = np.unique(quality, return_inverse=True, return_counts=True)
    errors_by_level = np.bincount(level_of_pair, weights=errors)
    cumulative_pairs = np.cumsum([0, *pairs_by_level])
    cumulative_errors = np.cumsum([0, *errors_by_level])

    rejected_pairs = np.asarray(shares) * len(errors)
    rejected_errors = np.interp(rejected_pairs, cumulative_pairs, cumulative_errors)
    return (errors.sum() - rejected_errors) / (len(errors) - rejected_pairs)

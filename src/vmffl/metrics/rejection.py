from collections.abc import Sequence

import numpy as np


def error_against_rejection(errors: np.ndarray, quality: np.ndarray, shares: Sequence[float]) -> np.ndarray:
    """The error rate among the pairs left when each share of the lowest `quality` is rejected.

    Pairs of equal quality are rejected alike, so a constant quality gives the flat line of chance.
    """
    if not all(0 <= share < 1 for share in shares):
        raise ValueError("a rejected share must be at least 0 and below 1")
    _, groups, sizes = np.unique(quality, return_inverse=True, return_counts=True)
    rejected = np.asarray(shares) * len(errors)
    rejected_errors = np.cumsum([0, *np.bincount(groups, errors)])
    return (errors.sum() - np.interp(rejected, np.cumsum([0, *sizes]), rejected_errors)) / (
        len(errors) - rejected
    )

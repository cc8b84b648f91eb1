"""How well likelihood ratios are calibrated: Cllr and minimum Cllr (Brümmer and du Preez, 2006)."""

import math

import numpy as np
import numpy.typing as npt

from vmffl.errors import InputError
from vmffl.metrics.verification import as_flags, refuse_nan


def cllr(log10_lr: npt.ArrayLike, same: npt.ArrayLike) -> float:
    """Compute the log-likelihood-ratio cost (Cllr), which measures both discrimination and calibration.

    The genuine pairs and the impostor pairs have the same total weight.

    Args:
        log10_lr: The base-10 logarithm of each pair's likelihood ratio, (N,).
        same: True or 1 for each genuine pair, and False or 0 for each impostor pair, (N,).

    Returns:
        The cost in bits. It is 0 for perfect ratios, and 1 if all ratios are 1. Misleading ratios can cost
        more than 1.

    Raises:
        InputError: If the arrays do not both have the shape (N,), if a ratio is NaN, if `same` contains any
            other value, or if there are no genuine pairs or no impostor pairs.

    Example:
        >>> from vmffl.metrics import cllr
        >>> round(cllr([2.0, 1.0, -1.0, -2.0], same=[1, 1, 0, 0]), 3)
        0.076
    """
    values, is_genuine = _checked(log10_lr, same)
    genuine_cost = _cost_of_genuine(values[is_genuine]).mean()
    impostor_cost = _cost_of_genuine(-values[~is_genuine]).mean()
    return float(genuine_cost + impostor_cost) / 2


def min_cllr(log10_lr: npt.ArrayLike, same: npt.ArrayLike) -> float:
    """Compute the minimum Cllr: the cost after the best monotonic recalibration on these same pairs.

    It measures only how well the genuine and impostor pairs are separated. `cllr` minus this value is the
    cost of poor calibration.

    Args:
        log10_lr: The base-10 logarithm of each pair's likelihood ratio, (N,).
        same: True or 1 for each genuine pair, and False or 0 for each impostor pair, (N,).

    Returns:
        The cost in bits, from 0 to 1.

    Raises:
        InputError: If the arrays do not both have the shape (N,), if a ratio is NaN, if `same` contains any
            other value, or if there are no genuine pairs or no impostor pairs.
    """
    values, is_genuine = _checked(log10_lr, same)
    impostor_values = np.sort(values[~is_genuine])
    # A block has the pairs from one genuine ratio up to the next. Impostors below them all cost nothing.
    block_starts, genuine = np.unique(values[is_genuine], return_counts=True)
    impostors = np.diff(np.searchsorted(impostor_values, block_starts), append=len(impostor_values))
    genuine, impostors = _pool_adjacent_violators(genuine, impostors)

    # The best ratio for a block is its fraction of the genuine pairs over that of the impostor pairs.
    is_mixed = impostors > 0
    genuine_share = genuine[is_mixed] / genuine.sum()
    impostor_share = impostors[is_mixed] / len(impostor_values)
    best = np.log10(genuine_share / impostor_share)
    return float(genuine_share @ _cost_of_genuine(best) + impostor_share @ _cost_of_genuine(-best)) / 2


def _pool_adjacent_violators(genuine: np.ndarray, impostors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Merge blocks of pairs until each has a larger fraction of genuine pairs than the one before.

    This is isotonic regression. Importing SciPy's would add 5% to the run time of `vmffl eval lfw`.
    """
    while True:
        shares = genuine / (genuine + impostors)
        starts = np.flatnonzero(np.diff(shares, prepend=-1) > 0)
        if len(starts) == len(shares):
            return genuine, impostors
        genuine = np.add.reduceat(genuine, starts)
        impostors = np.add.reduceat(impostors, starts)


def _cost_of_genuine(log10_lr: np.ndarray) -> np.ndarray:
    """Return log₂(1 + 1/LR), without overflow."""
    return np.logaddexp2(0, -math.log2(10) * log10_lr)


def _checked(log10_lr: npt.ArrayLike, same: npt.ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    values = np.asarray(log10_lr, np.float64)
    is_genuine = as_flags(same)
    if values.ndim != 1 or values.shape != is_genuine.shape:
        raise InputError(
            "`log10_lr` and `same` must each have one entry for each pair, but their shapes are "
            f"{values.shape} and {is_genuine.shape}"
        )
    refuse_nan(log10_lr=values)
    if is_genuine.all() or not is_genuine.any():
        raise InputError("Cllr needs both same-identity and different-identity pairs")
    return values, is_genuine

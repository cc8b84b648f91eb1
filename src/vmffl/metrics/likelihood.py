"""How well likelihood ratios are calibrated: Cllr and minimum Cllr (Brümmer and du Preez, 2006)."""

import math

import numpy as np
import numpy.typing as npt

from vmffl.errors import InputError
from vmffl.metrics.accuracy import as_flags


def cllr(log10_lr: npt.ArrayLike, same: npt.ArrayLike) -> float:
    """Return the log-likelihood-ratio cost, in bits. It is 0 for perfect ratios, and 1 if all ratios are 1.

    Args:
        log10_lr: each pair's likelihood ratio as a base-10 logarithm, (N,).
        same: True for the genuine pairs, (N,). Both kinds of pair have the same total weight.
    """
    values, is_genuine = _checked(log10_lr, same)
    genuine_cost = _cost_of_genuine(values[is_genuine]).mean()
    impostor_cost = _cost_of_genuine(-values[~is_genuine]).mean()
    return float(genuine_cost + impostor_cost) / 2


def min_cllr(log10_lr: npt.ArrayLike, same: npt.ArrayLike) -> float:
    """Return the lowest Cllr that ratios in the same order could have on these pairs.

    It measures only how well the pairs are separated. `cllr` minus this is the cost of poor calibration.
    The arguments are those of `cllr`.
    """
    values, is_genuine = _checked(log10_lr, same)
    impostor_values = np.sort(values[~is_genuine])
    # A block has the pairs from one genuine ratio up to the next. Impostors below them all cost nothing.
    block_starts, genuine = np.unique(values[is_genuine], return_counts=True)
    impostors = np.diff(np.searchsorted(impostor_values, block_starts), append=len(impostor_values))
    genuine, impostors = _pool_adjacent_violators(genuine, impostors)

    # The best ratio for a block is its share of the genuine pairs over its share of the impostor pairs.
    is_mixed = impostors > 0
    genuine_share = genuine[is_mixed] / genuine.sum()
    impostor_share = impostors[is_mixed] / len(impostor_values)
    best = np.log10(genuine_share / impostor_share)
    return float(genuine_share @ _cost_of_genuine(best) + impostor_share @ _cost_of_genuine(-best)) / 2


def _pool_adjacent_violators(genuine: np.ndarray, impostors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Merge blocks of pairs until each has a larger share of genuine pairs than the one before.

    This is isotonic regression. Importing SciPy's would add a twentieth to the time of `vmffl eval lfw`.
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
            f"`log10_lr` and `same` must each have one entry for each pair, not {values.shape} and "
            f"{is_genuine.shape}"
        )
    if np.isnan(values).any():
        raise InputError(f"`log10_lr` is NaN in row {np.isnan(values).argmax()}")
    if is_genuine.all() or not is_genuine.any():
        raise InputError("Cllr needs both same-identity and different-identity pairs")
    return values, is_genuine

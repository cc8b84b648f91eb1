"""The error that remains when the faces of lowest quality are discarded.

The definition is that of ISO/IEC 29794-1, and of Schlett et al., "Considerations on the Evaluation of
Biometric Quality Assessment Algorithms".
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from vmffl.errors import InputError
from vmffl.metrics.verification import as_flags, refuse_nan

PAUC_LIMIT = 0.2  # The partial area ends at this fraction of discarded pairs.


@dataclass(frozen=True)
class DiscardCurve:
    """An error-versus-discard curve: the false non-match rate (FNMR) as low-quality pairs are discarded.

    The curve is a step function. `error_versus_discard` creates it.

    Attributes:
        discarded: The fraction of the genuine pairs that is discarded at the start of each step, (steps,).
            The values ascend from 0.
        fnmr: The FNMR of the remaining pairs at each step, (steps,).
    """

    discarded: np.ndarray
    fnmr: np.ndarray

    def fnmr_at(self, share: float) -> float:
        """Read the FNMR from the curve at one point.

        Args:
            share: The largest fraction of the genuine pairs that may be discarded, from 0 to 1.

        Returns:
            The FNMR of the last step that discards no more than this fraction.
        """
        return float(self.fnmr[np.searchsorted(self.discarded, share, "right") - 1])

    def partial_area(self, limit: float = PAUC_LIMIT) -> float:
        """Compute the partial area under the curve (pAUC). Lower is better.

        Args:
            limit: The fraction of discarded pairs at which the area ends. It starts at 0.

        Returns:
            The area under the steps. It is not divided by `limit`, and the best possible area is not
            subtracted.
        """
        edges = np.append(self.discarded, 1).clip(max=limit)
        return float(np.diff(edges) @ self.fnmr)


def error_versus_discard(is_rejected: npt.ArrayLike, quality: npt.ArrayLike) -> DiscardCurve:
    """Compute the error-versus-discard characteristic (EDC) of a face image quality method.

    Genuine pairs are discarded in order of quality, starting with the lowest. Pairs of equal quality are
    discarded together. The curve is the false non-match rate (FNMR) of the remaining pairs, as defined in
    ISO/IEC 29794-1. With a good quality method, it falls quickly.

    Args:
        is_rejected: For each genuine pair, True or 1 if its score is below the threshold, (N,).
        quality: The quality of each pair, (N,). Higher is better. It is usually the lower of the qualities
            of the pair's two faces.

    Returns:
        The curve, with one step for each distinct quality.

    Raises:
        InputError: If the arrays are empty or do not both have the shape (N,), if a quality is NaN, or if
            `is_rejected` contains a value other than True, False, 1 and 0.

    Example:
        >>> from vmffl.metrics import error_versus_discard
        >>> curve = error_versus_discard([True, False, False, False], quality=[10, 40, 70, 90])
        >>> curve.fnmr_at(0), curve.fnmr_at(0.25)
        (0.25, 0.0)
        >>> round(curve.partial_area(), 3)
        0.05
    """
    errors = as_flags(is_rejected)
    quality = np.asarray(quality, np.float64)
    if errors.ndim != 1 or errors.shape != quality.shape or not len(errors):
        raise InputError("`is_rejected` and `quality` must each have one value for each of one or more pairs")
    refuse_nan(quality=quality)
    # A level is one distinct quality, from the lowest.
    _, level_of_pair, pairs_by_level = np.unique(quality, return_inverse=True, return_counts=True)
    errors_by_level = np.bincount(level_of_pair, weights=errors)
    remaining_pairs = np.cumsum(pairs_by_level[::-1])[::-1]
    remaining_errors = np.cumsum(errors_by_level[::-1])[::-1]
    return DiscardCurve((len(errors) - remaining_pairs) / len(errors), remaining_errors / remaining_pairs)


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
    refuse_nan(errors=errors, quality=quality)
    # A level is one distinct quality, from the lowest.
    _, level_of_pair, pairs_by_level = np.unique(quality, return_inverse=True, return_counts=True)
    errors_by_level = np.bincount(level_of_pair, weights=errors)
    cumulative_pairs = np.cumsum([0, *pairs_by_level])
    cumulative_errors = np.cumsum([0, *errors_by_level])

    rejected_pairs = np.asarray(shares) * len(errors)
    rejected_errors = np.interp(rejected_pairs, cumulative_pairs, cumulative_errors)
    return (errors.sum() - rejected_errors) / (len(errors) - rejected_pairs)

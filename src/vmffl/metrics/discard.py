"""The error-versus-discard characteristic (EDC), which compares face image quality methods.

The definition is that of ISO/IEC 29794-1, and of Schlett et al., "Considerations on the Evaluation of
Biometric Quality Assessment Algorithms".
"""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from vmffl.errors import InputError
from vmffl.metrics.accuracy import as_flags

PAUC_LIMIT = 0.2  # The partial area ends at this share of discarded pairs.


@dataclass(frozen=True)
class DiscardCurve:
    """A step function: from the share `discarded[i]` on, the remaining pairs have the rate `fnmr[i]`."""

    discarded: np.ndarray
    fnmr: np.ndarray

    def fnmr_at(self, share: float) -> float:
        """Return the FNMR when as many pairs as possible are discarded, but no more than this share."""
        return float(self.fnmr[np.searchsorted(self.discarded, share, "right") - 1])

    def partial_area(self, limit: float = PAUC_LIMIT) -> float:
        """Return the area under the steps from 0 to `limit`. It is not divided by the limit."""
        edges = np.append(self.discarded, 1).clip(max=limit)
        return float(np.diff(edges) @ self.fnmr)


def error_versus_discard(is_rejected: npt.ArrayLike, quality: npt.ArrayLike) -> DiscardCurve:
    """Return the FNMR as genuine pairs are discarded from the lowest quality up, equal qualities together.

    Args:
        is_rejected: True for each genuine pair whose score is below the threshold, (N,).
        quality: each pair's quality, which is usually the lower of its two faces', (N,).
    """
    errors = as_flags(is_rejected)
    quality = np.asarray(quality, np.float64)
    if errors.ndim != 1 or errors.shape != quality.shape or not len(errors) or np.isnan(quality).any():
        raise InputError("`is_rejected` and `quality` must each have one value for each of at least one pair")
    # A level is one distinct quality, from the lowest.
    _, level_of_pair, pairs_by_level = np.unique(quality, return_inverse=True, return_counts=True)
    errors_by_level = np.bincount(level_of_pair, weights=errors)
    remaining_pairs = np.cumsum(pairs_by_level[::-1])[::-1]
    remaining_errors = np.cumsum(errors_by_level[::-1])[::-1]
    return DiscardCurve((len(errors) - remaining_pairs) / len(errors), remaining_errors / remaining_pairs)

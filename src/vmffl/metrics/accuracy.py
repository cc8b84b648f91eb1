"""Accuracy at a threshold, and LFW's cross-validation of that threshold."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from vmffl.errors import InputError

# A threshold that accepts every score, or none, lies this far beyond the last one. It is √eps of float64.
BEYOND = 1.49e-8


def as_flags(same: npt.ArrayLike) -> np.ndarray:
    """Return labels that say which pairs are genuine as booleans. Integers would be taken for indices."""
    labels = np.asarray(same)
    if labels.dtype == bool:
        return labels
    is_valid = np.isin(labels, (0, 1)) if labels.dtype.kind in "iuf" else np.zeros(labels.shape, bool)
    if not is_valid.all():
        wrong = labels[~is_valid].tolist()[0]
        raise InputError(f"`same` must hold True and False, or 1 and 0, but it has {wrong!r}")
    return labels.astype(bool)


@dataclass(frozen=True)
class FoldResult:
    """The errors that one threshold makes on one fold of pairs."""

    threshold: float
    pairs: int
    false_accepts: int
    false_rejects: int

    @property
    def accuracy(self) -> float:
        """The fraction of the pairs that are decided correctly."""
        return 1 - (self.false_accepts + self.false_rejects) / self.pairs

    @classmethod
    def at(cls, threshold: float, scores: np.ndarray, same: np.ndarray) -> "FoldResult":
        """Count the errors at `threshold`, given `scores` (N,) and whether each pair is genuine, `same`."""
        same = as_flags(same)
        accepted = scores >= np.float64(threshold)  # NumPy would round a Python float to the scores' type.
        false_accepts = int((accepted & ~same).sum())
        false_rejects = int((same & ~accepted).sum())
        return cls(threshold, len(scores), false_accepts, false_rejects)


def best_threshold(scores: np.ndarray, same: np.ndarray) -> float:
    """Return the threshold with the fewest errors, halfway between two scores. Of several, take the median.

    `scores` is (N,), and `same` (N,) is True for the genuine pairs.
    """
    values, value_index = np.unique(scores.astype(np.float64), return_inverse=True)
    # Rejecting a value makes its impostor pairs correct, and its genuine pairs wrong.
    gain_by_value = np.bincount(value_index, weights=np.where(as_flags(same), -1, 1))
    gain_by_candidate = np.concatenate([[0], np.cumsum(gain_by_value)])
    # The midpoint of two adjacent floats can round down to the lower one, which it would then accept.
    halfway = np.maximum((values[:-1] + values[1:]) / 2, np.nextafter(values[:-1], np.inf))
    candidates = np.concatenate([[values[0] - BEYOND], halfway, [values[-1] + BEYOND]])
    best = candidates[gain_by_candidate == gain_by_candidate.max()]
    return float(best[len(best) // 2])


def k_fold_accuracy(scores: np.ndarray, same: np.ndarray, folds: np.ndarray) -> list[FoldResult]:
    """Test each fold at the best threshold of all the other folds. A single fold is fitted on itself.

    Args:
        scores: each pair's score, (N,).
        same: True for the genuine pairs, (N,).
        folds: each pair's fold, (N,).
    """
    results = []
    for fold in np.unique(folds):
        test = folds == fold
        train = test if test.all() else ~test
        threshold = best_threshold(scores[train], same[train])
        results.append(FoldResult.at(threshold, scores[test], same[test]))
    return results

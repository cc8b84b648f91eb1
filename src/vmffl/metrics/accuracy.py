"""Accuracy at a threshold, and LFW's cross-validation of that threshold."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from vmffl.errors import InputError

# A threshold that accepts all scores, or none, is this far outside their range. It is √eps of float64.
BEYOND = 1.49e-8


def as_flags(same: npt.ArrayLike) -> np.ndarray:
    """Convert genuine/impostor labels to booleans, because NumPy would treat integers as indices."""
    labels = np.asarray(same)
    if labels.dtype == bool:
        return labels
    is_valid = np.isin(labels, (0, 1)) if labels.dtype.kind in "iuf" else np.zeros(labels.shape, bool)
    if not is_valid.all():
        wrong = labels[~is_valid].tolist()[0]
        raise InputError(f"`same` must contain only True and False, or 1 and 0, but it has {wrong!r}")
    return labels.astype(bool)


@dataclass(frozen=True)
class FoldResult:
    """The errors that one threshold makes on one fold of pairs.

    Attributes:
        threshold: The threshold at which the errors were counted.
        pairs: The number of pairs in the fold.
        false_accepts: The number of impostor pairs that were accepted.
        false_rejects: The number of genuine pairs that were rejected.
    """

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
        """Count the errors of some pairs at a given threshold.

        Args:
            threshold: The lowest score that is accepted.
            scores: The score of each pair, (N,).
            same: True or 1 for each genuine pair, and False or 0 for each impostor pair, (N,).

        Returns:
            The threshold, the number of pairs and both error counts.

        Raises:
            InputError: If `same` contains any other value.
        """
        same = as_flags(same)
        accepted = scores >= np.float64(threshold)  # NumPy would round a Python float to the scores' type.
        false_accepts = int((accepted & ~same).sum())
        false_rejects = int((same & ~accepted).sum())
        return cls(threshold, len(scores), false_accepts, false_rejects)


def best_threshold(scores: np.ndarray, same: np.ndarray) -> float:
    """Find the threshold with the highest accuracy, by an exact search.

    If several thresholds make equally few errors, the median of them is returned.

    Args:
        scores: The score of each pair, (N,).
        same: True or 1 for each genuine pair, and False or 0 for each impostor pair, (N,).

    Returns:
        A threshold halfway between two adjacent scores. If it is best to accept all pairs or to reject all
        pairs, the threshold is just outside the range of the scores.

    Raises:
        InputError: If `same` contains any other value.

    Example:
        >>> import numpy as np
        >>> from vmffl.metrics import best_threshold
        >>> best_threshold(np.array([0.1, 0.25, 0.75, 0.9]), np.array([0, 0, 1, 1]))
        0.5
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
    """Measure verification accuracy by k-fold cross-validation of the threshold, as in the LFW protocol.

    Each fold is tested at the `best_threshold` of all the other folds. If there is only one fold, the
    threshold is fitted on that fold, so its accuracy is optimistic.

    Args:
        scores: The score of each pair, (N,).
        same: True or 1 for each genuine pair, and False or 0 for each impostor pair, (N,).
        folds: The label of each pair's fold, such as its number, (N,).

    Returns:
        One result for each fold, in ascending order of the fold labels.

    Raises:
        InputError: If `same` contains any other value.

    Example:
        >>> import numpy as np
        >>> from vmffl.metrics import k_fold_accuracy
        >>> scores = np.array([0.9, 0.1, 0.8, 0.2, 0.7, 0.6])
        >>> same = np.array([1, 0, 1, 0, 1, 0])
        >>> [fold.accuracy for fold in k_fold_accuracy(scores, same, folds=np.array([1, 1, 2, 2, 3, 3]))]
        [1.0, 1.0, 0.5]
    """
    results = []
    for fold in np.unique(folds):
        test = folds == fold
        train = test if test.all() else ~test
        threshold = best_threshold(scores[train], same[train])
        results.append(FoldResult.at(threshold, scores[test], same[test]))
    return results

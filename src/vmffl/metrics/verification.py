"""The 1:1 metrics: accuracy, LFW's cross-validation of its threshold, and the ROC."""

import math
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from vmffl.errors import InputError

# A threshold that accepts all scores, or none, is this far outside their range. It is √eps of float64.
BEYOND = 1.49e-8
KEPT_IMPOSTORS = 1 << 26  # Beyond this many impostor scores, only the highest are kept, with a sample of all.
_SAMPLED_IMPOSTORS = 1 << 22  # The largest size of that sample.
_COUNT_DECIMALS = 6  # FAR × N is rounded to this many decimals, which removes its floating-point error.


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


def refuse_nan(**arrays: np.ndarray) -> None:
    """Raise an `InputError` for a NaN, which would count as an ordinary low or high value."""
    for name, values in arrays.items():
        if np.isnan(np.max(values, initial=0)):  # The maximum needs no copy of a large table.
            raise InputError(f"`{name}` is NaN in row {np.argwhere(np.isnan(values))[0, 0]}")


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
        refuse_nan(scores=scores)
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
    refuse_nan(scores=scores)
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
    refuse_nan(scores=scores)
    results = []
    for fold in np.unique(folds):
        test = folds == fold
        train = test if test.all() else ~test
        threshold = best_threshold(scores[train], same[train])
        results.append(FoldResult.at(threshold, scores[test], same[test]))
    return results


def _count_at_least(ascending: np.ndarray, thresholds: np.ndarray | float) -> np.ndarray:
    """Return how many scores are at least each threshold.

    The thresholds are rounded up to the scores' type, so that a large float32 array is not copied to float64.
    """
    exact = np.asarray(thresholds, np.float64)
    rounded = exact.astype(ascending.dtype)
    rounded = np.where(rounded < exact, np.nextafter(rounded, rounded.dtype.type(np.inf)), rounded)
    return len(ascending) - np.searchsorted(ascending, rounded)


@dataclass(frozen=True)
class Scores:
    """The genuine and impostor scores of a 1:1 verification test, from which the ROC metrics are computed.

    The false accept rate (FAR) is also called the false match rate (FMR). The false reject rate (FRR) is also
    called the false non-match rate (FNMR). The true accept rate (TAR) is 1 − FNMR.

    Create an instance with `of`, or with a `ScoreCollector` if the scores do not fit in memory. All arrays
    are one-dimensional and in ascending order.

    Attributes:
        genuine: All genuine scores.
        top: The impostor scores. If a `ScoreCollector` was given more than it keeps, these are only the
            highest, so that the results at low FARs stay exact.
        sample: An evenly spaced sample of all impostor scores, from which the results at higher FARs are
            estimated. It equals `top` if all scores were kept.
        impostors: The total number of impostor scores, including those that were not kept.

    Example:
        >>> import numpy as np
        >>> from vmffl.metrics import Scores
        >>> scores = Scores.of(genuine=np.array([0.35, 0.6, 0.8, 0.9]), impostor=np.arange(100) / 200)
        >>> scores.threshold_at_far(0.01), scores.tar_at_far(0.01)
        (0.495, 0.75)
        >>> scores.tar_at_far(0.001) is None  # This needs at least 1,000 impostor scores.
        True
    """

    genuine: np.ndarray
    top: np.ndarray
    sample: np.ndarray
    impostors: int

    @classmethod
    def of(cls, genuine: np.ndarray, impostor: np.ndarray) -> "Scores":
        """Create an instance that keeps all of the given scores.

        Args:
            genuine: The scores of the genuine pairs, one-dimensional and in any order.
            impostor: The scores of the impostor pairs, one-dimensional and in any order.

        Returns:
            An instance with sorted copies of both arrays.

        Raises:
            ValueError: If either array is empty.
        """
        if len(genuine) == 0 or len(impostor) == 0:
            raise ValueError("a ROC needs both genuine and impostor scores")
        refuse_nan(genuine=genuine, impostor=impostor)
        ascending = np.sort(impostor)
        return cls(np.sort(genuine), top=ascending, sample=ascending, impostors=len(ascending))

    @property
    def is_exact(self) -> bool:
        """Whether every impostor score was kept."""
        return len(self.top) == self.impostors

    def true_accepts(self, thresholds: np.ndarray | float) -> np.ndarray:
        """Count the genuine pairs that are accepted.

        Args:
            thresholds: One threshold, or an array of thresholds.

        Returns:
            The count at each threshold, in the shape of `thresholds`.
        """
        return _count_at_least(self.genuine, thresholds)

    def false_accepts(self, thresholds: np.ndarray | float) -> np.ndarray:
        """Count the impostor pairs that are accepted.

        Args:
            thresholds: One threshold, or an array of thresholds.

        Returns:
            The count at each threshold, in the shape of `thresholds`. If not all impostor scores were kept,
            the count is an estimate for a threshold that accepts all of `top`.
        """
        in_top = _count_at_least(self.top, thresholds)
        if self.is_exact:
            return in_top
        estimate = _count_at_least(self.sample, thresholds) * self.impostors // len(self.sample)
        return np.where(in_top < len(self.top), in_top, np.maximum(estimate, in_top))

    def threshold_at_far(self, far: float) -> float | None:
        """Find the threshold for a false accept rate, as BLUFR does, without interpolation.

        Args:
            far: The false accept rate (FAR, or FMR), as a fraction.

        Returns:
            The k-th largest of the N impostor scores, where k is FAR × N with halves rounded up. If k is N or
            more, a threshold just below all scores. None if FAR × N is below 1.
        """
        expected = round(far * self.impostors, _COUNT_DECIMALS)
        if expected < 1:
            return None
        k = math.floor(expected + 0.5)
        if k >= self.impostors:
            lowest = min(self.genuine[0], self.sample[0], self.top[0])
            return float(lowest) - BEYOND
        if k <= len(self.top):
            return float(self.top[-k])
        k_in_sample = max(1, k * len(self.sample) // self.impostors)
        return float(self.sample[-k_in_sample])

    def tar_at_far(self, far: float) -> float | None:
        """Compute the true accept rate (TAR, or 1 − FNMR) at a false accept rate.

        Args:
            far: The false accept rate (FAR, or FMR), as a fraction.

        Returns:
            The fraction of the genuine pairs that `threshold_at_far` accepts. None if there are fewer than
            1 / `far` impostor scores.
        """
        threshold = self.threshold_at_far(far)
        if threshold is None:
            return None
        return float(self.true_accepts(threshold) / len(self.genuine))

    def errors(self, threshold: float) -> tuple[int, int]:
        """Count both kinds of error at one threshold.

        Args:
            threshold: The lowest score that is accepted.

        Returns:
            The number of false accepts and the number of false rejects.
        """
        false_accepts = int(self.false_accepts(threshold))
        false_rejects = len(self.genuine) - int(self.true_accepts(threshold))
        return false_accepts, false_rejects

    def balanced_threshold(self) -> float:
        """Find the threshold with the highest balanced accuracy.

        Returns:
            The threshold with the smallest FAR + FRR (FMR + FNMR), adjusted by `clear_of_scores`.
        """
        candidates = self.genuine
        tar = self.true_accepts(candidates) / len(self.genuine)
        far = self.false_accepts(candidates) / self.impostors
        best = candidates[(tar - far).argmax()]
        return self.clear_of_scores(float(best))

    def clear_of_scores(self, threshold: float) -> float:
        """Move a threshold away from the nearest scores, so that rounding errors do not change a decision.

        Args:
            threshold: The threshold to move. It may be equal to a score.

        Returns:
            The midpoint between the lowest accepted and the highest rejected score in `genuine` and `top`. If
            all of these scores are accepted, or all are rejected, the threshold is returned unchanged.
        """
        lowest_accepted = []
        highest_rejected = []
        for scores in self.genuine, self.top:
            rejected = len(scores) - int(_count_at_least(scores, threshold))
            if rejected < len(scores):
                lowest_accepted.append(scores[rejected].item())
            if rejected > 0:
                highest_rejected.append(scores[rejected - 1].item())
        if not lowest_accepted or not highest_rejected:
            return threshold
        return (min(lowest_accepted) + max(highest_rejected)) / 2

    def auc(self) -> float:
        """Compute the area under the ROC curve (AUC).

        Returns:
            The probability that a genuine pair has a higher score than an impostor pair. A tie counts as
            half.
        """
        genuine = self.genuine.astype(np.float64)
        impostors_at_or_above = self.false_accepts(genuine).mean()
        impostors_above = self.false_accepts(np.nextafter(genuine, np.inf)).mean()
        return float(1 - (impostors_at_or_above + impostors_above) / 2 / self.impostors)

    def eer(self) -> float:
        """Compute the equal error rate (EER).

        Returns:
            The error rate at which FAR = FRR (FMR = FNMR), with linear interpolation between the points of
            the ROC curve.
        """
        values = np.unique(self.genuine).astype(np.float64)
        # The ROC turns at each genuine score, and just above it.
        thresholds = np.stack([values, np.nextafter(values, np.inf)], axis=1).ravel()
        far = np.concatenate([[1], self.false_accepts(thresholds) / self.impostors, [0]])
        frr = np.concatenate([[0], 1 - self.true_accepts(thresholds) / len(self.genuine), [1]])
        return float(np.interp(0, frr - far, far))


class ScoreCollector:
    """Collects scores block by block into a `Scores`, with a limit on the memory for impostor scores.

    All genuine scores are kept. If there are more impostor scores than `kept`, only the highest are kept,
    together with an evenly spaced sample of all. Results at low false accept rates (FAR, or FMR) then stay
    exact, and the rest of the ROC curve is estimated from the sample.

    Args:
        impostors: The exact total number of impostor scores that will be added.
        kept: The number of highest impostor scores to keep.
    """

    def __init__(self, impostors: int, kept: int = KEPT_IMPOSTORS) -> None:
        self._impostors = impostors
        self._kept = kept
        self._genuine: list[np.ndarray] = []

        self._sample: list[np.ndarray] = []
        self._sample_stride = math.ceil(impostors / min(kept, _SAMPLED_IMPOSTORS))
        self._seen = 0

        self._buffer = np.empty(0)  # It is allocated with the first block, which gives the scores' type.
        self._filled = 0
        self._floor = -np.inf  # A lower score cannot be among the highest.

    def add(self, genuine: np.ndarray, impostor: np.ndarray) -> None:
        """Add a block of scores.

        Args:
            genuine: Scores of genuine pairs, one-dimensional. It may be empty.
            impostor: Scores of impostor pairs, in any shape. All blocks must have the same dtype.
        """
        refuse_nan(genuine=genuine, impostor=impostor)
        self._genuine.append(genuine)
        if len(self._buffer) == 0:
            spare = self._kept // 4 + 1  # With spare room, the lowest scores need to be dropped less often.
            self._buffer = np.empty(min(self._impostors, self._kept + spare), impostor.dtype)
        if self._impostors <= self._kept:
            self._append(impostor)
        else:
            self._add_to_sample(impostor)
            self._add_to_highest(impostor)

    def finish(self) -> Scores:
        """Sort the collected scores. Call this after the last `add`.

        Returns:
            The scores of all blocks.
        """
        top = self._buffer[: self._filled]
        top.sort()
        sample = np.sort(np.concatenate(self._sample)) if self._sample else top
        genuine = np.sort(np.concatenate(self._genuine))
        return Scores(genuine, top[-self._kept :], sample, self._impostors)

    def _append(self, scores: np.ndarray) -> None:
        # The destination is reshaped, because flattening the scores could copy them.
        destination = self._buffer[self._filled : self._filled + scores.size]
        destination.reshape(scores.shape)[:] = scores
        self._filled += scores.size

    def _add_to_sample(self, impostor: np.ndarray) -> None:
        first = -self._seen % self._sample_stride  # The stride continues from the previous block.
        self._sample.append(impostor.flat[first :: self._sample_stride])
        self._seen += impostor.size

    def _add_to_highest(self, impostor: np.ndarray) -> None:
        remaining = impostor[impostor >= self._floor]
        while len(remaining) > 0:
            if self._filled == len(self._buffer):
                self._drop_lowest()
            room = len(self._buffer) - self._filled
            self._append(remaining[:room])
            remaining = remaining[room:]

    def _drop_lowest(self) -> None:
        """Move the `kept` highest scores to the front of the buffer, in place, and drop the others."""
        scores = self._buffer[: self._filled]
        np.negative(scores, out=scores)  # `partition` puts the smallest values first.
        scores.partition(self._kept - 1)
        np.negative(scores, out=scores)
        self._filled = self._kept
        self._floor = scores[self._kept - 1]

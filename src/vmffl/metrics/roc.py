"""The ROC and the metrics that are read from it. Thresholds are chosen as in BLUFR, without interpolation."""

import math
from dataclasses import dataclass

import numpy as np

from vmffl.metrics.accuracy import BEYOND

KEPT_IMPOSTORS = 1 << 26  # Beyond this many impostor scores, only the highest are kept, with a sample of all.
_SAMPLED_IMPOSTORS = 1 << 22  # The largest size of that sample.
_COUNT_DECIMALS = 6  # FAR × N is rounded to this many decimals, which removes its floating-point error.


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
    """Genuine and impostor scores, each in ascending order. Build it with `of` or a `ScoreCollector`.

    Attributes:
        genuine: all genuine scores.
        top: the impostor scores. Beyond `KEPT_IMPOSTORS` it has only the highest, so low FARs stay exact.
        sample: an even sample of all impostor scores, which stands in for those that `top` lacks.
        impostors: the number of all impostor scores.
    """

    genuine: np.ndarray
    top: np.ndarray
    sample: np.ndarray
    impostors: int

    @classmethod
    def of(cls, genuine: np.ndarray, impostor: np.ndarray) -> "Scores":
        """Sort two one-dimensional arrays of scores, and keep all of them."""
        if len(genuine) == 0 or len(impostor) == 0:
            raise ValueError("a ROC needs both genuine and impostor scores")
        ascending = np.sort(impostor)
        return cls(np.sort(genuine), top=ascending, sample=ascending, impostors=len(ascending))

    @property
    def is_exact(self) -> bool:
        """Whether every impostor score was kept."""
        return len(self.top) == self.impostors

    def true_accepts(self, thresholds: np.ndarray | float) -> np.ndarray:
        """Return how many genuine pairs each threshold accepts."""
        return _count_at_least(self.genuine, thresholds)

    def false_accepts(self, thresholds: np.ndarray | float) -> np.ndarray:
        """Return how many impostor pairs each threshold accepts. Below all of `top`, it is an estimate."""
        in_top = _count_at_least(self.top, thresholds)
        if self.is_exact:
            return in_top
        estimate = _count_at_least(self.sample, thresholds) * self.impostors // len(self.sample)
        return np.where(in_top < len(self.top), in_top, np.maximum(estimate, in_top))

    def threshold_at_far(self, far: float) -> float | None:
        """Return the k-th largest impostor score, where k is FAR × N with halves rounded up.

        Return None if FAR × N is below one.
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
        """Return the true accept rate at `threshold_at_far`, or None if there are too few impostors."""
        threshold = self.threshold_at_far(far)
        if threshold is None:
            return None
        return float(self.true_accepts(threshold) / len(self.genuine))

    def errors(self, threshold: float) -> tuple[int, int]:
        """Return the numbers of false accepts and false rejects."""
        false_accepts = int(self.false_accepts(threshold))
        false_rejects = len(self.genuine) - int(self.true_accepts(threshold))
        return false_accepts, false_rejects

    def balanced_threshold(self) -> float:
        """Return the threshold with the smallest FAR + FRR."""
        candidates = self.genuine
        tar = self.true_accepts(candidates) / len(self.genuine)
        far = self.false_accepts(candidates) / self.impostors
        best = candidates[(tar - far).argmax()]
        return self.clear_of_scores(float(best))

    def clear_of_scores(self, threshold: float) -> float:
        """Return a threshold that decides alike, but is halfway between two scores and safe from rounding."""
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
        """Return the probability that a genuine pair outscores an impostor pair. A tie counts as half."""
        genuine = self.genuine.astype(np.float64)
        impostors_at_or_above = self.false_accepts(genuine).mean()
        impostors_above = self.false_accepts(np.nextafter(genuine, np.inf)).mean()
        return float(1 - (impostors_at_or_above + impostors_above) / 2 / self.impostors)

    def eer(self) -> float:
        """Return the error rate at which FAR = FRR, with straight lines between the ROC's points."""
        values = np.unique(self.genuine).astype(np.float64)
        # The ROC turns at each genuine score, and just above it.
        thresholds = np.stack([values, np.nextafter(values, np.inf)], axis=1).ravel()
        far = np.concatenate([[1], self.false_accepts(thresholds) / self.impostors, [0]])
        frr = np.concatenate([[0], 1 - self.true_accepts(thresholds) / len(self.genuine), [1]])
        return float(np.interp(0, frr - far, far))


class ScoreCollector:
    """Gathers scores block by block, in bounded memory.

    Args:
        impostors: the number of impostor scores that will be added in all.
        kept: how many of the highest impostor scores to keep.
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
        self._floor = -np.inf  # A lower score can no longer be among the highest.

    def add(self, genuine: np.ndarray, impostor: np.ndarray) -> None:
        """Add a block of scores. `genuine` is one-dimensional, and `impostor` may have any shape."""
        self._genuine.append(genuine)
        if len(self._buffer) == 0:
            spare = self._kept // 4 + 1  # With room to spare, the lowest scores are dropped only rarely.
            self._buffer = np.empty(min(self._impostors, self._kept + spare), impostor.dtype)
        if self._impostors <= self._kept:
            self._append(impostor)
        else:
            self._add_to_sample(impostor)
            self._add_to_highest(impostor)

    def finish(self) -> Scores:
        """Return all that was added, as `Scores`."""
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
        """Move the `kept` highest scores to the front of the buffer, in place, and forget the others."""
        scores = self._buffer[: self._filled]
        np.negative(scores, out=scores)  # `partition` puts the smallest values first.
        scores.partition(self._kept - 1)
        np.negative(scores, out=scores)
        self._filled = self._kept
        self._floor = scores[self._kept - 1]

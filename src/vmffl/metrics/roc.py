"""The ROC and what is read from it, by BLUFR's threshold rule: nothing is interpolated."""

import math
from dataclasses import dataclass

import numpy as np

from vmffl.metrics.accuracy import BEYOND

KEPT_IMPOSTORS = 1 << 26
_SAMPLED_IMPOSTORS = 1 << 22


def _count_from(ascending: np.ndarray, thresholds: np.ndarray | float) -> np.ndarray:
    """How many are at least each threshold, without widening a large float32 array to compare it."""
    exact = np.asarray(thresholds, np.float64)
    narrow = exact.astype(ascending.dtype)
    narrow = np.where(narrow < exact, np.nextafter(narrow, narrow.dtype.type(np.inf)), narrow)
    return len(ascending) - np.searchsorted(ascending, narrow)


@dataclass(frozen=True)
class Scores:
    """Genuine and impostor scores, ascending.

    Past KEPT_IMPOSTORS, `top` holds only the highest impostor scores, so low FARs stay exact, and an
    even `sample` of all of them stands in for the rest.
    """

    genuine: np.ndarray
    top: np.ndarray
    sample: np.ndarray
    impostors: int

    @classmethod
    def of(cls, genuine: np.ndarray, impostor: np.ndarray) -> "Scores":
        if not len(genuine) or not len(impostor):
            raise ValueError("a ROC needs both genuine and impostor scores")
        ascending = np.sort(impostor)
        return cls(np.sort(genuine), ascending, ascending, len(ascending))

    @property
    def is_exact(self) -> bool:
        return len(self.top) == self.impostors

    def true_accepts(self, thresholds: np.ndarray | float) -> np.ndarray:
        return _count_from(self.genuine, thresholds)

    def false_accepts(self, thresholds: np.ndarray | float) -> np.ndarray:
        exact = _count_from(self.top, thresholds)
        if self.is_exact:
            return exact
        estimate = _count_from(self.sample, thresholds) * self.impostors // len(self.sample)
        return np.where(exact < len(self.top), exact, np.maximum(estimate, exact))

    def threshold_at_far(self, far: float) -> float | None:
        """The k-th largest impostor score, k = FAR × N with halves rounded up. None below one impostor."""
        expected = round(far * self.impostors, 6)
        if expected < 1:
            return None
        k = math.floor(expected + 0.5)
        if k >= self.impostors:
            return float(min(self.genuine[0], self.sample[0], self.top[0])) - BEYOND
        if k <= len(self.top):
            return float(self.top[-k])
        return float(self.sample[-max(1, k * len(self.sample) // self.impostors)])

    def tar_at_far(self, far: float) -> float | None:
        threshold = self.threshold_at_far(far)
        return None if threshold is None else float(self.true_accepts(threshold) / len(self.genuine))

    def errors(self, threshold: float) -> tuple[int, int]:
        """False accepts and false rejects."""
        return int(self.false_accepts(threshold)), len(self.genuine) - int(self.true_accepts(threshold))

    def balanced_threshold(self) -> float:
        """The threshold with the least FAR + FRR."""
        gain = (
            self.true_accepts(self.genuine) / len(self.genuine)
            - self.false_accepts(self.genuine) / self.impostors
        )
        return self.clear_of_scores(float(self.genuine[gain.argmax()]))

    def clear_of_scores(self, threshold: float) -> float:
        """A threshold that makes the same decisions from halfway between two scores, safe from rounding."""
        accepted, rejected = [], []
        for scores in self.genuine, self.top:
            first = len(scores) - int(_count_from(scores, threshold))
            accepted += scores[first : first + 1].tolist()
            rejected += scores[max(first - 1, 0) : first].tolist()
        return (min(accepted) + max(rejected)) / 2 if accepted and rejected else threshold

    def auc(self) -> float:
        """The chance that a genuine pair outscores an impostor pair, a tie counting half."""
        genuine = self.genuine.astype(np.float64)
        higher = self.false_accepts(genuine).mean() + self.false_accepts(np.nextafter(genuine, np.inf)).mean()
        return float(1 - higher / 2 / self.impostors)

    def eer(self) -> float:
        """Where the ROC, drawn with straight lines between its points, has FAR = FRR."""
        values = np.unique(self.genuine).astype(np.float64)
        thresholds = np.stack([values, np.nextafter(values, np.inf)], axis=1).ravel()
        far = np.concatenate([[1], self.false_accepts(thresholds) / self.impostors, [0]])
        frr = np.concatenate([[0], 1 - self.true_accepts(thresholds) / len(self.genuine), [1]])
        return float(np.interp(0, frr - far, far))


class ScoreCollector:
    """Gathers a known number of impostor scores, block by block, in bounded memory."""

    def __init__(self, impostors: int, kept: int = KEPT_IMPOSTORS) -> None:
        self._impostors, self._kept = impostors, kept
        self._stride = -(-impostors // min(kept, _SAMPLED_IMPOSTORS))
        self._genuine: list[np.ndarray] = []
        self._sample: list[np.ndarray] = []
        self._buffer, self._filled, self._seen, self._floor = np.empty(0), 0, 0, -np.inf

    def add(self, genuine: np.ndarray, impostor: np.ndarray) -> None:
        self._genuine.append(genuine)
        if not len(self._buffer):
            self._buffer = np.empty(min(self._impostors, self._kept + self._kept // 4 + 1), impostor.dtype)
        if self._impostors <= self._kept:
            self._buffer[self._filled : self._filled + impostor.size].reshape(impostor.shape)[:] = impostor
            self._filled += impostor.size
            return
        self._sample.append(impostor.flat[-self._seen % self._stride :: self._stride])
        self._seen += impostor.size
        impostor = impostor[impostor >= self._floor]
        while len(impostor):
            if self._filled == len(self._buffer):
                self._drop_lowest()
            part, impostor = np.split(impostor, [len(self._buffer) - self._filled])
            self._buffer[self._filled : self._filled + len(part)] = part
            self._filled += len(part)

    def _drop_lowest(self) -> None:
        held = self._buffer[: self._filled]
        np.negative(held, out=held).partition(self._kept - 1)
        self._filled, self._floor = self._kept, np.negative(held, out=held)[self._kept - 1]

    def finish(self) -> Scores:
        top = self._buffer[: self._filled]
        top.sort()
        sample = np.sort(np.concatenate(self._sample)) if self._sample else top
        return Scores(np.sort(np.concatenate(self._genuine)), top[-self._kept :], sample, self._impostors)

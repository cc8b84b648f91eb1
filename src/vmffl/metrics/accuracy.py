"""Accuracy at a threshold, and LFW's cross-validation of that threshold."""

from dataclasses import dataclass

import numpy as np

BEYOND = 1.49e-8  # √eps: how far past the last score a threshold lies that accepts all or none


@dataclass(frozen=True)
class FoldResult:
    threshold: float
    pairs: int
    false_accepts: int
    false_rejects: int

    @property
    def accuracy(self) -> float:
        return 1 - (self.false_accepts + self.false_rejects) / self.pairs

    @classmethod
    def at(cls, threshold: float, scores: np.ndarray, same: np.ndarray) -> "FoldResult":
        accepted = scores >= np.float64(threshold)
        return cls(threshold, len(scores), int((accepted & ~same).sum()), int((same & ~accepted).sum()))


def best_threshold(scores: np.ndarray, same: np.ndarray) -> float:
    """The threshold with fewest errors of all, halfway between two scores. Of equals, the median."""
    values, ranks = np.unique(scores.astype(np.float64), return_inverse=True)
    gained = np.bincount(ranks, np.where(same, -1, 1))  # by rejecting each value
    correct = np.concatenate([[0], np.cumsum(gained)])
    halfway = np.maximum((values[:-1] + values[1:]) / 2, np.nextafter(values[:-1], np.inf))
    candidates = np.concatenate([[values[0] - BEYOND], halfway, [values[-1] + BEYOND]])
    best = candidates[correct == correct.max()]
    return float(best[len(best) // 2])


def k_fold_accuracy(scores: np.ndarray, same: np.ndarray, folds: np.ndarray) -> list[FoldResult]:
    """Each fold at the best threshold of all the others. A lone fold is fitted on itself."""
    results = []
    for fold in np.unique(folds):
        test = folds == fold
        fit = test if test.all() else ~test
        results.append(FoldResult.at(best_threshold(scores[fit], same[fit]), scores[test], same[test]))
    return results

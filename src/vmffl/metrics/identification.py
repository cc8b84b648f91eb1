"""Closed- and open-set identification (BLUFR's DIR; IJB's CMC and TPIR)."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from vmffl.metrics.roc import Scores


@dataclass(frozen=True)
class SearchScores:
    mate_scores: np.ndarray  # of each probe whose person is in the gallery: its best true match
    mate_ranks: np.ndarray  # that match's place, from 1; among equal scores the earlier entry is first
    stranger_scores: np.ndarray  # of each other probe: its best match

    @classmethod
    def of(cls, blocks: Iterable[tuple[np.ndarray, np.ndarray]]) -> "SearchScores":
        """From blocks of (scores, is the same person), each (probes, gallery)."""
        mates, ranks, strangers = [], [], []
        for scores, same in blocks:
            known = same.any(axis=1)
            strangers.append(scores[~known].max(axis=1))
            scores = scores[known]
            entry = np.where(same[known], scores, -np.inf).argmax(axis=1)[:, None]
            mate = np.take_along_axis(scores, entry, axis=1)
            ahead = (scores > mate) | ((scores == mate) & (np.arange(scores.shape[1]) < entry))
            mates.append(mate[:, 0])
            ranks.append(ahead.sum(axis=1) + 1)
        return cls(np.concatenate(mates), np.concatenate(ranks), np.concatenate(strangers))

    def rank_accuracy(self, rank: int) -> float:
        return float((self.mate_ranks <= rank).mean())

    def dir_at_far(self, far: float, rank: int = 1) -> float | None:
        """The share of known probes found within `rank` and accepted. None with too few strangers."""
        if not len(self.stranger_scores):
            return None
        threshold = Scores.of(self.mate_scores, self.stranger_scores).threshold_at_far(far)
        if threshold is None:
            return None
        return float(((self.mate_scores >= np.float64(threshold)) & (self.mate_ranks <= rank)).mean())

"""Closed-set and open-set identification (BLUFR's DIR; IJB's CMC and TPIR)."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from vmffl.metrics.roc import Scores


@dataclass(frozen=True)
class SearchScores:
    """The results of searching a gallery. A probe is mated if its identity is in the gallery.

    Attributes:
        mate_scores: each mated probe's best score with an entry of its own identity.
        mate_ranks: that entry's rank, from 1. Among equal scores, the earlier entry comes first.
        stranger_scores: each non-mated probe's best score.
    """

    mate_scores: np.ndarray
    mate_ranks: np.ndarray
    stranger_scores: np.ndarray

    @classmethod
    def of(cls, blocks: Iterable[tuple[np.ndarray, np.ndarray]]) -> "SearchScores":
        """Collect blocks of probes, each as (scores, is the same identity) of shape (probes, gallery)."""
        mate_scores = []
        mate_ranks = []
        non_mated_scores = []
        for scores, same in blocks:
            is_mated = same.any(axis=1)
            non_mated_scores.append(scores[~is_mated].max(axis=1))
            scores = scores[is_mated]
            mate_column = np.where(same[is_mated], scores, -np.inf).argmax(axis=1)[:, None]
            mate_score = np.take_along_axis(scores, mate_column, axis=1)
            columns = np.arange(scores.shape[1])
            is_ahead = (scores > mate_score) | ((scores == mate_score) & (columns < mate_column))
            mate_scores.append(mate_score[:, 0])
            mate_ranks.append(is_ahead.sum(axis=1) + 1)
        return cls(np.concatenate(mate_scores), np.concatenate(mate_ranks), np.concatenate(non_mated_scores))

    def rank_accuracy(self, rank: int) -> float:
        """Return the fraction of mated probes whose mate is within `rank`."""
        return float((self.mate_ranks <= rank).mean())

    def dir_at_far(self, far: float, rank: int = 1) -> float | None:
        """Return the fraction of mated probes whose mate is within `rank` and is accepted.

        The threshold accepts the fraction `far` of non-mated probes. With too few of those, return None.
        """
        if len(self.stranger_scores) == 0:
            return None
        threshold = Scores.of(self.mate_scores, self.stranger_scores).threshold_at_far(far)
        if threshold is None:
            return None
        is_accepted = self.mate_scores >= np.float64(threshold)
        is_within_rank = self.mate_ranks <= rank
        return float((is_accepted & is_within_rank).mean())

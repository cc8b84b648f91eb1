"""The 1:N metrics: closed-set and open-set identification."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from vmffl.metrics.verification import Scores, refuse_nan


@dataclass(frozen=True)
class SearchScores:
    """The scores and ranks of a 1:N search, from which the identification metrics are computed.

    A probe is mated if its identity is in the gallery, and non-mated otherwise. Create an instance with `of`.

    Attributes:
        mate_scores: For each mated probe, its highest score with a gallery entry of its own identity,
            (mated probes,).
        mate_ranks: The rank of that entry among all gallery entries, starting at 1, (mated probes,). Among
            equal scores, the earlier entry ranks first.
        stranger_scores: For each non-mated probe, its highest score with any entry, (non-mated probes,).

    Example:
        >>> import numpy as np
        >>> from vmffl.metrics import SearchScores
        >>> scores = np.array([[0.9, 0.1], [0.6, 0.4], [0.2, 0.3]])  # Three probes, two gallery entries.
        >>> same = np.array([[True, False], [False, True], [False, False]])
        >>> search = SearchScores.of([(scores, same)])
        >>> search.rank_accuracy(1), search.rank_accuracy(2)
        (0.5, 1.0)
    """

    mate_scores: np.ndarray
    mate_ranks: np.ndarray
    stranger_scores: np.ndarray

    @classmethod
    def of(cls, blocks: Iterable[tuple[np.ndarray, np.ndarray]]) -> "SearchScores":
        """Collect the results of a search from blocks of its score matrix.

        Args:
            blocks: One `(scores, same)` tuple for each block of probes. Both arrays have the shape
                (probes, gallery entries). `same` is boolean, and is True where the identities are equal.

        Returns:
            The scores and ranks of the probes of all blocks.
        """
        mate_scores = []
        mate_ranks = []
        non_mated_scores = []
        for scores, same in blocks:
            refuse_nan(scores=scores)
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
        """Compute the closed-set identification rate at one rank, which is one point of the CMC curve.

        Args:
            rank: The number of best matches to consider.

        Returns:
            The fraction of the mated probes that have their own identity among these matches.
        """
        return float((self.mate_ranks <= rank).mean())

    def dir_at_far(self, far: float, rank: int = 1) -> float | None:
        """Compute the open-set detection and identification rate (DIR), also called TPIR.

        Args:
            far: The fraction of the non-mated probes that the threshold accepts. In a 1:N search, this false
                accept rate is also called FPIR. The threshold is chosen as in `Scores.threshold_at_far`.
            rank: The number of best matches to consider.

        Returns:
            The fraction of the mated probes whose own identity is among these matches, with a score of at
            least the threshold. None if there are fewer than 1 / `far` non-mated probes.
        """
        if len(self.stranger_scores) == 0:
            return None
        threshold = Scores.of(self.mate_scores, self.stranger_scores).threshold_at_far(far)
        if threshold is None:
            return None
        is_accepted = self.mate_scores >= np.float64(threshold)
        is_within_rank = self.mate_ranks <= rank
        return float((is_accepted & is_within_rank).mean())

"""One model's scores for each kind of comparison. Large tables of scores are computed in blocks."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from vmffl.benchmarks import AllPairs, Benchmark, Pairs, Search
from vmffl.embeddings import Embeddings
from vmffl.embeddings.decisions import default_pooling
from vmffl.embeddings.scores import (
    Pooling,
    Score,
    Templates,
    pool,
    require_kappa,
    row_blocks,
    score_pairs,
    score_table,
)
from vmffl.errors import InputError
from vmffl.metrics import ScoreCollector, Scores, SearchScores
from vmffl.metrics.neighbours import Retrieval, retrieval_by_scores

_TRIALS_AT_ONCE = 2  # NumPy sorts on one core, and more trials would take much memory.


@dataclass(frozen=True)
class Scorer:
    """Scores a benchmark's comparisons between one model's templates."""

    benchmark: Benchmark
    templates: Templates
    score: Score
    pooling: Pooling

    @classmethod
    def of(cls, benchmark: Benchmark, faces: Embeddings, score: Score, pooling: Pooling | None) -> "Scorer":
        """Pool the benchmark's templates, given one row for each of its faces. None is the usual pooling."""
        faces.check()
        if pooling is None:
            pooling = "media" if benchmark.pools_by_media and score == "cosine" else default_pooling(score)
        require_kappa(faces.kappa is not None, score, pooling)
        owners = np.arange(len(faces)) if benchmark.owners is None else benchmark.owners
        return cls(
            benchmark, pool(faces, owners, benchmark.members, benchmark.media, pooling), score, pooling
        )

    def pairs(self, pairs: Pairs) -> np.ndarray:
        """Return the score of each pair."""
        return score_pairs(self.templates, pairs.left, pairs.right, self.score)

    def trials(self) -> Iterator[Scores]:
        """Yield the scores of each of the benchmark's trials."""
        trials = self.benchmark.trials
        with ThreadPoolExecutor(_TRIALS_AT_ONCE) as threads:
            for start in range(0, len(trials), _TRIALS_AT_ONCE):
                yield from threads.map(self.trial, trials[start : start + _TRIALS_AT_ONCE])

    def trial(self, trial: Pairs | AllPairs) -> Scores:
        """Return the genuine and impostor scores of a trial, which give its ROC."""
        if isinstance(trial, Pairs):
            scores = self.pairs(trial)
            return Scores.of(scores[trial.same], scores[~trial.same])
        identities = self._identities
        _, counts = np.unique(identities[trial.templates], return_counts=True)
        impostor_pairs = int(len(trial.templates) ** 2 - (counts**2).sum()) // 2
        collector = ScoreCollector(impostor_pairs)
        for rows, columns, table in self.triangle(trial):
            # The columns are in order of identity, so only the first few have genuine pairs and need masks.
            mixed = int(np.searchsorted(identities[columns], identities[rows[-1]], "right"))
            is_genuine, is_impostor = self._masks(rows, columns[:mixed])
            collector.add(table[:, :mixed][is_genuine], table[:, :mixed][is_impostor])
            collector.add(np.empty(0, table.dtype), table[:, mixed:])
        return collector.finish()

    def hardest(self, trial: Pairs | AllPairs) -> Pairs:
        """Return a set of pairs that includes the trial's hardest pairs.

        These are all pairs of a list, or else each template's lowest genuine and highest impostor pair.
        """
        if isinstance(trial, Pairs):
            return trial
        parts = []
        for rows, columns, table in self.triangle(trial):
            is_genuine, is_impostor = self._masks(rows, columns)
            parts.append(_hardest_of_rows(rows, columns, -table, is_genuine, same=True))
            parts.append(_hardest_of_rows(rows, columns, table, is_impostor, same=False))
        return Pairs.join(parts)

    def search(self, search: Search) -> SearchScores:
        """Return the ranks and scores of a search's probes."""
        scores = SearchScores.of(self._search_blocks(search))
        if not len(scores.mate_ranks):
            raise InputError(
                f"{self.benchmark.title}: no probe's identity is in the gallery. A search needs at least one "
                "mated probe"
            )
        return scores

    def retrieval(self) -> Retrieval:
        """Return the retrieval metrics, with each template as a query among all the others."""
        everyone = np.arange(len(self.templates))
        return retrieval_by_scores(
            lambda rows: score_table(self.templates, rows, everyone, self.score), self._identities
        )

    def triangle(self, trial: AllPairs) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield the upper triangle of all pairs' scores in blocks of (rows, columns, scores).

        The templates are in order of identity, and a block's columns start at its first row.
        """
        ordered = trial.templates[np.argsort(self._identities[trial.templates], kind="stable")]
        for block in row_blocks(len(ordered), len(ordered)):
            rows = ordered[block]
            columns = ordered[block.start :]
            yield rows, columns, score_table(self.templates, rows, columns, self.score)

    @property
    def _identities(self) -> np.ndarray:
        assert self.benchmark.subjects is not None
        return self.benchmark.subjects

    def _masks(self, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return where a block of `triangle` has genuine pairs, and where it has impostor pairs."""
        is_above_diagonal = np.arange(len(rows))[:, None] < np.arange(len(columns))
        is_same = self._identities[rows, None] == self._identities[columns]
        return is_above_diagonal & is_same, is_above_diagonal & ~is_same

    def _search_blocks(self, search: Search) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for block in row_blocks(len(search.probes), len(search.gallery)):
            probes = search.probes[block]
            is_mate = self._identities[probes, None] == self._identities[search.gallery]
            yield score_table(self.templates, probes, search.gallery, self.score), is_mate


def _hardest_of_rows(
    rows: np.ndarray, columns: np.ndarray, hardness: np.ndarray, is_allowed: np.ndarray, same: bool
) -> Pairs:
    hardest = np.where(is_allowed, hardness, -np.inf).argmax(axis=1)
    has_any = is_allowed[np.arange(len(rows)), hardest]
    return Pairs(rows, columns[hardest], np.full(len(rows), same)).where(has_any)

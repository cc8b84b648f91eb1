"""The scores of each kind of comparison, in blocks."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from vmffl.benchmarks import AllPairs, Benchmark, Pairs, Search
from vmffl.embeddings.scoring import Score
from vmffl.embeddings.templates import Templates, row_blocks, score_pairs, score_table
from vmffl.errors import InputError
from vmffl.metrics import ScoreCollector, Scores, SearchScores
from vmffl.metrics.retrieval import retrieval_sums


@dataclass(frozen=True)
class Scorer:
    benchmark: Benchmark
    templates: Templates
    score: Score

    @property
    def _subjects(self) -> np.ndarray:
        assert self.benchmark.subjects is not None
        return self.benchmark.subjects

    def pairs(self, pairs: Pairs) -> np.ndarray:
        return score_pairs(self.templates, pairs.left, pairs.right, self.score)

    def trials(self) -> Iterator[Scores]:
        """Two at a time: NumPy sorts on one core, and more would take much memory."""
        with ThreadPoolExecutor(2) as threads:
            for first in range(0, len(self.benchmark.trials), 2):
                yield from threads.map(self.trial, self.benchmark.trials[first : first + 2])

    def trial(self, trial: Pairs | AllPairs) -> Scores:
        if isinstance(trial, Pairs):
            scores = self.pairs(trial)
            return Scores.of(scores[trial.same], scores[~trial.same])
        counts, total = (
            np.unique(self._subjects[trial.templates], return_counts=True)[1],
            len(trial.templates),
        )
        collector = ScoreCollector(int(total * total - (counts * counts).sum()) // 2)
        for rows, columns, table in self.triangle(trial):
            # In order of person, genuine pairs lie in the first few columns; only those need masks.
            near = int(np.searchsorted(self._subjects[columns], self._subjects[rows[-1]], "right"))
            genuine, impostor = self._masks(rows, columns[:near])
            collector.add(table[:, :near][genuine], table[:, :near][impostor])
            collector.add(table[:0, 0].copy(), table[:, near:])
        return collector.finish()

    def hardest(self, trial: Pairs | AllPairs) -> Pairs:
        """Pairs that include a trial's worst: all that are listed, or each face's hardest of either kind."""
        if isinstance(trial, Pairs):
            return trial
        parts = []
        for rows, columns, table in self.triangle(trial):
            for mask, same in zip(self._masks(rows, columns), (True, False), strict=True):
                worst = np.where(mask, -table if same else table, -np.inf).argmax(axis=1)
                has_any = mask[np.arange(len(rows)), worst]
                parts.append(Pairs(rows, columns[worst], np.full(len(rows), same)).where(has_any))
        return Pairs.join(parts)

    def search(self, search: Search) -> SearchScores:
        gallery = search.gallery
        blocks = (search.probes[block] for block in row_blocks(len(search.probes), len(gallery)))
        scores = SearchScores.of(
            (
                score_table(self.templates, rows, gallery, self.score),
                self._subjects[rows, None] == self._subjects[gallery],
            )
            for rows in blocks
        )
        if not len(scores.mate_ranks):
            raise InputError(f"{self.benchmark.title}: no probe's person is in the gallery")
        return scores

    def retrieval(self, ranks: Sequence[int]) -> np.ndarray:
        """Mean Recall@K for each rank, then MAP@R, over the templates whose class has another."""
        everyone, subjects = np.arange(len(self.templates)), self._subjects
        relevant = np.bincount(subjects)[subjects] - 1
        queries, sums = np.flatnonzero(relevant), np.zeros(len(ranks) + 1)
        for rows in (queries[block] for block in row_blocks(len(queries), len(everyone) // 4 + 1)):
            table = score_table(self.templates, rows, everyone, self.score)
            table[np.arange(len(rows)), rows] = -np.inf
            top = min(max(*ranks, relevant[rows].max()), len(everyone) - 1)
            neighbours = torch.from_numpy(table).topk(top).indices.numpy()
            sums += retrieval_sums(subjects[neighbours] == subjects[rows, None], relevant[rows], ranks)
        return sums / len(queries)

    def triangle(self, trial: AllPairs) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Blocks of rows, each with the columns from its first row on, and their scores."""
        order = trial.templates[np.argsort(self._subjects[trial.templates], kind="stable")]
        for block in row_blocks(len(order), len(order)):
            rows, columns = order[block], order[block.start :]
            yield rows, columns, score_table(self.templates, rows, columns, self.score)

    def _masks(self, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        later = np.arange(len(rows))[:, None] < np.arange(len(columns))
        same = self._subjects[rows, None] == self._subjects[columns]
        return later & same, later & ~same

"""A result's figures in each draw of the bootstrap. Pairs share faces, so it is people who are drawn."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from vmffl.benchmarks import AllPairs, Benchmark, Pairs
from vmffl.evaluation.comparisons import Scorer
from vmffl.images.people import people_of
from vmffl.metrics import Scores
from vmffl.metrics.bootstrap import Resampling, Sample

# Impostor pairs are thinned to about this many at each threshold, which adds under 2% of noise to a FAR.
_KEPT_IMPOSTORS = 10_000
_FEW_IMPOSTORS_A_PERSON = 10
_UNKNOWN = "This list does not say who is who, so the intervals resample faces, with those that a pair links."


def people_of_templates(benchmark: Benchmark) -> list[str]:
    """Whose each template is, by its first face; "" where that is unknown."""
    faces = benchmark.faces
    people = (
        [face.person for face in faces]
        if all(face.person for face in faces)
        else people_of([face.name for face in faces])
    )
    return [people[face] for face in benchmark.first_faces()]


@dataclass(frozen=True)
class Errors:
    """Of one kind of pair, at one threshold."""

    count: int
    pairs: int
    rates: np.ndarray  # in each draw


class Bootstrap:
    """Made once for a benchmark, so that every model meets the same draws."""

    def __init__(self, benchmark: Benchmark) -> None:
        self.benchmark = benchmark
        self.notes: list[str] = []

    @cached_property
    def people(self) -> np.ndarray:
        """Each template's person, numbered from 0."""
        benchmark, subjects = self.benchmark, self.benchmark.subjects
        if subjects is not None and subjects.min() >= 0:
            return np.unique(subjects, return_inverse=True)[1]
        listed = [part for part in (*benchmark.folds, *benchmark.trials) if isinstance(part, Pairs)]
        names, people = np.unique(people_of_templates(benchmark), return_inverse=True)
        # A few labels may be wrong, as YTF's are.
        if names[0] and all(
            ((people[part.left] == people[part.right]) == part.same).mean() > 0.9 for part in listed
        ):
            return people
        self.notes.append(_UNKNOWN)
        genuine = Pairs.join([part.where(part.same) for part in listed])
        links = coo_array((genuine.same, (genuine.left, genuine.right)), shape=(len(people), len(people)))
        return connected_components(links, directed=False)[1]

    @cached_property
    def _resampling(self) -> Resampling:
        return Resampling(int(self.people.max()) + 1)

    def at_thresholds(self, pairs: Pairs, margins: np.ndarray) -> tuple[Errors, Errors]:
        """False accepts and false rejects of listed pairs, given each one's score less its threshold."""
        genuine, impostors = self._samples(pairs, margins)
        return self._errors(impostors, impostors.scores >= 0), self._errors(genuine, genuine.scores < 0)

    def of_trial(
        self,
        scorer: Scorer | np.ndarray,
        trial: Pairs | AllPairs,
        scores: Scores,
        fars: Sequence[float],
        threshold: float | None = None,
    ) -> tuple[list[np.ndarray], tuple[Errors, Errors] | None]:
        """The TAR at each FAR, whose threshold is found anew in each draw; and the errors at `threshold`.

        Listed pairs may come with their scores in place of a scorer.
        """
        total, draw = scores.impostors, self._resampling
        points = [scores.threshold_at_far(far) or 0.0 for far in fars]
        # Each tier's lowest score, and the impostors expected at its threshold.
        tiers = [(-np.inf, float(total))]
        tiers += [(scores.threshold_at_far(min(2 * far + 60 / total, 1)) or 0.0, far * total) for far in fars]
        tiers += [] if threshold is None else [(threshold, scores.errors(threshold)[0])]
        genuine, (everyone, *tails) = self._gather(
            scorer, trial, [(low, int(n // _KEPT_IMPOSTORS) | 1) for low, n in tiers]
        )
        growth, tars, errors = draw.count(everyone) / max(len(everyone), 1), [], None
        with np.errstate(
            invalid="ignore", divide="ignore"
        ):  # a draw of very few people may lack a kind of pair
            for far, point, tail in zip(fars, points, tails, strict=False):
                wanted = (tail.scores >= point).sum() if far * total >= 2 * _KEPT_IMPOSTORS else far * total
                tars.append(
                    draw.count_from(genuine, draw.kth_largest(tail, wanted * growth)) / draw.count(genuine)
                )
            if threshold is not None:
                accepts = scores.errors(threshold)[0]
                rates = accepts / total * draw.count(tails[-1]) / max(len(tails[-1]), 1) / growth
                errors = (
                    Errors(accepts, total, rates),
                    self._errors(genuine, genuine.scores < np.float64(threshold)),
                )
        return tars, errors

    def _errors(self, sample: Sample, is_wrong: np.ndarray) -> Errors:
        with np.errstate(invalid="ignore"):
            rates = self._resampling.count(sample.where(is_wrong)) / self._resampling.count(sample)
        return Errors(int(is_wrong.sum()), len(sample), rates)

    def _samples(self, pairs: Pairs, scores: np.ndarray) -> tuple[Sample, Sample]:
        """The genuine pairs, and the impostors."""
        both = Sample(self.people[pairs.left], self.people[pairs.right], scores)
        genuine, first, second = (
            both.where(pairs.same),
            both.first[~pairs.same],
            self.people[pairs.right[~pairs.same]],
        )
        busy = np.bincount(np.concatenate([first, second]), minlength=1)
        impostors = Sample(first, second, scores[~pairs.same])
        # Weighting a pair by both its people triples its own noise. That is nothing where people share many
        # pairs, and most of the interval in a list like LFW's: there a pair goes with the busier of its two.
        if busy.sum() < _FEW_IMPOSTORS_A_PERSON * np.count_nonzero(busy):
            impostors = Sample(np.where(busy[first] >= busy[second], first, second), None, impostors.scores)
        return Sample(genuine.first, None, genuine.scores), impostors

    def _gather(
        self, scorer: Scorer | np.ndarray, trial: Pairs | AllPairs, tiers: list[tuple[float, int]]
    ) -> tuple[Sample, list[Sample]]:
        """The genuine pairs; and for each tier (lowest score, n), every n-th impostor that reaches it."""
        if isinstance(trial, Pairs):
            genuine, impostors = self._samples(
                trial, scorer.pairs(trial) if isinstance(scorer, Scorer) else scorer
            )
            return genuine, [
                impostors.where(stride * np.flatnonzero(impostors.scores[::stride] >= low))
                for low, stride in tiers
            ]
        assert isinstance(scorer, Scorer)
        parts: list[list[tuple[np.ndarray, ...]]] = [[] for _ in range(len(tiers) + 1)]
        for rows, columns, table in scorer.triangle(trial):
            left, right, flat = self.people[rows], self.people[columns], table.ravel()
            row, column = np.nonzero(
                np.triu(left[:, None] == right[: np.searchsorted(right, left[-1], "right")], 1)
            )
            parts[-1].append((left[row], left[row], table[row, column]))
            for found, (low, stride) in zip(parts, tiers, strict=False):
                while math.gcd(stride, len(columns)) > 1:  # or it would keep to a few columns
                    stride += 1
                row, column = np.divmod(stride * np.flatnonzero(flat[::stride] >= low), len(columns))
                is_impostor = (column > row) & (left[row] != right[column])
                found.append(
                    tuple(values[is_impostor] for values in (left[row], right[column], table[row, column]))
                )
        *tails, same = (Sample(*map(np.concatenate, zip(*found, strict=True))) for found in parts)
        return Sample(same.first, None, same.scores), tails

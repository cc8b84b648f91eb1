"""Confidence intervals: the values of a result's metrics in each bootstrap sample.

Pairs share faces and are not independent, so identities are resampled instead of pairs.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vmffl.benchmarks import AllPairs, Benchmark, Pairs
from vmffl.benchmarks.description import listed_pairs
from vmffl.embeddings.arrays import components_of
from vmffl.evaluation.scorer import Scorer
from vmffl.images.identities import people_of
from vmffl.metrics import Scores
from vmffl.metrics.bootstrap import Resampling, Sample

# Impostor pairs are thinned to about this many at each threshold, which adds under 2% of noise to a FAR.
_KEPT_IMPOSTORS = 10_000
# The threshold for a FAR may be lower in a bootstrap sample than in the whole set. To include it, the kept
# tail has this many times the pairs that the FAR accepts, plus some extra pairs in case those are few.
_TAIL_FACTOR = 2
_TAIL_EXTRA_PAIRS = 60
_FEW_IMPOSTORS_PER_IDENTITY = 10
# Identities are taken from the faces' names if they agree with this fraction of a list's labels. It is below
# 1 because YTF's list has wrong labels.
_LEAST_AGREEMENT_WITH_LIST = 0.9
_UNKNOWN = (
    "The identities of the faces in this list are unknown. For the confidence intervals, faces that are "
    "linked by genuine pairs are resampled together as one identity."
)


def identities_of_templates(benchmark: Benchmark) -> list[str]:
    """Return each template's identity, by its first face, or "" where that is unknown."""
    identities = [face.person for face in benchmark.faces]
    if not all(identities):
        identities = people_of([face.name for face in benchmark.faces])
    return [identities[face] for face in benchmark.first_faces()]


def numbered_identities(benchmark: Benchmark) -> tuple[np.ndarray, bool]:
    """Return each template's identity, numbered from 0, and whether the benchmark gives the identities.

    If it does not, the templates that its genuine pairs connect count as one identity.
    """
    subjects = benchmark.subjects
    if subjects is not None and subjects.min() >= 0:
        return np.unique(subjects, return_inverse=True)[1], True
    listed = listed_pairs(benchmark)
    names, identities = np.unique(identities_of_templates(benchmark), return_inverse=True)
    if "" not in names and all(_agrees_with(pairs, identities) for pairs in listed):
        return identities, True
    pairs = Pairs.join(listed)
    return components_of(pairs.left[pairs.same], pairs.right[pairs.same], len(identities)), False


@dataclass(frozen=True)
class Tail:
    """Of every `stride`-th impostor pair, those whose score is at least `lowest`."""

    lowest: float
    stride: int

    def positions_in(self, scores: np.ndarray) -> np.ndarray:
        """Return the positions of the tail's pairs among these scores."""
        return self.stride * np.flatnonzero(scores[:: self.stride] >= self.lowest)


@dataclass(frozen=True)
class ErrorCount:
    """How many pairs of one kind are decided wrongly, and the error rate in each bootstrap sample."""

    count: int
    pairs: int
    rates: np.ndarray


@dataclass(frozen=True)
class Errors:
    """Both kinds of error at a fixed threshold."""

    false_accepts: ErrorCount
    false_rejects: ErrorCount

    def accuracy(self) -> np.ndarray:
        """Return each bootstrap sample's accuracy, with both kinds of pair in their original proportion."""
        accepts = self.false_accepts
        rejects = self.false_rejects
        wrong = accepts.pairs * accepts.rates + rejects.pairs * rejects.rates
        return 1 - wrong / (accepts.pairs + rejects.pairs)

    def balanced_accuracy(self) -> np.ndarray:
        """Return the accuracy in each bootstrap sample, with equal weight on the two kinds of pair."""
        return 1 - (self.false_accepts.rates + self.false_rejects.rates) / 2


class ResampledTrial:
    """A trial's metrics in each bootstrap sample, at the FARs and threshold given to `Bootstrap`."""

    def __init__(
        self,
        resampling: Resampling,
        roc: Scores,
        threshold: float | None,
        genuine: Sample,
        impostors: Mapping[Tail, Sample],
    ) -> None:
        self._resampling = resampling
        self._roc = roc
        self._threshold = threshold
        self._genuine = genuine
        self._impostors = impostors
        # How many impostor pairs each bootstrap sample has, relative to the whole set.
        all_impostors = impostors[_tail_of_all(roc)]
        self._relative_size = resampling.count(all_impostors) / max(len(all_impostors), 1)

    @np.errstate(invalid="ignore", divide="ignore")  # A bootstrap sample may lack one kind of pair.
    def tar(self, far: float) -> np.ndarray | None:
        """Return the TAR at a FAR, with a threshold for each bootstrap sample. None means not measurable."""
        threshold = self._roc.threshold_at_far(far)
        if threshold is None:
            return None
        tail = _tail_for_far(self._roc, far)
        impostors = self._impostors[tail]
        accepted = far * self._roc.impostors
        if tail.stride > 1:
            accepted = (impostors.scores >= threshold).sum()
        thresholds = self._resampling.kth_largest(impostors, accepted * self._relative_size)
        return self._resampling.count_from(self._genuine, thresholds) / self._resampling.count(self._genuine)

    @np.errstate(invalid="ignore", divide="ignore")
    def errors(self) -> Errors:
        """Return the errors at the threshold, which is the same in every bootstrap sample."""
        assert self._threshold is not None
        false_accepts, _ = self._roc.errors(self._threshold)
        accepted = self._impostors[_tail_for_threshold(self._roc, self._threshold)]
        far = false_accepts / self._roc.impostors
        fars = far * self._resampling.count(accepted) / max(len(accepted), 1) / self._relative_size
        is_rejected = self._genuine.scores < np.float64(self._threshold)
        return Errors(
            ErrorCount(false_accepts, self._roc.impostors, fars),
            _count_errors(self._resampling, self._genuine, is_rejected),
        )


class Bootstrap:
    """The resampling of one benchmark's identities. Models that share it get the same bootstrap samples."""

    def __init__(self, benchmark: Benchmark) -> None:
        self.benchmark = benchmark
        self.notes: list[str] = []

    @cached_property
    def identities(self) -> np.ndarray:
        """Each template's identity, numbered from 0."""
        identities, are_known = numbered_identities(self.benchmark)
        if not are_known:
            self.notes.append(_UNKNOWN)
        return identities

    def errors_of_pairs(self, pairs: Pairs, margins: np.ndarray) -> Errors:
        """Return the errors of listed pairs, given each one's score minus its threshold."""
        genuine, impostors = self._split(pairs, margins)
        return Errors(
            _count_errors(self._resampling, impostors, impostors.scores >= 0),
            _count_errors(self._resampling, genuine, genuine.scores < 0),
        )

    @np.errstate(invalid="ignore", divide="ignore")
    def false_accepts_of(self, impostors: Pairs, is_accepted: np.ndarray) -> ErrorCount:
        """Return the errors among any number of impostor pairs, given which of them are accepted."""
        _, sample = self._split(impostors, is_accepted)
        accepted = sample.where(is_accepted)
        rate = len(accepted) / max(len(sample), 1)
        rates = rate * self._relative_size(accepted) / self._relative_size(sample)
        return ErrorCount(len(accepted), len(sample), rates)

    def resample_pairs(
        self,
        pairs: Pairs,
        scores: np.ndarray,
        roc: Scores,
        fars: Sequence[float],
        threshold: float | None = None,
    ) -> ResampledTrial:
        """Resample listed pairs with these scores, to measure the TAR at `fars` and errors at `threshold`."""
        genuine, impostors = self._split(pairs, scores)
        tails = _tails(roc, fars, threshold)
        thinned = {tail: impostors.where(tail.positions_in(impostors.scores)) for tail in tails}
        return ResampledTrial(self._resampling, roc, threshold, genuine, thinned)

    def resample_trial(
        self,
        scorer: Scorer,
        trial: Pairs | AllPairs,
        roc: Scores,
        fars: Sequence[float],
        threshold: float | None = None,
    ) -> ResampledTrial:
        """Do what `resample_pairs` does, for a trial of either kind."""
        if isinstance(trial, Pairs):
            return self.resample_pairs(trial, scorer.pairs(trial), roc, fars, threshold)
        genuine, thinned = _thin_all_pairs(scorer, trial, self.identities, _tails(roc, fars, threshold))
        return ResampledTrial(self._resampling, roc, threshold, genuine, thinned)

    @cached_property
    def _resampling(self) -> Resampling:
        return Resampling(int(self.identities.max()) + 1)

    def _relative_size(self, sample: Sample) -> np.ndarray:
        """Return how many pairs each bootstrap sample has, relative to the given pairs."""
        thinned = sample.where(np.arange(0, len(sample), _stride(len(sample))))
        return self._resampling.count(thinned) / max(len(thinned), 1)

    def _split(self, pairs: Pairs, scores: np.ndarray) -> tuple[Sample, Sample]:
        """Return the genuine pairs and the impostor pairs, with the identities that resample them."""
        left = self.identities[pairs.left]
        right = self.identities[pairs.right]
        genuine = Sample(left, None, scores).where(pairs.same)
        is_impostor = ~pairs.same
        return genuine, _impostor_sample(left[is_impostor], right[is_impostor], scores[is_impostor])


def _agrees_with(pairs: Pairs, identities: np.ndarray) -> bool:
    is_same = identities[pairs.left] == identities[pairs.right]
    return bool((is_same == pairs.same).mean() > _LEAST_AGREEMENT_WITH_LIST)


def _impostor_sample(left: np.ndarray, right: np.ndarray, scores: np.ndarray) -> Sample:
    """Resample each pair by both of its identities or, if identities have few pairs, by the one with more.

    Weighting a pair by both triples its own variance. That is negligible where identities share many pairs,
    but it would be most of the confidence interval in a list like LFW's.
    """
    pair_counts = np.bincount(np.concatenate([left, right]), minlength=1)
    if pair_counts.sum() >= _FEW_IMPOSTORS_PER_IDENTITY * np.count_nonzero(pair_counts):
        return Sample(left, right, scores)
    return Sample(np.where(pair_counts[left] >= pair_counts[right], left, right), None, scores)


@np.errstate(invalid="ignore")
def _count_errors(resampling: Resampling, sample: Sample, is_wrong: np.ndarray) -> ErrorCount:
    rates = resampling.count(sample.where(is_wrong)) / resampling.count(sample)
    return ErrorCount(int(is_wrong.sum()), len(sample), rates)


def _thin_all_pairs(
    scorer: Scorer, trial: AllPairs, identities: np.ndarray, tails: Sequence[Tail]
) -> tuple[Sample, dict[Tail, Sample]]:
    """Return a trial's genuine pairs, and the impostor pairs of each tail, from one pass over its scores."""
    genuine = []
    impostors: dict[Tail, list[Sample]] = {tail: [] for tail in tails}
    for rows, columns, table in scorer.triangle(trial):
        left = identities[rows]
        right = identities[columns]
        genuine.append(_genuine_in_block(left, right, table))
        for tail, parts in impostors.items():
            parts.append(_impostors_in_block(left, right, table, tail))
    return Sample.join(genuine), {tail: Sample.join(parts) for tail, parts in impostors.items()}


def _genuine_in_block(left: np.ndarray, right: np.ndarray, table: np.ndarray) -> Sample:
    # The columns are in order of identity, so only the first few have genuine pairs.
    mixed = np.searchsorted(right, left[-1], "right")
    rows, columns = np.nonzero(np.triu(left[:, None] == right[:mixed], 1))
    return Sample(left[rows], None, table[rows, columns])


def _impostors_in_block(left: np.ndarray, right: np.ndarray, table: np.ndarray, tail: Tail) -> Sample:
    stride = tail.stride
    while math.gcd(stride, len(right)) > 1:  # Otherwise only a few columns would be sampled.
        stride += 1
    rows, columns = np.divmod(Tail(tail.lowest, stride).positions_in(table.ravel()), len(right))
    is_impostor = (columns > rows) & (left[rows] != right[columns])
    return Sample(left[rows], right[columns], table[rows, columns]).where(is_impostor)


def _tails(roc: Scores, fars: Sequence[float], threshold: float | None) -> list[Tail]:
    tails = [_tail_of_all(roc)]
    tails += [_tail_for_far(roc, far) for far in fars if roc.threshold_at_far(far) is not None]
    if threshold is not None:
        tails.append(_tail_for_threshold(roc, threshold))
    return tails


def _tail_of_all(roc: Scores) -> Tail:
    return Tail(-np.inf, _stride(roc.impostors))


def _tail_for_far(roc: Scores, far: float) -> Tail:
    far_of_tail = min(_TAIL_FACTOR * far + _TAIL_EXTRA_PAIRS / roc.impostors, 1)
    lowest = roc.threshold_at_far(far_of_tail)
    assert lowest is not None
    return Tail(lowest, _stride(far * roc.impostors))


def _tail_for_threshold(roc: Scores, threshold: float) -> Tail:
    false_accepts, _ = roc.errors(threshold)
    return Tail(threshold, _stride(false_accepts))


def _stride(accepted_pairs: float) -> int:
    """Return a stride that keeps about `_KEPT_IMPOSTORS` pairs. It is odd, because lists often alternate."""
    stride = int(accepted_pairs // _KEPT_IMPOSTORS)
    return stride if stride % 2 else stride + 1

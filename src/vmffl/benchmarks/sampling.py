"""Listing a trial's pairs, or a seeded sample of them where they would not fit in memory."""

from dataclasses import dataclass

import numpy as np

from vmffl.benchmarks.comparisons import AllPairs, Pairs
from vmffl.benchmarks.description import Benchmark

MOST_LISTED = 1 << 23  # Of each kind of pair. All the pairs of 4,096 faces are still listed.


@dataclass(frozen=True)
class PairSample:
    """A sample of a trial's pairs, with the numbers of genuine and impostor pairs in the whole trial."""

    pairs: Pairs
    genuine_count: int
    impostor_count: int

    @property
    def is_complete(self) -> bool:
        """Whether no pair was left out."""
        return len(self.pairs) == self.genuine_count + self.impostor_count

    def share_of(self, flags: np.ndarray) -> float:
        """Estimate the fraction of the whole trial that is flagged, from a flag for each of `pairs`."""
        genuine = self.genuine_count * flags[self.pairs.same].mean()
        impostors = self.impostor_count * flags[~self.pairs.same].mean()
        return float(genuine + impostors) / (self.genuine_count + self.impostor_count)


def sample_trial(
    benchmark: Benchmark, trial: Pairs | AllPairs, most_impostors: int = MOST_LISTED
) -> PairSample:
    """Return at most `MOST_LISTED` of a trial's genuine pairs, and `most_impostors` of its impostor pairs."""
    if isinstance(trial, AllPairs):
        assert benchmark.subjects is not None
        return sample_all_pairs(trial.templates, benchmark.subjects, MOST_LISTED, most_impostors)
    genuine = np.flatnonzero(trial.same)
    impostors = np.flatnonzero(~trial.same)
    kept = [genuine[_sample(len(genuine), MOST_LISTED)], impostors[_sample(len(impostors), most_impostors)]]
    return PairSample(trial.where(np.concatenate(kept)), len(genuine), len(impostors))


def sample_all_pairs(
    templates: np.ndarray, identities: np.ndarray, most_genuine: int, most_impostors: int
) -> PairSample:
    """Return pairs among these templates, where template t has the identity `identities[t]`."""
    ordered = templates[np.argsort(identities[templates], kind="stable")].astype(np.int32)
    # In this order, the later templates up to the end of its identity are a template's mates.
    end_of_identity = np.searchsorted(identities[ordered], identities[ordered], "right")
    mate_counts = end_of_identity - np.arange(1, len(ordered) + 1)
    other_counts = len(ordered) - end_of_identity

    def pairs_with_run(counts: np.ndarray, end: np.ndarray, most: int, same: bool) -> Pairs:
        """Pair template i with the `counts[i]` templates before position `end[i]`."""
        pairs_so_far = np.cumsum(counts)
        numbers = _sample(int(pairs_so_far[-1]), most)
        first = np.searchsorted(pairs_so_far, numbers, "right")
        second = (end - pairs_so_far)[first] + numbers
        return Pairs(ordered[first], ordered[second], np.full(len(numbers), same))

    genuine = pairs_with_run(mate_counts, end_of_identity, most_genuine, same=True)
    impostors = pairs_with_run(other_counts, np.full(len(ordered), len(ordered)), most_impostors, same=False)
    return PairSample(Pairs.join([genuine, impostors]), int(mate_counts.sum()), int(other_counts.sum()))


def _sample(total: int, most: int) -> np.ndarray:
    """Return all the numbers below `total`, or else a random one from each of `most` equal ranges."""
    if total <= most:
        return np.arange(total)
    edges = np.linspace(0, total, most + 1).astype(np.int64)
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])

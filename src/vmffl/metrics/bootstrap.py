"""A seeded bootstrap over identities, and confidence intervals from it.

In names, a "draw" is one bootstrap sample of the identities, whereas a `Sample` is a set of scored pairs.
Models that use the same `Resampling` get the same bootstrap samples, which allows a paired comparison.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

DRAWS = 1000
Interval = tuple[float, float]

# These limit memory use. The first is the number of weights (pairs × bootstrap samples) held at a time. The
# others are the number of parts in which the counts are converted to floats.
_WEIGHTS_PER_BLOCK = 1 << 22
_FLOAT64_PARTS = 20
_FLOAT32_PARTS = 10

# Confidence intervals are at 95%: between these quantiles, or within z standard deviations.
_QUANTILES = (0.025, 0.975)
_Z = 1.96
_Z_SQUARED = 3.84


@dataclass(frozen=True)
class Sample:
    """Scored pairs, with the identities by which they are resampled. Each field has shape (N,).

    A pair's weight in a bootstrap sample is the number of times that its `first` identity is drawn. If it has
    a `second` identity, the weight is multiplied by the number of times that this one is drawn.
    """

    first: np.ndarray
    second: np.ndarray | None
    scores: np.ndarray

    def __len__(self) -> int:
        return len(self.scores)

    def where(self, kept: np.ndarray) -> "Sample":
        """Return the pairs that a mask or an array of indices selects."""
        second = None if self.second is None else self.second[kept]
        return Sample(self.first[kept], second, self.scores[kept])

    @staticmethod
    def join(parts: Sequence["Sample"]) -> "Sample":
        """Return the pairs of all the parts, of which all or none have a `second`."""
        seconds = [part.second for part in parts if part.second is not None]
        return Sample(
            np.concatenate([part.first for part in parts]),
            np.concatenate(seconds) if seconds else None,
            np.concatenate([part.scores for part in parts]),
        )


class Resampling:
    """`DRAWS` bootstrap samples of the identities 0 to `people` − 1. They are the same in every run."""

    def __init__(self, people: int) -> None:
        self.people = people
        random = np.random.default_rng(0)
        counts = []
        for _ in range(DRAWS):
            drawn = random.integers(people, size=people)
            counts.append(np.bincount(drawn, minlength=people).astype(np.uint8))
        self._counts = np.stack(counts)  # (DRAWS, identities): how often each identity is drawn

    def _weights(self, sample: Sample) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield blocks of bootstrap samples, each with the weight of every pair, (samples, pairs)."""
        draws_per_block = max(_WEIGHTS_PER_BLOCK // max(len(sample), 1), 1)
        for start in range(0, DRAWS, draws_per_block):
            draws = slice(start, start + draws_per_block)
            counts = self._counts[draws]
            weights = counts.take(sample.first, axis=1)
            if sample.second is not None:
                weights = np.multiply(weights, counts.take(sample.second, axis=1), dtype=np.uint16)
            yield draws, weights

    def count(self, sample: Sample) -> np.ndarray:
        """Return the total weight of these pairs in each bootstrap sample."""
        if sample.second is None:
            pairs_by_identity = np.bincount(sample.first, minlength=self.people).astype(float)
            parts = np.array_split(self._counts, _FLOAT64_PARTS)
            return np.concatenate([counts @ pairs_by_identity for counts in parts])
        return np.concatenate([weights.sum(axis=1, dtype=float) for _, weights in self._weights(sample)])

    def kth_largest(self, sample: Sample, k: np.ndarray) -> np.ndarray:
        """Return the `k[i]`-th largest score in each bootstrap sample i."""
        descending = sample.where(np.argsort(-sample.scores))
        scores = np.empty(DRAWS)
        for draws, weights in self._weights(descending):
            wanted = np.maximum(k[draws, None].round(), 1).astype(np.int32)
            # This is the first pair at which the running count reaches the wanted one.
            positions = (weights.cumsum(axis=1, dtype=np.int32) < wanted).sum(axis=1)
            scores[draws] = descending.scores[positions.clip(max=len(descending) - 1)]
        return scores

    def count_from(self, sample: Sample, thresholds: np.ndarray) -> np.ndarray:
        """Count the scores of at least `thresholds[i]` in each bootstrap sample i. `second` is ignored."""
        # A pair's level is the number of distinct thresholds that it reaches.
        distinct, threshold_index = np.unique(thresholds, return_inverse=True)
        levels = np.arange(len(distinct) + 1)
        level_of_pair = np.searchsorted(distinct, sample.scores, "right")
        by_level_and_identity = csr_array(
            (np.ones(len(sample), np.float32), (level_of_pair, sample.first)),
            shape=(len(levels), self.people),
        )
        parts = np.array_split(self._counts, _FLOAT32_PARTS)
        by_level_and_draw = np.hstack(
            [by_level_and_identity @ counts.T.astype(np.float32) for counts in parts]
        )
        reaches_threshold = levels[:, None] > threshold_index
        return (by_level_and_draw * reaches_threshold).sum(axis=0, dtype=float)


def interval(draws: np.ndarray) -> Interval | None:
    """Return the 95% confidence interval of a metric, given its value in each bootstrap sample.

    Values that are not finite are ignored. Return None if fewer than half of `DRAWS` remain.
    """
    draws = draws[np.isfinite(draws)]
    if len(draws) < DRAWS / 2:
        return None
    low, high = np.quantile(draws, _QUANTILES)
    return float(low), float(high)


def rate_interval(draws: np.ndarray, errors: int, pairs: int) -> Interval | None:
    """Return the 95% confidence interval of an error rate, given its value in each bootstrap sample.

    The result also covers Wilson's interval, because with no errors the bootstrap interval would have zero
    width. Return None if there are no pairs.
    """
    if not pairs:
        return None
    bootstrap = interval(draws)
    if bootstrap is None:
        bootstrap = (0, 1)
    bootstrap_low, bootstrap_high = bootstrap
    wilson_low, wilson_high = _wilson_interval(errors, pairs)
    low = min(bootstrap_low, wilson_low)
    high = max(bootstrap_high, wilson_high)
    return max(low, 0), min(high, 1)


def _wilson_interval(errors: int, pairs: int) -> Interval:
    """Return Wilson's score interval, which assumes that the errors are independent."""
    centre = (errors + _Z_SQUARED / 2) / (pairs + _Z_SQUARED)
    variance = errors * (pairs - errors) / pairs
    half_width = _Z * (variance + _Z_SQUARED / 4) ** 0.5 / (pairs + _Z_SQUARED)
    return centre - half_width, centre + half_width

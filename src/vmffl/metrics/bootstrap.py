"""A seeded bootstrap over people.

Models that are scored with one `Resampling` can be compared draw by draw.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

DRAWS = 1000
_CELLS = 1 << 22  # pairs × draws held at a time
Interval = tuple[float, float]


@dataclass(frozen=True)
class Sample:
    """Scored pairs, by their people.

    A pair counts as often as `first` is drawn, times `second` if there is one.
    """

    first: np.ndarray
    second: np.ndarray | None
    scores: np.ndarray

    def __len__(self) -> int:
        return len(self.scores)

    def where(self, kept: np.ndarray) -> "Sample":
        return Sample(self.first[kept], None if self.second is None else self.second[kept], self.scores[kept])


class Resampling:
    def __init__(self, people: int) -> None:
        random, self.people = np.random.default_rng(0), people
        draws = [
            np.bincount(random.integers(people, size=people), minlength=people).astype(np.uint8)
            for _ in range(DRAWS)
        ]
        self._counts = np.stack(draws)  # (draws, people)

    def _weights(self, sample: Sample) -> Iterator[tuple[slice, np.ndarray]]:
        step = max(_CELLS // max(len(sample), 1), 1)
        for draws in (slice(start, start + step) for start in range(0, DRAWS, step)):
            weights = self._counts[draws].take(sample.first, axis=1)
            if sample.second is not None:
                weights = np.multiply(
                    weights, self._counts[draws].take(sample.second, axis=1), dtype=np.uint16
                )
            yield draws, weights

    def count(self, sample: Sample) -> np.ndarray:
        """How many pairs the sample has in each draw."""
        if sample.second is None:
            pairs = np.bincount(sample.first, minlength=self.people).astype(float)
            return np.concatenate([counts @ pairs for counts in np.array_split(self._counts, 20)])
        return np.concatenate([weights.sum(axis=1, dtype=float) for _, weights in self._weights(sample)])

    def kth_largest(self, sample: Sample, k: np.ndarray) -> np.ndarray:
        """In each draw, the score that `k[draw]` pairs reach."""
        sample, found = sample.where(np.argsort(-sample.scores)), np.empty(DRAWS)
        for draws, weights in self._weights(sample):
            places = (
                weights.cumsum(axis=1, dtype=np.int32)
                < np.maximum(k[draws, None].round(), 1).astype(np.int32)
            ).sum(axis=1)
            found[draws] = sample.scores[places.clip(max=len(sample) - 1)]
        return found

    def count_from(self, sample: Sample, thresholds: np.ndarray) -> np.ndarray:
        """In each draw, how many of one person's pairs reach that draw's threshold."""
        levels, level_of = np.unique(thresholds, return_inverse=True)
        passed = np.searchsorted(levels, sample.scores, "right")  # how many of the levels
        table = csr_array(
            (np.ones(len(sample), np.float32), (passed, sample.first)), shape=(len(levels) + 1, self.people)
        )
        by_level = np.hstack(
            [table @ counts.T.astype(np.float32) for counts in np.array_split(self._counts, 10)]
        )
        return (by_level * (np.arange(len(levels) + 1)[:, None] > level_of)).sum(axis=0, dtype=float)


def interval(draws: np.ndarray) -> Interval | None:
    """The middle 95%, of the draws that have the figure."""
    draws = draws[np.isfinite(draws)]
    if len(draws) < DRAWS / 2:
        return None
    low, high = np.quantile(draws, (0.025, 0.975))
    return float(low), float(high)


def rate_interval(draws: np.ndarray, errors: int, pairs: int) -> Interval | None:
    """At least as wide as Wilson's: resampling alone would be certain of a rate that has met no error yet."""
    if not pairs:
        return None
    centre = (errors + 1.92) / (pairs + 3.84)
    half = 1.96 * (errors * (pairs - errors) / pairs + 0.96) ** 0.5 / (pairs + 3.84)
    low, high = interval(draws) or (0, 1)
    return max(min(low, centre - half), 0), min(max(high, centre + half), 1)

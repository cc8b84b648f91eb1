"""What the classifier keeps of its examples: a sum for each class, and a bounded sample for calibration."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import DTypeLike

_BLOCK_ROWS = 4096
# Calibration scores the sample against every class, so with many classes the sample is smaller.
_MOST_SCORES = 20_000_000
_SMALLEST_SAMPLE = 1000
_LARGEST_SAMPLE = 5000
# Outside this range, the squares of a row's elements may have overflowed or underflowed in float32.
_SMALLEST_SAFE_LENGTH = 1e-15
_LARGEST_SAFE_LENGTH = 1e15


@dataclass(frozen=True)
class Sample:
    """The examples with the lowest keys, of all that were seen.

    The k-th example of a class has the key u√k, with u uniform from 0 to 1. So small classes are well
    represented, and the sample does not depend on how the examples were divided among calls.
    """

    directions: np.ndarray  # (M, d) float32
    owners: np.ndarray  # (M,): each example's index among the classes.
    ordinals: np.ndarray  # (M,): k, from 1.
    keys: np.ndarray  # (M,)


@dataclass(frozen=True)
class Examples:
    """A summary of labelled examples, whose size does not grow with their number."""

    classes: np.ndarray  # (C,): the sorted labels.
    counts: np.ndarray  # (C,)
    sums: np.ndarray  # (C, d) float64: the sum of each class's unit vectors.
    sample: Sample

    @classmethod
    def none(cls, classes: np.ndarray, dim: int) -> "Examples":
        """Return the summary of no examples of these classes."""
        no_integers = np.empty(0, np.int64)
        sample = Sample(np.empty((0, dim), np.float32), no_integers, no_integers, keys=np.empty(0))
        return cls(classes, np.zeros(len(classes), np.int64), np.zeros((len(classes), dim)), sample)

    def extended(self, rows: np.ndarray, labels: np.ndarray, classes: np.ndarray) -> "Examples":
        """Return the summary with `rows` (N, d) added. `classes` includes the old labels and the new."""
        new_index = np.searchsorted(classes, self.classes.astype(classes.dtype))
        counts = np.zeros(len(classes), np.int64)
        counts[new_index] = self.counts
        sums = np.zeros((len(classes), rows.shape[1]))
        sums[new_index] = self.sums

        owners = np.searchsorted(classes, labels.astype(classes.dtype))  # Mixed types would be floats.
        ordinals = counts[owners] + _ordinals_in_class(owners)
        # The random numbers continue one stream, from where the earlier examples left it.
        random = np.random.Generator(np.random.PCG64(0).advance(int(counts.sum())))
        keys = random.random(len(rows)) * np.sqrt(ordinals)
        counts += np.bincount(owners, minlength=len(classes))

        sample_size = np.clip(_MOST_SCORES // len(classes), _SMALLEST_SAMPLE, _LARGEST_SAMPLE)
        all_keys = np.concatenate([self.sample.keys, keys])
        is_kept = np.zeros(len(all_keys), bool)
        is_kept[np.argsort(all_keys)[:sample_size]] = True
        is_old_kept, is_new_kept = np.split(is_kept, [len(self.sample.keys)])

        kept_directions = [self.sample.directions[is_old_kept]]
        for place, directions in unit_blocks(rows, _BLOCK_ROWS, np.float64):
            torch.from_numpy(sums).index_add_(
                0, torch.from_numpy(owners[place]), torch.from_numpy(directions)
            )
            kept_directions.append(directions[is_new_kept[place]])
        sample = Sample(
            directions=np.concatenate(kept_directions, dtype=np.float32),
            owners=np.concatenate([new_index[self.sample.owners], owners])[is_kept],
            ordinals=np.concatenate([self.sample.ordinals, ordinals])[is_kept],
            keys=all_keys[is_kept],
        )
        return Examples(classes, counts, sums, sample)

    def sample_weights(self, prior: np.ndarray) -> np.ndarray:
        """Return weights (M,) with a mean of 1, under which the sample's classes follow `prior` (C,)."""
        sample = self.sample
        weights = prior[sample.owners] / self.counts[sample.owners]
        if len(sample.keys) < self.counts.sum():
            chance_to_be_kept = np.minimum(sample.keys.max() / np.sqrt(sample.ordinals), 1)
            weights /= chance_to_be_kept
        return weights / weights.mean()


def _ordinals_in_class(owners: np.ndarray) -> np.ndarray:
    """Number each class's examples from 1, in the order in which they come."""
    order = np.argsort(owners, kind="stable")
    sorted_owners = owners[order]
    first_of_class = np.searchsorted(sorted_owners, sorted_owners)
    ordinals = np.empty(len(owners), np.int64)
    ordinals[order] = np.arange(len(owners)) - first_of_class + 1
    return ordinals


def unit_blocks(rows: np.ndarray, block_rows: int, dtype: DTypeLike) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield each block's place in `rows`, and its unit vectors. Raise ValueError at a row that has none."""
    for start in range(0, len(rows), block_rows):
        place = slice(start, start + block_rows)
        block = rows[place].astype(dtype, copy=False)
        lengths = _lengths(block)
        if not np.all((lengths > _SMALLEST_SAFE_LENGTH) & (lengths < _LARGEST_SAFE_LENGTH)):
            largest = np.abs(block).max(axis=1, keepdims=True)
            unusable = np.flatnonzero(~np.isfinite(largest) | (largest == 0))
            if len(unusable):
                problem = "is all zeros" if largest[unusable[0], 0] == 0 else "contains NaN or infinity"
                raise ValueError(f"row {start + unusable[0]} of X {problem}, so it has no direction")
            block = block / largest
            lengths = _lengths(block)
        yield place, block / lengths[:, None]


def _lengths(block: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", block, block))

"""Selecting the impostor pairs for the bootstrap, which cannot hold millions of pairs in memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vmffl.benchmarks import AllPairs
from vmffl.evaluation.scorer import Scorer
from vmffl.metrics.bootstrap import Sample


@dataclass(frozen=True)
class Tail:
    """Of every `stride`-th impostor pair, those whose score is at least `lowest`."""

    lowest: float
    stride: int

    def positions_in(self, scores: np.ndarray) -> np.ndarray:
        """Return the positions of the tail's pairs among these scores."""
        return self.stride * np.flatnonzero(scores[:: self.stride] >= self.lowest)


def thin_all_pairs(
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

"""Each class's κ, and the density of a new example of the class.

A class enters only through its number of examples n and the length R of their sum, so these functions work
both for whole classes and for classes with one example left out.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from vmffl.vmf.normalizer import estimate_kappa, log_normalizer, mean_resultant_length

_SHRINKAGE_EXAMPLES = 5  # In a class's estimate, the pooled value counts as this many further examples.
_ASSUMED_PAIR_COSINE = 0.5  # This stands in for the pooled value while no class has two examples.
_COSINE_MARGIN = 1e-6  # A mean cosine stays this far from 0 and 1, so that κ is positive and finite.


class Linear(NamedTuple):
    """A score for each class that is `slope` × cosine + `offset`, such as a vMF's log density."""

    slope: np.ndarray
    offset: np.ndarray


@dataclass(frozen=True)
class KappaRule:
    """Estimates κ from the mean cosine between two examples of a class, whose expectation is A_d(κ)².

    Unlike the maximum-likelihood κ, this has no bias that grows as the examples get fewer.
    """

    dim: int
    pooled_cosine: float  # The mean over all classes.
    individuality: float  # At 1, each class has its own shrunk κ. At 0, all have the pooled one.

    def kappas(self, counts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Return κ for classes with these numbers of examples and these lengths of their sums."""
        evidence = _further_examples(counts)
        own_share = self.individuality * evidence / (evidence + _SHRINKAGE_EXAMPLES)
        cosines = own_share * _pair_cosines(counts, lengths) + (1 - own_share) * self.pooled_cosine
        cosines = cosines.clip(_COSINE_MARGIN, 1 - _COSINE_MARGIN)
        return _on_array(estimate_kappa, np.sqrt(cosines), self.dim)


def pooled_cosine(counts: np.ndarray, lengths: np.ndarray) -> float:
    """Return the mean cosine between two examples of one class, over all classes."""
    evidence = _further_examples(counts)
    if not evidence.any():
        return _ASSUMED_PAIR_COSINE
    return float(np.average(_pair_cosines(counts, lengths), weights=evidence))


def expected_cosines(kappas: np.ndarray, lengths: np.ndarray, dim: int) -> np.ndarray:
    """Return the expected cosine between a new example of each class and the class's sum.

    The example lies around the true direction with concentration κ. Under a uniform prior, the true direction
    lies around the sum with concentration κR. The two mean resultant lengths multiply.
    """
    example_to_truth = _on_array(mean_resultant_length, kappas, dim)
    truth_to_sum = _on_array(mean_resultant_length, kappas * lengths, dim)
    return example_to_truth * truth_to_sum


def log_densities(expected: np.ndarray, dim: int) -> Linear:
    """Return the log densities of the vMFs that have these expected cosines."""
    kappas = _on_array(estimate_kappa, expected, dim)
    return Linear(slope=kappas, offset=_on_array(log_normalizer, kappas, dim))


def _further_examples(counts: np.ndarray) -> np.ndarray:
    """Return the number of examples after the first, which alone says nothing about a class's spread."""
    return np.maximum(counts - 1, 0)


def _pair_cosines(counts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the mean cosine over each class's pairs of examples, which is 0 if it has no pair."""
    ordered_pairs = counts * (counts - 1.0)
    return (lengths**2 - counts) / np.maximum(ordered_pairs, 1)


def _on_array(
    function: Callable[[torch.Tensor, int], torch.Tensor], values: np.ndarray, dim: int
) -> np.ndarray:
    return function(torch.from_numpy(values), dim).numpy()

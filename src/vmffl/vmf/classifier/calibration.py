"""Calibrating the classifier on its own examples, each scored as if it had not been among them."""

from typing import NamedTuple

import numpy as np
import torch

from vmffl.vmf.classifier.densities import KappaRule, expected_cosines, log_densities
from vmffl.vmf.classifier.examples import Examples
from vmffl.vmf.logit_scale import best_scale

_LOWEST_SCALE = 1e-6  # The range of 1 / temperature.
_HIGHEST_SCALE = 100
_SCALE_PRECISION = 0.01
_BLOCK_SCORES = 1 << 18  # The passes over a block of this size stay in cache.
_TINY = 1e-12


class Temperature(NamedTuple):
    """A temperature, and the summed cross-entropy that it gives on the sample."""

    value: float
    loss: float


class LeaveOneOut:
    """The sample's scores under classes that do not include the scored example.

    At least one of the sampled examples must be of a class that has another.
    """

    def __init__(self, examples: Examples, means: np.ndarray, lengths: np.ndarray, prior: np.ndarray) -> None:
        sample = examples.sample
        self._counts = examples.counts
        self._lengths = lengths
        self._owners = sample.owners
        self._weights = examples.sample_weights(prior)
        self._log_prior = torch.tensor(prior, device="cpu").log().float()
        self._cosines = sample.directions @ means.T.astype(np.float32)

        # Leaving an example out only subtracts it from its own class's sum.
        rest = examples.sums[sample.owners] - sample.directions
        self._rest_counts = examples.counts[sample.owners] - 1
        self._rest_lengths = np.linalg.norm(rest, axis=1)
        self._rest_cosines = np.vecdot(rest, sample.directions) / np.maximum(self._rest_lengths, _TINY)

    def temperature(self, rule: KappaRule) -> Temperature:
        """Return the maximum-likelihood temperature for the log densities. The prior is not divided by it."""
        block_rows = max(_BLOCK_SCORES // len(self._counts), 1)
        blocks = self._log_densities(rule).split(block_rows)
        owner_blocks = torch.tensor(self._owners, device="cpu").split(block_rows)

        def summed_loss(scale: float) -> float:
            losses = []
            for block, owners in zip(blocks, owner_blocks, strict=True):
                logits = torch.add(self._log_prior, block, alpha=scale)
                losses.append(torch.nn.functional.cross_entropy(logits, owners, reduction="none"))
            return float(np.sum(torch.cat(losses).numpy() * self._weights))

        scale = best_scale(summed_loss, _LOWEST_SCALE, _HIGHEST_SCALE, _SCALE_PRECISION)
        return Temperature(1 / scale, summed_loss(scale))

    def density_quantile(self, rule: KappaRule, share: float) -> float:
        """Return the log density of the mixture below which this fraction of new examples is expected."""
        scores = self._log_densities(rule).add_(self._log_prior).logsumexp(1).numpy()
        return float(np.quantile(scores, share, weights=self._weights, method="inverted_cdf"))

    def _log_densities(self, rule: KappaRule) -> torch.Tensor:
        """Return each sampled example's log density under each class, (M, C)."""
        kappas = rule.kappas(self._counts, self._lengths)
        densities = log_densities(expected_cosines(kappas, self._lengths, rule.dim), rule.dim)
        table = self._cosines * densities.slope.astype(np.float32)
        table += densities.offset.astype(np.float32)
        table[np.arange(len(table)), self._owners] = self._own_log_densities(rule)
        return torch.from_numpy(table)

    def _own_log_densities(self, rule: KappaRule) -> np.ndarray:
        """Return each example's log density under its own class, (M,).

        Without the example, its class has one example fewer than it has for a new input, which matters in a
        small class. So the cosine's deviation from its expectation is transferred to a full-size class.
        """
        kappas = rule.kappas(self._rest_counts, self._rest_lengths)
        expected_with_rest = expected_cosines(kappas, self._rest_lengths, rule.dim)
        deviations = (self._rest_cosines - expected_with_rest) / _spread(expected_with_rest)
        # The only example of a class cannot be left out, so it takes a typical deviation from other classes.
        is_alone = self._rest_counts == 0
        evenly_spaced = np.linspace(0, 1, is_alone.sum() + 2)[1:-1]
        deviations[is_alone] = np.quantile(deviations[~is_alone], evenly_spaced)

        # This is the root mean square length of the rest plus one new example.
        full_lengths = np.sqrt(self._rest_lengths**2 + 2 * self._rest_lengths * expected_with_rest + 1)
        expected = expected_cosines(kappas, full_lengths, rule.dim)
        densities = log_densities(expected, rule.dim)
        cosines = np.clip(expected + deviations * _spread(expected), -1, 1)
        return densities.slope * cosines + densities.offset


def _spread(expected: np.ndarray) -> np.ndarray:
    """Return about √d times the standard deviation of the cosine, in a vMF with this expected cosine."""
    return (1 - expected**2) / np.sqrt(1 + expected**2)

"""The classifier's model: everything that follows from its examples and its parameters."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from vmffl.vmf.classifier.calibration import LeaveOneOut
from vmffl.vmf.classifier.densities import KappaRule, expected_cosines, log_densities, pooled_cosine
from vmffl.vmf.classifier.examples import Examples

# Real embeddings vary in fewer directions than a vMF does, which exaggerates the differences between the
# classes' κ. For probabilities, these further shrinkages towards the pooled κ are therefore tried.
_LOWER_INDIVIDUALITIES = (0.5, 0.25, 0)
_SMALLEST_GAIN = 0.5  # More shrinkage must lower the summed cross-entropy by this much.


class Calibration(NamedTuple):
    """What is fitted on leave-one-out scores."""

    rule: KappaRule  # For probabilities. The density keeps the classes' own κ.
    temperature: float
    threshold: float  # An input whose log density is below this is unknown.


class Layer:
    """A score for each class that is linear in the unit vector, as a vMF's log density is."""

    def __init__(self, weight: np.ndarray, bias: np.ndarray) -> None:
        self._parameters = {
            np.dtype(dtype): (weight.astype(dtype, copy=False), bias.astype(dtype, copy=False))
            for dtype in (np.float32, np.float64)
        }

    def __call__(self, directions: np.ndarray) -> np.ndarray:
        """Return the scores (N, C) of `directions` (N, d), in their type."""
        weight, bias = self._parameters[directions.dtype]
        scores = directions @ weight.T
        scores += bias
        return scores


@dataclass(frozen=True)
class Fitted:
    """Each part is computed when it is first used, so a series of `partial_fit` calls calibrates once."""

    examples: Examples
    prior: np.ndarray
    shared_kappa: bool
    unknown_rate: float

    @property
    def means(self) -> np.ndarray:
        """Each class's mean direction, (C, d). It is zero if the class's examples sum to zero."""
        return self.examples.sums / np.where(self._lengths > 0, self._lengths, 1)[:, None]

    @property
    def kappas(self) -> np.ndarray:
        """Each class's κ, (C,)."""
        return self._rule.kappas(self.examples.counts, self._lengths)

    @property
    def can_calibrate(self) -> bool:
        """Whether any sampled example belongs to a class that has at least two examples."""
        return bool(np.any(self.examples.counts[self.examples.sample.owners] > 1))

    @cached_property
    def calibration(self) -> Calibration:
        """The shrinkage and the temperature of the probabilities, and the threshold for unknown inputs."""
        if not self.can_calibrate:
            return Calibration(self._rule, temperature=1, threshold=-math.inf)
        left_out = LeaveOneOut(self.examples, self.means, self._lengths, self.prior)
        best_rule = self._rule
        best = left_out.temperature(best_rule)
        if not self.shared_kappa:
            for individuality in _LOWER_INDIVIDUALITIES:
                rule = replace(self._rule, individuality=individuality)
                temperature = left_out.temperature(rule)
                if temperature.loss > best.loss - _SMALLEST_GAIN:
                    break
                best_rule = rule
                best = temperature
        threshold = -math.inf
        if self.unknown_rate > 0:
            threshold = left_out.density_quantile(self._rule, self.unknown_rate)
        return Calibration(best_rule, best.value, threshold)

    @cached_property
    def logits(self) -> Layer:
        """The layer whose softmax is the calibrated probability of each class."""
        return self._layer(self.calibration.rule, self.calibration.temperature)

    @cached_property
    def log_joint(self) -> Layer:
        """The layer that gives each class's log prior plus its log density."""
        return self._layer(self._rule, temperature=1)

    @cached_property
    def _lengths(self) -> np.ndarray:
        return np.linalg.norm(self.examples.sums, axis=1)

    @cached_property
    def _rule(self) -> KappaRule:
        dim = self.examples.sums.shape[1]
        pooled = pooled_cosine(self.examples.counts, self._lengths)
        return KappaRule(dim, pooled, individuality=0 if self.shared_kappa else 1)

    def _layer(self, rule: KappaRule, temperature: float) -> Layer:
        kappas = rule.kappas(self.examples.counts, self._lengths)
        densities = log_densities(expected_cosines(kappas, self._lengths, rule.dim), rule.dim)
        with np.errstate(divide="ignore"):  # A class without examples has the prior 0.
            log_prior = np.log(self.prior)
        weight = self.means * (densities.slope / temperature)[:, None]
        return Layer(weight, bias=densities.offset / temperature + log_prior)

"""The classifier's model: everything that follows from its examples and its parameters.

It is calibrated on its own examples, each scored as if it had not been among them.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike
from scipy.special import stdtrit

from vmffl.vmf.classifier.densities import KappaRule, Linear, expected_cosines, log_densities, pooled_cosine
from vmffl.vmf.classifier.examples import Examples
from vmffl.vmf.logit_scale import best_scale

# Real embeddings vary in fewer directions than a vMF does, which exaggerates the differences between the
# classes' κ. For probabilities, these further shrinkages towards the pooled κ are therefore tried.
_LOWER_INDIVIDUALITIES = (0.5, 0.25, 0)
_SMALLEST_GAIN = 0.5  # More shrinkage must lower the summed cross-entropy by this much.
_LOWEST_SCALE = 1e-6  # The range of 1 / temperature.
_HIGHEST_SCALE = 100
_SCALE_PRECISION = 0.01
_MOST_SCORES = 10_000_000  # In memory at a time.
_BLOCK_SCORES = 1 << 18  # The passes over a block of this size stay in cache.
# With more classes than this, each sampled example is scored against its closest ones and a random sample.
_MOST_CLASSES = 20_000
_RIVALS_OF_EACH_KIND = 1000
_FEWEST_IN_THE_TAIL = 2  # A quantile of the scores is trusted if this many are expected below it.
# A few examples say little about their spread. So the cosine with one's own class is taken to vary by this
# fraction of its lead over the other classes, with the weight of this many examples.
_USUAL_SPREAD = 0.12
_USUAL_SPREAD_WEIGHT = 3
_TINY = 1e-12


class Calibration(NamedTuple):
    """What is fitted on leave-one-out scores."""

    rule: KappaRule  # For probabilities. The density keeps the classes' own κ.
    temperature: float
    threshold: float  # An input whose log density is below this is unknown.


class Layer:
    """A score for each class that is linear in the unit vector, as a vMF's log density is."""

    def __init__(self, sums: np.ndarray, factors: np.ndarray, bias: np.ndarray) -> None:
        """A class's weights are its sum times its factor. They are stored only in the types that are used."""
        self._sums = sums
        self._factors = factors
        self._bias = bias
        self._parameters: dict[np.dtype, tuple[np.ndarray, np.ndarray]] = {}

    def __call__(self, directions: np.ndarray) -> np.ndarray:
        """Return the scores (N, C) of `directions` (N, d), in their type."""
        dtype = directions.dtype
        if dtype not in self._parameters:
            self._parameters[dtype] = _scaled(self._sums, self._factors, dtype), self._bias.astype(dtype)
        weight, bias = self._parameters[dtype]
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
        return _scaled(self.examples.sums, self._inverse_lengths, np.float64)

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
        means = _scaled(self.examples.sums, self._inverse_lengths, np.float32)
        left_out = _LeaveOneOut(self.examples, means, self._lengths, self.prior, self._rule)
        best_rule = self._rule
        best_temperature, best_loss = left_out.temperature(best_rule)
        if not self.shared_kappa:
            for individuality in _LOWER_INDIVIDUALITIES:
                rule = replace(self._rule, individuality=individuality)
                temperature, loss = left_out.temperature(rule)
                if loss > best_loss - _SMALLEST_GAIN:
                    break
                best_rule, best_temperature, best_loss = rule, temperature, loss
        threshold = -math.inf
        if self.unknown_rate > 0:
            threshold = left_out.density_quantile(self._rule, self.unknown_rate)
        return Calibration(best_rule, best_temperature, threshold)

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
        return np.sqrt(np.vecdot(self.examples.sums, self.examples.sums))

    @property
    def _inverse_lengths(self) -> np.ndarray:
        return 1 / np.where(self._lengths > 0, self._lengths, 1)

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
        factors = self._inverse_lengths * densities.slope / temperature
        return Layer(self.examples.sums, factors, bias=densities.offset / temperature + log_prior)


def rows_per_block(class_count: int) -> int:
    """Return how many rows to score at a time. Fewer than 1,024 make the matrix product slower."""
    return min(max(_MOST_SCORES // class_count, 1), 1024)


def _scaled(sums: np.ndarray, factors: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Multiply each row by its factor, without a temporary array of the same size."""
    return np.multiply(sums, factors[:, None], out=np.empty(sums.shape, dtype), casting="same_kind")


class _LeaveOneOut:
    """The sample's scores under classes that do not include the scored example.

    At least one of the sampled examples must be of a class that has another.
    """

    def __init__(
        self, examples: Examples, means: np.ndarray, lengths: np.ndarray, prior: np.ndarray, rule: KappaRule
    ) -> None:
        sample = examples.sample
        self._counts = examples.counts
        self._lengths = lengths
        self._owners = sample.owners
        self._weights = examples.sample_weights(prior)
        self._log_prior = torch.tensor(prior, device="cpu").log().float().numpy()
        self._own_cosines = np.vecdot(sample.directions, means[sample.owners])
        self._summed_cosines = sample.directions @ means.sum(axis=0, dtype=float)

        # Each example has a row of classes, which are its rivals and its own.
        self._classes: slice | np.ndarray = slice(None)
        self._own_places = sample.owners
        if len(means) <= _MOST_CLASSES:
            self._cosines = sample.directions @ means.T
            self._log_weights = torch.from_numpy(self._log_prior).expand(self._cosines.shape)
        else:
            self._choose_rivals(sample.directions, means, rule)

        # Leaving an example out only subtracts it from its own class's sum.
        rest = examples.sums[sample.owners] - sample.directions
        self._rest_counts = examples.counts[sample.owners] - 1
        self._rest_lengths = np.linalg.norm(rest, axis=1)
        self._rest_cosines = np.vecdot(rest, sample.directions) / np.maximum(self._rest_lengths, _TINY)

    def _choose_rivals(self, directions: np.ndarray, means: np.ndarray, rule: KappaRule) -> None:
        """Keep each example's most probable classes, and let a random sample stand for all the others."""
        slope, offset = self._densities(rule)
        count = _RIVALS_OF_EACH_KIND
        drawn = np.random.default_rng(0).choice(len(means), count, replace=False)
        classes = np.empty((len(directions), 1 + 2 * count), np.int32)
        self._cosines = np.empty(classes.shape, np.float32)
        log_weights = np.empty(classes.shape, np.float32)
        block_rows = rows_per_block(len(means))
        blocks = (directions[at : at + block_rows] @ means.T for at in range(0, len(directions), block_rows))
        for row, cosines in enumerate(chain.from_iterable(blocks)):
            scores = cosines * slope + offset + self._log_prior
            scores[self._owners[row]] = -np.inf
            others = np.argpartition(scores, -count)[-count:]
            classes[row] = np.concatenate([self._owners[row, None], others, drawn])
            self._cosines[row] = cosines[classes[row]]
            log_weights[row] = self._log_prior[classes[row]]
            # No class may count twice.
            log_weights[row, 1:-count][others == self._owners[row]] = -np.inf
            is_repeated = np.isin(drawn, classes[row, :-count])
            log_weights[row, -count:] += np.where(is_repeated, -np.inf, math.log(len(means) / count))
        self._classes = classes
        self._own_places = np.zeros(len(directions), np.int64)
        self._log_weights = torch.from_numpy(log_weights)

    def _densities(self, rule: KappaRule) -> Linear:
        kappas = rule.kappas(self._counts, self._lengths)
        slope, offset = log_densities(expected_cosines(kappas, self._lengths, rule.dim), rule.dim)
        return Linear(slope.astype(np.float32), offset.astype(np.float32))

    def temperature(self, rule: KappaRule) -> tuple[float, float]:
        """Return the maximum-likelihood temperature of the log densities, and its summed cross-entropy.

        The log prior is not divided by the temperature.
        """
        block_rows = max(_BLOCK_SCORES // self._cosines.shape[1], 1)
        blocks = self._log_densities(rule).split(block_rows)
        owner_blocks = torch.tensor(self._own_places, device="cpu").split(block_rows)
        prior_blocks = self._log_weights.split(block_rows)

        def summed_loss(scale: float) -> float:
            losses = []
            for block, owners, log_prior in zip(blocks, owner_blocks, prior_blocks, strict=True):
                logits = torch.add(log_prior, block, alpha=scale)
                losses.append(torch.nn.functional.cross_entropy(logits, owners, reduction="none"))
            return float(np.sum(torch.cat(losses).numpy() * self._weights))

        scale = best_scale(summed_loss, _LOWEST_SCALE, _HIGHEST_SCALE, _SCALE_PRECISION)
        return 1 / scale, summed_loss(scale)

    def density_quantile(self, rule: KappaRule, share: float) -> float:
        """Return the log density of the mixture below which this fraction of new examples is expected."""
        scores = self._log_densities(rule).add_(self._log_weights).logsumexp(1).numpy()
        quantile = float(np.quantile(scores, share, weights=self._weights, method="inverted_cdf"))
        if share * len(scores) >= _FEWEST_IN_THE_TAIL:
            return quantile

        # So few scores have no such quantile, so a prediction bound of Student's t extends them downwards.
        densities = self._densities(rule)
        other_classes = max(np.count_nonzero(self._counts) - 1, 1)
        other_cosines = (self._summed_cosines - self._own_cosines) / other_classes
        offsets = densities.offset + self._log_prior
        of_strangers = densities.slope[self._owners] * other_cosines + offsets[self._owners]
        mean = np.average(scores, weights=self._weights)
        usual_spread = _USUAL_SPREAD * np.average(scores - of_strangers, weights=self._weights)
        # The examples of a class are scored against each other, so one of them adds nothing.
        independent = max(len(scores) - len(np.unique(self._owners)), 1)
        squares = independent * np.average((scores - mean) ** 2, weights=self._weights)
        freedom = independent - 1 + _USUAL_SPREAD_WEIGHT
        variance = (squares + _USUAL_SPREAD_WEIGHT * usual_spread**2) / freedom
        bound = mean + stdtrit(freedom, share) * math.sqrt(variance * (1 + 1 / independent))
        return min(quantile, float(bound))

    def _log_densities(self, rule: KappaRule) -> torch.Tensor:
        """Return each sampled example's log density under each class of its row."""
        densities = self._densities(rule)
        table = self._cosines * densities.slope[self._classes]
        table += densities.offset[self._classes]
        table[np.arange(len(table)), self._own_places] = self._own_log_densities(rule)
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

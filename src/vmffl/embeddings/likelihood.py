"""The likelihood ratio of a comparison: how much more likely its score is for one identity than for two."""

import math
from numbers import Real
from typing import Self

import numpy as np
from pydantic import NonNegativeFloat, NonPositiveFloat, model_validator

from vmffl.errors import InputError
from vmffl.settings import Settings

DEFAULT_PRIOR = 0.5
STRONG_LOG10_LR = 1.0  # Evidence of 10 to 1 is enough to decide on a face with a low κ.


class LikelihoodRatio(Settings):
    """log₁₀ LR as a straight line in the cosine, whose slope and intercept depend on the two faces' κ.

    There are three lines: for two poor faces, for a poor and a good one, and for two good ones. A pair gets
    a blend of them (`line_weights`). No slope is negative, so the ratio never falls as the cosine rises.

    Attributes:
        kappa_range: A face counts as poor up to the first κ, and as good from the second. If this is None,
            there is one line and κ is not used.
        slopes: The slope of each line.
        intercepts: The intercept of each line.
        bounds: The lowest and the highest log₁₀ LR that the calibration data support.
        fitted_on: The name of the calibration data.
    """

    kappa_range: tuple[float, float] | None
    slopes: tuple[NonNegativeFloat, ...]
    intercepts: tuple[float, ...]
    bounds: tuple[NonPositiveFloat, NonNegativeFloat]
    fitted_on: str

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        lines = 1 if self.kappa_range is None else 3
        if len(self.slopes) != lines or len(self.intercepts) != lines:
            raise ValueError(f"expected {lines} slopes and {lines} intercepts")
        if self.kappa_range is not None and self.kappa_range[0] >= self.kappa_range[1]:
            raise ValueError("kappa_range must have the lower κ first")
        return self

    @property
    def uses_kappa(self) -> bool:
        """Whether the ratio needs each face's κ."""
        return self.kappa_range is not None

    def __call__(self, cosines: np.ndarray, kappa: np.ndarray | None) -> np.ndarray:
        """Return log₁₀ LR (N,) for pairs with these cosines (N,), and the κ of their two sides (2, N)."""
        weights = line_weights(self.kappa_range, kappa, len(cosines))
        slope = weights @ self.slopes
        intercept = weights @ self.intercepts
        return (slope * cosines + intercept).clip(*self.bounds)


def line_weights(kappa_range: tuple[float, float] | None, kappa: np.ndarray | None, count: int) -> np.ndarray:
    """Return the weight of each line for `count` pairs, as (count, lines). Each row sums to 1."""
    if kappa_range is None:
        return np.ones((count, 1))
    assert kappa is not None
    poor, good = kappa_range
    # Each face's quality runs from 0 to 1. It is clipped, so that nothing is extrapolated.
    first, second = ((kappa.astype(np.float64) - poor) / (good - poor)).clip(0, 1)
    both_good = first * second
    both_poor = (1 - first) * (1 - second)
    one_of_each = first * (1 - second) + (1 - first) * second
    return np.column_stack([both_poor, one_of_each, both_good])


def supports(log10_lr: np.ndarray | float, is_accepted: np.ndarray | bool) -> np.ndarray:
    """Return whether each ratio supports the threshold's answer strongly enough for a face with a low κ."""
    return np.where(is_accepted, log10_lr >= STRONG_LOG10_LR, log10_lr <= -STRONG_LOG10_LR)


def probability(log10_lr: np.ndarray | float, prior: float) -> np.ndarray:
    """Return the probability of one identity. By Bayes' rule, its odds are the prior odds times the ratio."""
    log_odds = math.log(10) * np.asarray(log10_lr) + math.log(prior / (1 - prior))
    return np.exp(-np.logaddexp(0, -log_odds))


def check_prior(prior: float) -> None:
    """Raise an `InputError` unless the prior is a probability that evidence can change."""
    if not isinstance(prior, Real) or not 0 < prior < 1:
        raise InputError(f"prior must be a probability above 0 and below 1, such as 0.01, not {prior!r}")

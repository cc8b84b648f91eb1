"""What was fitted for a model that its embeddings carry with them: their kind of κ, and non-mated scores."""

import math
from statistics import NormalDist
from typing import Annotated, Self, TypeVar

import numpy as np
from pydantic import Field, PositiveFloat
from torch import Tensor

from vmffl.settings import Settings

# A feature's length counts as at least this fraction of `LengthKappa.length`, to avoid dividing by zero.
_MIN_RELATIVE_LENGTH = 1e-3
# The formula tends to zero for a short feature. This floor keeps κ positive in float32.
_MIN_KAPPA = 1e-3
# A quantile is stored if this many pairs of identities lie above it. A few may be one person with two names.
_FEWEST_PAIRS_ABOVE = 30
_DIGITS = 5

_Array = TypeVar("_Array", np.ndarray, Tensor)


class LengthKappa(Settings):
    """κ as a function of a feature's norm n, for a model without a confidence head.

    The formula is κ = ceiling / (1 + (length / n) ^ power).

    Attributes:
        ceiling: The limit of κ for a large norm.
        length: The norm at which κ is half of the ceiling.
        power: How steeply κ rises with the norm.
    """

    ceiling: PositiveFloat
    length: PositiveFloat
    power: PositiveFloat

    def __call__(self, norms: np.ndarray) -> np.ndarray:
        """Return κ as float32, for features of these lengths."""
        return self.formula(norms.astype(np.float64)).astype(np.float32)

    def formula(self, norms: _Array) -> _Array:
        """Return κ in the type of `norms`, which may be a tensor in a network that is being exported."""
        lengths = norms.clip(min=_MIN_RELATIVE_LENGTH * self.length)
        kappa = self.ceiling / (1 + (self.length / lengths) ** self.power)
        return kappa.clip(min=_MIN_KAPPA)

    def __str__(self) -> str:
        return f"{self.ceiling:g} / (1 + ({self.length:.4g} / length) ^ {self.power:g})"


class NonMatedScores(Settings):
    """The distribution of a model's cosines between single faces of different identities.

    Attributes:
        mean: The mean cosine.
        quantiles: The cosines that one pair in 10 reaches, one pair in 100, and so on.
    """

    mean: float
    quantiles: Annotated[tuple[float, ...], Field(min_length=2)]

    @classmethod
    def of(cls, cosines: np.ndarray, identity_count: int) -> Self:
        """Summarise these cosines. Pairs of the same two identities are not independent, so those count."""
        identity_pairs = math.comb(identity_count, 2)
        levels = max(int(math.log10(identity_pairs / _FEWEST_PAIRS_ABOVE)), 2)
        quantiles = np.quantile(cosines.astype(float), 1 - 0.1 ** np.arange(1, levels + 1))
        return cls(mean=round(float(cosines.mean()), _DIGITS), quantiles=quantiles.round(_DIGITS).tolist())

    def reached_by(self, share: float, among: int) -> float:
        """Return the cosine that this share of faces reaches with at least one of `among` other people."""
        pair_rate = max(-math.expm1(math.log1p(-share) / among), math.ulp(0))
        # Against the quantiles of a normal distribution, those of the cosines lie nearly on a line.
        wanted = -NormalDist().inv_cdf(pair_rate)
        levels = [-NormalDist().inv_cdf(0.1**power) for power in range(1, len(self.quantiles) + 1)]
        upper = int(np.searchsorted(levels, wanted).clip(1, len(levels) - 1))
        slope = (self.quantiles[upper] - self.quantiles[upper - 1]) / (levels[upper] - levels[upper - 1])
        return self.quantiles[upper] + slope * (wanted - levels[upper])


class Calibration(Settings):
    """The part of a model card that is needed to search the model's embeddings without the model.

    Attributes:
        has_head: Whether κ comes from a confidence head.
        length_kappa: The formula that gives κ from a feature's norm, if κ comes from that.
        unsure_below: The limit for a low κ, if there is one.
        pair_threshold: The model's 1:1 threshold, if it has one for the cosine.
        non_mated: The distribution of the model's non-mated cosines, if it was fitted.
    """

    has_head: bool = False
    length_kappa: LengthKappa | None = None
    unsure_below: float | None = None
    pair_threshold: float | None = None
    non_mated: NonMatedScores | None = None

    def has_kappa_of(self, other: "Calibration | None") -> bool:
        """Return whether both give a face the same κ. Heads differ in the limit that was fitted for each."""
        if other is None or (self.has_head, self.length_kappa) != (other.has_head, other.length_kappa):
            return False
        return not self.has_head or self.unsure_below == other.unsure_below


def shared_calibration(calibrations: list[Calibration | None]) -> Calibration | None:
    """Return the last of several sets' calibrations, or None unless all the sets have the same kind of κ."""
    last = calibrations[-1]
    is_shared = last is not None and all(other is last or last.has_kappa_of(other) for other in calibrations)
    return last if is_shared else None

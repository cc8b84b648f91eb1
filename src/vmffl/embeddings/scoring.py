"""How faces are compared, and the threshold that holds for that way of comparing."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from vmffl.settings import Settings

Score = Literal["cosine", "mls"]
Pooling = Literal["mean", "media", "kappa"]


_GIVEN = "given by you"


def default_pooling(score: Score) -> Pooling:
    return "kappa" if score == "mls" else "mean"


class Threshold(Settings):
    """Two faces are one person's when their score is at least `value`."""

    value: float
    score: Score
    pool: Pooling
    origin: str


@dataclass(frozen=True)
class Rule:
    """All that turns two sets of faces into a decision."""

    score: Score
    pooling: Pooling
    threshold: float | None = None
    origin: str | None = None  # of the threshold
    unsure_below: float | None = None  # a κ

    @classmethod
    def of(
        cls,
        stored: Threshold | None,
        unsure_below: float | None,
        score: Score | None,
        threshold: float | None,
    ) -> "Rule":
        """A model's rule, under what the user asked for. A threshold holds only for its own kind of score."""
        score = score or (stored.score if stored else "cosine")
        if threshold is not None:
            given = {
                "value": threshold,
                "score": score,
                "pool": default_pooling(score),
                "origin": _GIVEN,
            }
            stored = Threshold.parse(given, "threshold")
        if stored is None or stored.score != score:
            return cls(score, default_pooling(score), unsure_below=unsure_below)
        return cls(score, stored.pool, stored.value, stored.origin, unsure_below)

    @property
    def is_given(self) -> bool:
        return self.origin == _GIVEN

    def is_unsure(self, kappa: np.ndarray | None, count: int) -> np.ndarray:
        """A flag for each of `count` faces."""
        if kappa is None or self.unsure_below is None:
            return np.zeros(count, bool)
        return kappa < self.unsure_below

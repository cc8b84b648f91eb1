"""How faces are compared, and the threshold that holds for that way of comparing."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from pydantic import SerializerFunctionWrapHandler, model_serializer

from vmffl.embeddings.file import Embeddings
from vmffl.embeddings.likelihood import LikelihoodRatio
from vmffl.settings import Settings

Score = Literal["cosine", "mls"]
Pooling = Literal["mean", "media", "kappa"]


def default_pooling(score: Score) -> Pooling:
    """Return the pooling that goes with this score unless another is chosen."""
    return "kappa" if score == "mls" else "mean"


def below_kappa(kappa: np.ndarray | None, limit: float | None, count: int) -> np.ndarray:
    """Return whether each of `count` faces has a κ below the limit. Without κ or a limit, none has."""
    if kappa is None or limit is None:
        return np.zeros(count, bool)
    return kappa < limit


class Threshold(Settings):
    """Two faces have the same identity when their score is at least `value`.

    The value holds only for this `score` and this pooling (`pool`). `origin` says how it was chosen, and
    `detector` which face detector found the faces, if that is known.
    """

    value: float
    score: Score
    pool: Pooling
    origin: str
    detector: str | None = None

    @model_serializer(mode="wrap")
    def _without_unknown_detector(self, serialise: SerializerFunctionWrapHandler) -> dict[str, object]:
        """A threshold from an earlier release is written back exactly as it was read."""
        return {key: value for key, value in serialise(self).items() if value is not None}


@dataclass(frozen=True)
class Rule:
    """Everything that turns two sets of faces into a decision."""

    score: Score
    pooling: Pooling
    threshold: float | None = None
    origin: str | None = None  # How the threshold was chosen, in words for the user.
    unsure_below: float | None = None  # Below this κ, only a strong likelihood ratio gives a decision.
    is_given: bool = False  # Whether the user gave the threshold. A gallery never replaces such a one.
    ratio: LikelihoodRatio | None = None
    # Gives stored faces the κ that the ratio was fitted for. They may be older than the calibration.
    with_current_kappa: Callable[[Embeddings], Embeddings] | None = field(
        default=None, repr=False, compare=False
    )
    teacher_threshold: Threshold | None = None  # That of a distilled model's teacher.

    @classmethod
    def of(
        cls,
        stored: Threshold | None,
        unsure_below: float | None,
        score: Score | None,
        threshold: float | None,
    ) -> "Rule":
        """Return a model's rule, with the `score` and `threshold` that the user gave in place of its own.

        The model's `stored` threshold is used only with the kind of score that it was chosen for.
        """
        if not score:
            score = "cosine" if stored is None else stored.score
        pooling = default_pooling(score)
        if threshold is not None:
            values = {"value": threshold, "score": score, "pool": pooling, "origin": "given by you"}
            given = Threshold.parse(values, "threshold")
            return cls(score, pooling, given.value, given.origin, unsure_below, is_given=True)
        if stored is None or stored.score != score:
            return cls(score, pooling, unsure_below=unsure_below)
        return cls(score, stored.pool, stored.value, stored.origin, unsure_below)

    def is_unsure(self, kappa: np.ndarray | None, count: int) -> np.ndarray:
        """Return whether each of `count` faces has too low a κ for a decision by the threshold alone."""
        return below_kappa(kappa, self.unsure_below, count)

"""How faces are compared, and the threshold that holds for that way of comparing."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, get_args

import numpy as np
from pydantic import SerializerFunctionWrapHandler, model_serializer

from vmffl.embeddings.file import Embeddings
from vmffl.embeddings.likelihood import LikelihoodRatio
from vmffl.errors import InputError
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
    """A decision threshold for 1:1 verification, as it is stored with a model.

    Attributes:
        value: Two faces are accepted as the same identity if their score is at least this value.
        score: The kind of score that the value applies to: "cosine", or "mls" for the mutual likelihood
            score. The threshold is not used with any other kind.
        pool: How the faces of a template were combined when the value was chosen. "mean" averages them,
            "media" first averages within each video or image, and "kappa" weights them by κ.
        origin: A description of how the value was chosen, such as the benchmark and the target FAR.
        detector: The face detector that was used when the value was chosen, or None if it is unknown.
    """

    value: float
    score: Score
    pool: Pooling
    origin: str
    detector: str | None = None

    @model_serializer(mode="wrap")
    def _without_unknown_detector(self, serialise: SerializerFunctionWrapHandler) -> dict[str, object]:
        """Omit an unknown detector, so that a threshold without one is written exactly as it was read."""
        return {key: value for key, value in serialise(self).items() if value is not None}


@dataclass(frozen=True)
class Rule:
    """Everything that is needed to turn two sets of faces into a decision. `FaceModel.rule` returns it.

    Attributes:
        score: The kind of score: "cosine" or "mls".
        pooling: How the faces of a template are combined: "mean", "media" or "kappa".
        threshold: The lowest score that is accepted, or None if there is no threshold.
        origin: A description of how the threshold was chosen.
        unsure_below: Below this κ, only a strong likelihood ratio gives a decision. None means no limit.
        is_given: Whether the user gave the threshold. If so, a gallery never replaces it.
        ratio: The model's likelihood ratio, or None if the model is not calibrated.
        with_current_kappa: A function that gives stored faces the κ that the ratio was fitted for, since they
            may have been embedded before the calibration.
        teacher_threshold: The threshold of the model's teacher, if the model was distilled.
    """

    score: Score
    pooling: Pooling
    threshold: float | None = None
    origin: str | None = None
    unsure_below: float | None = None
    is_given: bool = False
    ratio: LikelihoodRatio | None = None
    with_current_kappa: Callable[[Embeddings], Embeddings] | None = field(
        default=None, repr=False, compare=False
    )
    teacher_threshold: Threshold | None = None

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
        if score not in get_args(Score):
            raise InputError(f"there is no score {score!r}. Use 'cosine' or 'mls'")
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

"""From scores to answers: is this the same person, and who is this."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from vmffl.embeddings.file import Embeddings
from vmffl.embeddings.scoring import Rule, Score
from vmffl.embeddings.templates import pool, score_pairs


@dataclass(frozen=True)
class Verification:
    decision: Literal["same", "different", "unsure"] | None  # None without a threshold
    same: bool | None  # the score against the threshold, whatever the faces' κ
    score: float
    score_kind: Score
    threshold: float | None
    threshold_origin: str | None
    kappa: tuple[float, float] | None  # each side's
    unsure_below: float | None


@dataclass(frozen=True)
class Match:
    person: str
    score: float


@dataclass(frozen=True)
class Identification:
    photo: str
    decision: Literal["known", "unknown", "unsure"] | None  # None without a threshold
    person: str | None  # the best match, if the decision is "known"
    matches: list[Match]
    score_kind: Score
    threshold: float | None
    kappa: float | None
    threshold_origin: str | None = None  # and what it promises
    box: list[float] | None = None  # with face="all": left, top, right, bottom


def verify(first: Embeddings, second: Embeddings, rule: Rule) -> Verification:
    owners = np.repeat([0, 1], [len(first), len(second)])
    sides = pool(Embeddings.join([first, second]), owners, pooling=rule.pooling)
    score = float(score_pairs(sides, np.array([0]), np.array([1]), rule.score)[0])
    kappa = None if sides.kappa is None else (float(sides.kappa[0]), float(sides.kappa[1]))
    decision: Literal["same", "different", "unsure"] | None = None
    same = None
    if rule.threshold is not None:
        same = score >= rule.threshold
        decision = "same" if same else "different"
        if rule.is_unsure(sides.kappa, 2).any():
            decision = "unsure"
    return Verification(
        decision, same, score, rule.score, rule.threshold, rule.origin, kappa, rule.unsure_below
    )

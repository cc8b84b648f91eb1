"""From scores to decisions: 1:1 verification and 1:N identification."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from vmffl.embeddings.file import Embeddings
from vmffl.embeddings.scoring import Rule, Score
from vmffl.embeddings.templates import pool, score_pairs


@dataclass(frozen=True)
class Verification:
    """The result of comparing two sets of faces."""

    decision: Literal["same", "different", "unsure"] | None  # None without a threshold.
    same: bool | None  # Whether the score reaches the threshold, whatever the faces' κ.
    score: float
    score_kind: Score
    threshold: float | None
    threshold_origin: str | None  # How the threshold was chosen.
    kappa: tuple[float, float] | None  # Of each side's template.
    unsure_below: float | None  # The decision is "unsure" if either κ is below this.


@dataclass(frozen=True)
class Match:
    """An identity in a gallery, and a probe's score against its template."""

    person: str
    score: float


@dataclass(frozen=True)
class Identification:
    """The result of searching a gallery for one probe."""

    photo: str  # The probe's name.
    decision: Literal["known", "unknown", "unsure"] | None  # None without a threshold.
    person: str | None  # The best match, if the decision is "known".
    matches: list[Match]  # The best first.
    score_kind: Score
    threshold: float | None
    kappa: float | None  # The probe's.
    threshold_origin: str | None = None  # How the threshold was chosen, and what it promises.
    box: list[float] | None = None  # With face="all": the face's left, top, right and bottom.


def verify(first: Embeddings, second: Embeddings, rule: Rule) -> Verification:
    """Pool each side's faces into a template, and decide whether the two have the same identity."""
    owners = np.repeat([0, 1], [len(first), len(second)])
    sides = pool(Embeddings.join([first, second]), owners, pooling=rule.pooling)
    score = float(score_pairs(sides, np.array([0]), np.array([1]), rule.score)[0])
    kappa = None if sides.kappa is None else (float(sides.kappa[0]), float(sides.kappa[1]))
    same = None if rule.threshold is None else score >= rule.threshold

    decision: Literal["same", "different", "unsure"] | None
    if same is None:
        decision = None
    elif rule.is_unsure(sides.kappa, len(sides)).any():
        decision = "unsure"
    elif same:
        decision = "same"
    else:
        decision = "different"
    return Verification(
        decision=decision,
        same=same,
        score=score,
        score_kind=rule.score,
        threshold=rule.threshold,
        threshold_origin=rule.origin,
        kappa=kappa,
        unsure_below=rule.unsure_below,
    )


def identify(probes: Embeddings, matches: Sequence[list[Match]], rule: Rule) -> list[Identification]:
    """Decide who each probe is, given its matches with the best first."""
    is_unsure = rule.is_unsure(probes.kappa, len(probes))
    results = []
    for row, name in enumerate(probes.names):
        best = matches[row][0]
        decision: Literal["known", "unknown", "unsure"] | None
        if rule.threshold is None:
            decision = None
        elif is_unsure[row]:
            decision = "unsure"
        elif best.score >= rule.threshold:
            decision = "known"
        else:
            decision = "unknown"
        results.append(
            Identification(
                photo=name,
                decision=decision,
                person=best.person if decision == "known" else None,
                matches=matches[row],
                score_kind=rule.score,
                threshold=rule.threshold,
                kappa=None if probes.kappa is None else float(probes.kappa[row]),
                threshold_origin=rule.origin,
                box=None if probes.boxes is None else probes.boxes[row].tolist(),
            )
        )
    return results

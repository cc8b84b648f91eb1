"""From scores to decisions: 1:1 verification and 1:N identification."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from vmffl.embeddings.file import Embeddings
from vmffl.embeddings.likelihood import DEFAULT_PRIOR, probability, supports
from vmffl.embeddings.scoring import Rule, Score
from vmffl.embeddings.templates import log10_lr_of_pairs, pool, score_pairs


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
    unsure_below: float | None  # If either κ is lower, only a strong `log10_lr` gives a decision.
    # The rest is None for a model without a likelihood ratio.
    log10_lr: float | None = None  # Positive values are evidence of one identity, and negative ones of two.
    probability: float | None = None  # Of one identity, given `prior`.
    prior: float | None = None


@dataclass(frozen=True)
class Match:
    """An identity in a gallery, and a probe's score against its template."""

    person: str
    score: float
    log10_lr: float | None = None  # Of this one comparison. None for a model without a likelihood ratio.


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


def verify(first: Embeddings, second: Embeddings, rule: Rule, prior: float = DEFAULT_PRIOR) -> Verification:
    """Pool each side's faces into a template, and decide whether the two have the same identity."""
    owners = np.repeat([0, 1], [len(first), len(second)])
    faces = Embeddings.join([first, second])
    pair = np.array([0]), np.array([1])
    sides = pool(faces, owners, pooling=rule.pooling)
    score = score_pairs(sides, *pair, rule.score).item()
    log10_lr = None
    if rule.ratio is not None:
        log10_lr = log10_lr_of_pairs(rule.ratio, pool(faces, owners, pooling="mean"), *pair).item()
    kappa = None if sides.kappa is None else (float(sides.kappa[0]), float(sides.kappa[1]))
    same = None if rule.threshold is None else score >= rule.threshold

    decision: Literal["same", "different", "unsure"] | None
    if same is None:
        decision = None
    elif rule.is_unsure(sides.kappa, len(sides)).any() and not _is_supported(log10_lr, same):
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
        log10_lr=log10_lr,
        probability=None if log10_lr is None else float(probability(log10_lr, prior)),
        prior=None if log10_lr is None else float(prior),
    )


def identify(
    probes: Embeddings,
    matches: Sequence[list[Match]],
    rule: Rule,
    gallery_size: int,
    thresholds: np.ndarray | None = None,
) -> list[Identification]:
    """Decide who each probe is, given its matches with the best first and the number of identities.

    `thresholds` has a threshold for each probe, in place of the rule's.
    """
    has_low_kappa = rule.is_unsure(probes.kappa, len(probes))
    results = []
    for row, name in enumerate(probes.names):
        best = matches[row][0]
        threshold = rule.threshold if thresholds is None else float(thresholds[row])
        is_accepted = threshold is not None and best.score >= threshold
        decision: Literal["known", "unknown", "unsure"] | None
        if threshold is None:
            decision = None
        elif has_low_kappa[row] and not _is_supported(best.log10_lr, is_accepted, gallery_size):
            decision = "unsure"
        elif is_accepted:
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
                threshold=threshold,
                kappa=None if probes.kappa is None else float(probes.kappa[row]),
                threshold_origin=rule.origin,
                box=None if probes.boxes is None else probes.boxes[row].tolist(),
            )
        )
    return results


def _is_supported(log10_lr: float | None, is_accepted: bool, candidates: int = 1) -> bool:
    """Return whether the ratio is strong enough to give the threshold's answer for a face with a low κ."""
    if log10_lr is None:
        return False
    if is_accepted:  # Each candidate is another chance of a false match.
        log10_lr -= math.log10(candidates)
    return bool(supports(log10_lr, is_accepted))

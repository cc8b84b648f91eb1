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
    """The result of a 1:1 verification, from `FaceModel.verify`.

    Attributes:
        decision: "same", "different" or "unsure", or None if there is no threshold. It is "unsure" if either
            κ is below `unsure_below`, unless the likelihood ratio supports the threshold's answer by at least
            10 to 1.
        same: Whether the score is at least the threshold, regardless of κ. It is None if there is no
            threshold.
        score: The similarity of the two sides. Higher means more similar.
        score_kind: The kind of score: "cosine", or "mls" for the mutual likelihood score.
        threshold: The threshold that was used, or None if there is none for this kind of score.
        threshold_origin: A description of how the threshold was chosen, or None if there is no threshold.
        kappa: The confidence κ of each side's template, or None if the model gives no κ.
        unsure_below: The κ below which the decision can be "unsure", or None if the model has no such limit.
        log10_lr: The base-10 logarithm of the likelihood ratio. Positive values are evidence for the same
            identity, and negative values for different identities. It is None if the model is not calibrated.
        probability: The posterior probability that the identity is the same, given `prior`. It is None if the
            model is not calibrated.
        prior: The prior probability that the identity is the same. It is None if the model is not calibrated.
    """

    decision: Literal["same", "different", "unsure"] | None
    same: bool | None
    score: float
    score_kind: Score
    threshold: float | None
    threshold_origin: str | None
    kappa: tuple[float, float] | None
    unsure_below: float | None
    log10_lr: float | None = None
    probability: float | None = None
    prior: float | None = None


@dataclass(frozen=True)
class Match:
    """One candidate identity for a probe, in an `Identification`.

    Attributes:
        person: The name of the enrolled identity.
        score: The probe's score against that identity's template. Higher means more similar.
        log10_lr: The base-10 logarithm of the likelihood ratio of this one comparison, which does not allow
            for the size of the gallery. It is None unless the search used a calibrated model's rule. It is
            also None if a κ that it needs is missing, or in a search between a teacher and its student.
    """

    person: str
    score: float
    log10_lr: float | None = None


@dataclass(frozen=True)
class Identification:
    """The result of a 1:N search for one probe, from `Gallery.search` or `FaceModel.identify`.

    Attributes:
        photo: The name of the probe's image.
        decision: "known" if the best score is at least the threshold, "unknown" if it is lower, or None if
            there is no threshold. A probe whose κ is below the model's limit gets "unsure" instead, unless
            the best match's likelihood ratio is strong. For "known", that ratio must be at least 10 times the
            number of enrolled identities. For "unknown", it must be at most 1/10.
        person: The identity of the best match if the decision is "known", and otherwise None.
        matches: The best matches in descending order of score, whatever the decision.
        score_kind: The kind of score: "cosine", or "mls" for the mutual likelihood score.
        threshold: The threshold that was used for this probe, or None if there is none.
        kappa: The probe's confidence κ, or None if it has none.
        threshold_origin: A description of how the threshold was chosen, including any FPIR that it was set
            for. It is None if there is no threshold.
        box: The face's left, top, right and bottom in pixels. It is None unless the probes have boxes, as
            they do with `face="all"`.
    """

    photo: str
    decision: Literal["known", "unknown", "unsure"] | None
    person: str | None
    matches: list[Match]
    score_kind: Score
    threshold: float | None
    kappa: float | None
    threshold_origin: str | None = None
    box: list[float] | None = None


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

"""From scores to answers: is this the same person, and who is this."""

import logging
from dataclasses import dataclass
from typing import Literal

import numpy as np

from vmffl.embeddings.file import Embeddings
from vmffl.embeddings.scoring import Rule, Score
from vmffl.embeddings.templates import pool, score_pairs
from vmffl.errors import InputError

logger = logging.getLogger(__name__)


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


def identify(probes: Embeddings, gallery: Embeddings, top: int, rule: Rule) -> list[Identification]:
    if top < 1:
        raise InputError(f"top must be at least 1, not {top}")
    if not gallery.is_comparable_with(probes):
        raise InputError("the gallery's embeddings are not this model's: make them again with `vmffl embed`")
    people, owners = np.unique(gallery.owners(), return_inverse=True)
    if len(people) == 1 and len(gallery) > 1:
        logger.warning(
            f"all {len(gallery):,} faces of the gallery are taken as one person, {people[0]}: give each "
            "person a folder"
        )
    owners = np.concatenate([owners, len(people) + np.arange(len(probes))])
    templates = pool(Embeddings.join([gallery, probes]), owners, pooling=rule.pooling)
    unsure = rule.is_unsure(templates.kappa, len(templates))
    results = []
    for probe, name in enumerate(probes.names, len(people)):
        scores = score_pairs(templates, np.full(len(people), probe), np.arange(len(people)), rule.score)
        matches = [Match(str(people[i]), float(scores[i])) for i in np.argsort(-scores, kind="stable")[:top]]
        decision: Literal["known", "unknown", "unsure"] | None = None
        if rule.threshold is not None:
            decision = "known" if matches[0].score >= rule.threshold else "unknown"
            if unsure[probe]:
                decision = "unsure"
        person = matches[0].person if decision == "known" else None
        kappa = None if templates.kappa is None else float(templates.kappa[probe])
        results.append(Identification(name, decision, person, matches, rule.score, rule.threshold, kappa))
    return results

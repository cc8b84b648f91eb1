"""From scores to answers: is this the same person, and who is this."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from vmffl.model.embeddings import Embeddings
from vmffl.model.spec import ModelCard, Pooling, Score, Threshold
from vmffl.model.templates import default_pooling, pool, score_pairs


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


def _rule(
    card: ModelCard, score: Score | None, threshold: float | None
) -> tuple[Score, Pooling, Threshold | None]:
    """The stored threshold holds only for the kind of score it was fitted on."""
    stored = card.threshold
    score = score or (stored.score if stored else "cosine")
    if threshold is not None:
        stored = Threshold.parse(
            {"value": threshold, "score": score, "pool": default_pooling(score), "origin": "given by you"},
            "threshold",
        )
    if stored is None or stored.score != score:
        return score, default_pooling(score), None
    return score, stored.pool, stored


def is_unsure(card: ModelCard, kappa: np.ndarray | None) -> np.ndarray | None:
    return None if kappa is None or card.unsure_below is None else kappa < card.unsure_below


def verify(
    card: ModelCard, first: Embeddings, second: Embeddings, score: Score | None, threshold: float | None
) -> Verification:
    score, pooling, rule = _rule(card, score, threshold)
    sides = pool(
        Embeddings.join([first, second]), np.repeat([0, 1], [len(first), len(second)]), pooling=pooling
    )
    value = float(score_pairs(sides, np.array([0]), np.array([1]), score)[0])
    same = None if rule is None else value >= rule.value
    unsure = is_unsure(card, sides.kappa)
    return Verification(
        None
        if same is None
        else "unsure"
        if unsure is not None and unsure.any()
        else "same"
        if same
        else "different",
        same,
        value,
        score,
        rule.value if rule else None,
        rule.origin if rule else None,
        None if sides.kappa is None else (float(sides.kappa[0]), float(sides.kappa[1])),
        card.unsure_below,
    )


def identify(
    card: ModelCard,
    probes: Embeddings,
    gallery: Embeddings,
    top: int,
    score: Score | None,
    threshold: float | None,
) -> list[Identification]:
    """A gallery face belongs to the person whose folder it is in; one in no folder is named by its file."""
    score, pooling, rule = _rule(card, score, threshold)
    folders = [
        name.partition("/")[0] if "/" in name else name.rpartition(".")[0] or name for name in gallery.names
    ]
    people, owners = np.unique(folders, return_inverse=True)
    owners = np.concatenate([owners, len(people) + np.arange(len(probes))])
    templates = pool(Embeddings.join([gallery, probes]), owners, pooling=pooling)
    unsure = is_unsure(card, templates.kappa)
    results = []
    for probe, name in enumerate(probes.names, len(people)):
        scores = score_pairs(templates, np.full(len(people), probe), np.arange(len(people)), score)
        matches = [Match(str(people[i]), float(scores[i])) for i in np.argsort(-scores, kind="stable")[:top]]
        decision: Literal["known", "unknown", "unsure"] | None = None
        if rule is not None:
            accepted = matches[0].score >= rule.value
            decision = (
                "unsure" if unsure is not None and unsure[probe] else "known" if accepted else "unknown"
            )
        person = matches[0].person if decision == "known" else None
        kappa = None if templates.kappa is None else float(templates.kappa[probe])
        results.append(
            Identification(name, decision, person, matches, score, rule.value if rule else None, kappa)
        )
    return results

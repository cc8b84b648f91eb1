"""From scores to decisions: the rule of a model, and the results of verification, search and audits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import torch
from pydantic import SerializerFunctionWrapHandler, model_serializer

from vmffl.embeddings.calibration import Calibration
from vmffl.embeddings.embeddings import Embeddings
from vmffl.embeddings.scores import (
    DEFAULT_PRIOR,
    LikelihoodRatio,
    Pooling,
    Score,
    pool,
    probability,
    require_kappa,
    supports,
)
from vmffl.errors import InputError
from vmffl.settings import Settings
from vmffl.vmf import mutual_likelihood_from_cosine

Kind = Literal["wrong_label", "duplicate", "same_person", "leak"]  # In the order of an audit's findings.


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
        calibration: The model's kind of κ and its non-mated scores, which set the threshold of a gallery.
        teacher_threshold: The threshold of the model's teacher, if the model was distilled.
    """

    score: Score
    pooling: Pooling
    threshold: float | None = None
    origin: str | None = None
    unsure_below: float | None = None
    is_given: bool = False
    ratio: LikelihoodRatio | None = None
    calibration: Calibration | None = None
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
        photo: The name of the probe's image. From `FaceModel.identify`, it is the path of an image file.
        decision: "known" if the best score is at least the threshold, "unknown" if it is lower, or None if
            there is no threshold. A probe whose κ is below the model's limit gets "unsure" instead, unless
            the best match's likelihood ratio is strong. For "known", that ratio must be at least 10 times the
            number of enrolled identities. For "unknown", it must be at most 1/10. At the threshold for an
            FPIR, "known" needs that ratio too if the identity was enrolled from faces with a low κ.
        person: The identity of the best match if the decision is "known", and otherwise None.
        matches: The best matches in descending order of score, whatever the decision.
        score_kind: The kind of score: "cosine", or "mls" for the mutual likelihood score.
        threshold: The threshold that was used for this probe, or None if there is none.
        kappa: The probe's confidence κ, or None if it has none.
        threshold_origin: A description of how the threshold was chosen, including any FPIR that it was set
            for. It is None if there is no threshold.
        box: The face's left, top, right and bottom in pixels. It is None unless the probes have boxes, as
            they do with `face="all"`.
        status: "ok", or else "no_face" or "unreadable" for an image that gave no probe. Such a result has no
            matches and no decision.
        faces: The number of faces that were found in the image, or None if the probe was given as an
            embedding. Only with `face="all"` is the image searched for small faces too.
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
    status: Literal["ok", "no_face", "unreadable"] = "ok"
    faces: int | None = None


@dataclass(frozen=True)
class Finding:
    """One suspected problem in a labelled dataset, from `vmffl.audit`.

    There are four kinds of finding:

    - `wrong_label`: the image `name` is closer to the identity `other` than to the other images of its own
      identity. `score` is its cosine with the template of `other`, minus its cosine with the template of
      those other images.
    - `duplicate`: the image `name` is nearly the same as the earlier image `other`. `score` is their cosine.
    - `same_person`: the identities `name` and `other` seem to be the same person, and `other` has at least as
      many faces. `score` is the mean cosine between their faces.
    - `leak`: the identity `name` seems to be the identity `other` of the second dataset. `score` is the mean
      cosine between their faces.

    Attributes:
        kind: The kind of problem.
        name: The image or the identity to exclude from training.
        other: The image or the identity that `name` resembles.
        score: The strength of the evidence. Within one kind, a higher score is more certain.
    """

    kind: Kind
    name: str
    other: str
    score: float


def verify(first: Embeddings, second: Embeddings, rule: Rule, prior: float = DEFAULT_PRIOR) -> Verification:
    """Pool each side's faces into a template, and decide whether the two have the same identity."""
    require_kappa(first.kappa is not None and second.kappa is not None, rule.score, rule.pooling)
    cosine, mean_cosine, kappa = _compare(first, second, rule.pooling)
    score = cosine.item()
    if rule.score == "mls":
        first_kappa, second_kappa = torch.from_numpy(kappa)
        dim = first.embeddings.shape[1]
        score = mutual_likelihood_from_cosine(torch.from_numpy(cosine), first_kappa, second_kappa, dim).item()

    log10_lr = None
    if rule.ratio is not None:
        mean_kappa = kappa
        if rule.pooling == "kappa":  # The ratio was fitted for faces of equal weight.
            _, mean_cosine, mean_kappa = _compare(first, second, "mean")
        log10_lr = rule.ratio(mean_cosine, mean_kappa).item()

    same = None if rule.threshold is None else score >= rule.threshold
    decision: Literal["same", "different", "unsure"] | None
    if same is None:
        decision = None
    elif rule.is_unsure(kappa, 2).any() and not is_supported(log10_lr, same):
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
        kappa=None if kappa is None else (kappa[0].item(), kappa[1].item()),
        unsure_below=rule.unsure_below,
        log10_lr=log10_lr,
        probability=None if log10_lr is None else float(probability(log10_lr, prior)),
        prior=None if log10_lr is None else float(prior),
    )


def _compare(
    first: Embeddings, second: Embeddings, pooling: Pooling
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Pool each side, and return the templates' cosine (1,), their sums' dot product (1,) and their κ (2, 1).

    With equal weights, that dot product is the mean cosine between the faces of the two sides.
    """
    one, other = (pool(faces, np.zeros(len(faces), int), pooling=pooling) for faces in (first, second))
    assert one.lengths is not None and other.lengths is not None
    cosine = np.einsum("nd,nd->n", one.directions, other.directions)
    kappa = None if one.kappa is None or other.kappa is None else np.stack([one.kappa, other.kappa])
    return cosine, cosine * (one.lengths * other.lengths), kappa


def identify(
    probes: Embeddings,
    matches: Sequence[list[Match]],
    rule: Rule,
    gallery_size: int,
    thresholds: np.ndarray | None = None,
    is_match_poor: np.ndarray | None = None,
) -> list[Identification]:
    """Decide who each probe is, given its matches with the best first and the number of identities.

    `thresholds` has a threshold for each probe, in place of the rule's. `is_match_poor` says whether each
    best match was enrolled from faces with a low κ, which resemble any other poor face.
    """
    has_low_kappa = rule.is_unsure(probes.kappa, len(probes))
    results = []
    for row, name in enumerate(probes.names):
        best = matches[row][0]
        threshold = rule.threshold if thresholds is None else float(thresholds[row])
        is_accepted = threshold is not None and best.score >= threshold
        is_doubtful = has_low_kappa[row] or (is_accepted and is_match_poor is not None and is_match_poor[row])
        decision: Literal["known", "unknown", "unsure"] | None
        if threshold is None:
            decision = None
        elif is_doubtful and not is_supported(best.log10_lr, is_accepted, gallery_size):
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


def is_supported(log10_lr: float | None, is_accepted: bool, candidates: int = 1) -> bool:
    """Return whether the ratio is strong enough to give the threshold's answer for a face with a low κ."""
    if log10_lr is None:
        return False
    if is_accepted:  # Each candidate is another chance of a false match.
        log10_lr -= math.log10(candidates)
    return bool(supports(log10_lr, is_accepted))


def default_pooling(score: Score) -> Pooling:
    """Return the pooling that goes with this score unless another is chosen."""
    return "kappa" if score == "mls" else "mean"


def below_kappa(kappa: np.ndarray | None, limit: float | None, count: int) -> np.ndarray:
    """Return whether each of `count` faces has a κ below the limit. Without κ or a limit, none has."""
    if kappa is None or limit is None:
        return np.zeros(count, bool)
    return kappa < limit

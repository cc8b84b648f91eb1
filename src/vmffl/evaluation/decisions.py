"""A model's own decisions on a benchmark: storing its threshold, and judging its likelihood ratio."""

from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vmffl.align.crop_folder import detector_of
from vmffl.benchmarks import AllPairs, Benchmark, Metric, Pairs
from vmffl.benchmarks.description import PERCENT, sample_trial, whole_trial
from vmffl.embeddings import Embeddings, Threshold
from vmffl.embeddings.decisions import Rule
from vmffl.embeddings.scores import Pooling, log10_lr_of_pairs, supports
from vmffl.errors import InputError, setting
from vmffl.evaluation.cross_validation import among
from vmffl.evaluation.intervals import identities_of_templates, numbered_identities
from vmffl.evaluation.result import Evidence, Figures, Measurement, StoredThreshold
from vmffl.evaluation.scorer import Scorer
from vmffl.metrics import best_threshold, cllr, min_cllr
from vmffl.model import FaceModel
from vmffl.model.loading import card_file
from vmffl.model.trained_on import left_out_as_seen

CLLR = Metric("cllr", "Cllr", higher_is_better=False)
MIN_CLLR = Metric("min_cllr", "minimum Cllr", higher_is_better=False)
UNSURE = Metric("unsure", "unsure pairs", higher_is_better=False, format=PERCENT)


def measure_ratio(
    scorer: Scorer, faces: Embeddings, rule: Rule, threshold: float
) -> tuple[Measurement, Evidence]:
    """Measure Cllr, minimum Cllr and the fraction of unsure pairs, and return the evidence behind them.

    `rule` is the model's own, with a likelihood ratio. If it has no threshold, `threshold` is used.
    """
    assert rule.ratio is not None
    benchmark = scorer.benchmark
    sample = sample_trial(benchmark, whole_trial(benchmark))
    pairs = sample.pairs
    templates = _pooled_by("mean", scorer, faces).templates
    evidence = Evidence(sample, log10_lr_of_pairs(rule.ratio, templates, pairs.left, pairs.right))

    cost = replace(CLLR, value=cllr(evidence.log10_lr, pairs.same))
    figures = Figures()
    fitted_on = rule.ratio.fitted_on
    if fitted_on in benchmark.overlaps:
        cost = replace(cost, caveat=f"shares identities with {fitted_on}")
        figures["calibration_overlap"] = fitted_on
        notes = [
            f"This benchmark shares identities with {fitted_on}, on which the likelihood ratio was fitted, "
            "so its Cllr may be optimistic."
        ]
    else:
        notes = [
            f"The likelihood ratio was fitted on {fitted_on}. Cllr is unbiased only if the benchmark has "
            "none of those identities."
        ]
    if not sample.is_complete:
        notes.append(
            f"Cllr and the fraction of unsure pairs are estimated from a uniform sample of {len(pairs):,} "
            "pairs."
        )
    if rule.threshold is None:
        rule = replace(rule, score=scorer.score, pooling=scorer.pooling, threshold=threshold)
        if rule.unsure_below is not None:
            notes.append(
                "The model has no threshold, so its unsure pairs are counted at this evaluation's threshold."
            )
    scorer_of_rule = replace(_pooled_by(rule.pooling, scorer, faces), score=rule.score)
    metrics = [
        cost,
        replace(MIN_CLLR, value=min_cllr(evidence.log10_lr, pairs.same)),
        replace(UNSURE, value=_unsure_share(evidence, scorer_of_rule, rule)),
    ]
    return Measurement(metrics, notes, figures), evidence


def _pooled_by(pooling: Pooling, scorer: Scorer, faces: Embeddings) -> Scorer:
    return scorer if pooling == scorer.pooling else Scorer.of(scorer.benchmark, faces, scorer.score, pooling)


def _unsure_share(evidence: Evidence, scorer: Scorer, rule: Rule) -> float:
    """Return the fraction of pairs that `verify` would call unsure. `scorer` must score as the rule does."""
    assert rule.threshold is not None
    pairs = evidence.sample.pairs
    has_low_kappa = rule.is_unsure(scorer.templates.kappa, len(scorer.templates))
    rows = np.flatnonzero(has_low_kappa[pairs.left] | has_low_kappa[pairs.right])
    is_accepted = scorer.pairs(pairs.where(rows)) >= rule.threshold
    is_unsure = np.zeros(len(pairs), bool)
    is_unsure[rows] = ~supports(evidence.log10_lr[rows], is_accepted)
    return evidence.sample.share_of(is_unsure)


class ThresholdTarget(NamedTuple):
    """The model in which to store a threshold, and the FAR to fit it for, or None for the best accuracy."""

    path: Path
    far: float | None
    assume_unseen: bool  # Whether to ignore the names of the training identities.

    @classmethod
    def parse(cls, text: str, model: Path | None, assume_unseen: bool) -> "ThresholdTarget":
        """Read `accuracy`, `far=0.001`, `0.001` or `0.1%`, and check that the model can store a threshold."""
        number = text.lower().removeprefix("far").lstrip("=:")
        far = None
        if number != "accuracy":
            try:
                far = float(number.removesuffix("%")) / (100 if number.endswith("%") else 1)
            except ValueError:
                far = np.nan
            if not 0 < far < 1:
                raise InputError(
                    f"{setting('store_threshold', text)}: expected 'accuracy', or a FAR between 0 and 1, "
                    "such as far=0.001"
                )
        if model is None:
            raise InputError(
                f"{setting('store_threshold')} needs {setting('model')}. A threshold cannot be stored in an "
                "embeddings file"
            )
        card_file(model)  # This raises an error for a published model.
        return cls(model, far, assume_unseen)


def fit_and_store(
    model: FaceModel, target: ThresholdTarget, scorer: Scorer, has_face: np.ndarray
) -> Measurement:
    """Fit a threshold on the benchmark, give it to the model, and write it into the model's file.

    `has_face` says in which of the benchmark's images a face was found. `verify` refuses the others, so
    their pairs do not count.
    """
    benchmark = scorer.benchmark
    identities = identities_of_templates(benchmark)
    seen = [] if target.assume_unseen else model.trained_on.among(set(identities))
    try:
        trial = _trial_of_faces(benchmark, has_face, is_new=~np.isin(identities, seen))
        stored = _fit_threshold(scorer, trial, target.far)
    except InputError as error:
        if not seen:
            raise
        raise InputError(f"{error}. {left_out_as_seen(seen)}") from None
    threshold = Threshold(
        value=stored["value"],
        score=stored["score"],
        pool=stored["pool"],
        origin=stored["origin"],
        detector=detector_of(benchmark.faces[0], model.card.model.crop),
    )
    model.card = model.card.model_copy(update={"threshold": threshold}).without_users_names()
    model.store_card(target.path)

    notes = [
        f"Stored the threshold {threshold.value:.4f} ({threshold.origin}) in {card_file(target.path)}. On "
        f"those pairs, it makes {stored['false_accepts']:,} false accepts and {stored['false_rejects']:,} "
        "false rejects."
    ]
    if seen:
        notes.append(f"That threshold was fitted without the {len(seen):,} identities of the training data.")
    if not has_face.all():
        notes.append(
            f"That threshold was fitted without the {(~has_face).sum():,} images in which no face was found."
        )
    rule = model.rule()
    is_unsure = rule.is_unsure(scorer.templates.kappa, len(scorer.templates))
    if is_unsure.any() and rule.ratio is None:
        notes.append(
            f"{is_unsure.sum():,} of {len(is_unsure):,} faces have a low κ, so `verify` reports their pairs "
            "as unsure. This evaluation counts the decision by the threshold alone, which `verify` gives in "
            "its `same` field."
        )
    return Measurement(notes=notes, figures=Figures(stored_threshold=stored))


def _trial_of_faces(benchmark: Benchmark, has_face: np.ndarray, is_new: np.ndarray) -> Pairs | AllPairs:
    """Return `whole_trial` with only the templates that are flagged as new, and have a face in some image."""
    if not (benchmark.folds or benchmark.trials):
        raise InputError(f"{benchmark.title}: a threshold needs verification pairs, but this subset has none")
    is_usable = has_face if benchmark.members is None else has_face[benchmark.members]
    if benchmark.owners is not None:
        is_usable = np.bincount(benchmark.owners, weights=is_usable) > 0

    whole = whole_trial(benchmark)
    identities, _ = numbered_identities(benchmark)
    if among(whole, is_usable, identities) is None:
        raise InputError(
            f"{benchmark.title}: no face was found in {(~has_face).sum():,} of {len(has_face):,} images, "
            "which leaves too few pairs for a threshold. If the images are aligned crops, pass "
            f"{setting('aligned', True)}"
        )
    trial = among(whole, is_usable & is_new, identities)
    if trial is None:
        raise InputError(f"{benchmark.title}: too few identities remain for a threshold")
    return trial


def _fit_threshold(scorer: Scorer, trial: Pairs | AllPairs, far: float | None) -> StoredThreshold:
    benchmark = scorer.benchmark
    roc = scorer.trial(trial)
    if far is not None:
        at_far = roc.threshold_at_far(far)
        if at_far is None:
            raise InputError(
                f"FAR {far:g} is not measurable on {roc.impostors:,} impostor pairs. It needs at least "
                f"{1 / far:,.0f}. Use a higher FAR or more pairs"
            )
        value = roc.clear_of_scores(at_far)
        aim = f"FAR {far:g}"
    elif benchmark.folds and isinstance(trial, Pairs):
        value = best_threshold(scorer.pairs(trial), trial.same)
        aim = "best accuracy"
    else:
        value = roc.balanced_threshold()
        aim = "best balanced accuracy"
    pairs = len(roc.genuine) + roc.impostors
    false_accepts, false_rejects = roc.errors(value)
    return StoredThreshold(
        value=float(value),
        score=scorer.score,
        pool=scorer.pooling,
        origin=f"{aim} on {pairs:,} pairs of {benchmark.title}, {date.today()}",
        pairs=pairs,
        false_accepts=false_accepts,
        false_rejects=false_rejects,
    )

"""Fitting the threshold that is stored with a model, for `--store-threshold`."""

from datetime import date
from pathlib import Path

import numpy as np

from vmffl.benchmarks import AllPairs, Benchmark, Pairs
from vmffl.benchmarks.description import whole_trial
from vmffl.embeddings import Threshold
from vmffl.embeddings.scores import Pooling
from vmffl.errors import InputError
from vmffl.evaluation.evidence import recount_unsure
from vmffl.evaluation.figures import StoredThreshold
from vmffl.evaluation.result import Result
from vmffl.evaluation.scorer import Scorer
from vmffl.metrics import Scores, best_threshold
from vmffl.model import FaceModel
from vmffl.model.opening import card_file


def parse_target(text: str) -> float | None:
    """Return None for `accuracy`, and the FAR (FMR) for `far=0.001`, `0.001` or `0.1%`."""
    number = text.lower().removeprefix("far").lstrip("=:")
    if number == "accuracy":
        return None
    error = InputError(
        f"--store-threshold {text}: expected 'accuracy', or a FAR between 0 and 1, such as far=0.001"
    )
    try:
        far = float(number.removesuffix("%"))
    except ValueError:
        raise error from None
    if number.endswith("%"):
        far /= 100
    if not 0 < far < 1:
        raise error
    return far


def store_threshold_in(
    model: FaceModel, path: Path, result: Result, far: float | None, has_face: np.ndarray
) -> None:
    """Write the threshold for a FAR, or with None for the best accuracy, into the model at `path`.

    `has_face` says in which of the benchmark's images a face was found. `verify` refuses the others, so
    their pairs do not count.
    """
    assert result.scorer is not None
    trial = _trial_of_faces(result.benchmark, has_face)
    stored = _fit_threshold(result.scorer, trial, result.figures["pool"], far)
    threshold = Threshold(
        value=stored["value"],
        score=stored["score"],
        pool=stored["pool"],
        origin=stored["origin"],
        detector=model.cropping_of(result.benchmark.faces[0]).detector,
    )
    model.card = model.card.model_copy(update={"threshold": threshold})
    model.store_card(path)
    result.figures["stored_threshold"] = stored
    result.notes.append(
        f"Stored the threshold {threshold.value:.4f} ({threshold.origin}) in {card_file(path)}. On those "
        f"pairs, it makes {stored['false_accepts']:,} false accepts and {stored['false_rejects']:,} false "
        "rejects."
    )
    if not has_face.all():
        result.notes.append(
            f"That threshold was fitted without the {(~has_face).sum():,} images in which no face was found."
        )
    rule = model.rule()
    recount_unsure(result, rule)
    templates = result.scorer.templates
    is_unsure = rule.is_unsure(templates.kappa, len(templates))
    if is_unsure.any() and rule.ratio is None:
        result.notes.append(
            f"{is_unsure.sum():,} of {len(is_unsure):,} faces have a low κ, so `verify` reports their pairs "
            "as unsure. This evaluation counts the decision by the threshold alone, which `verify` gives in "
            "its `same` field."
        )


def _trial_of_faces(benchmark: Benchmark, has_face: np.ndarray) -> Pairs | AllPairs:
    """Return `whole_trial` without the templates that have no face in any of their images."""
    if not (benchmark.folds or benchmark.trials):
        raise InputError(f"{benchmark.title}: a threshold needs verification pairs, but this subset has none")
    is_usable = has_face if benchmark.members is None else has_face[benchmark.members]
    if benchmark.owners is not None:
        is_usable = np.bincount(benchmark.owners, weights=is_usable) > 0

    trial = whole_trial(benchmark)
    if isinstance(trial, Pairs):
        trial = trial.where(is_usable[trial.left] & is_usable[trial.right])
        has_both_kinds = trial.same.any() and not trial.same.all()
    else:
        assert benchmark.subjects is not None
        trial = AllPairs(trial.templates[is_usable[trial.templates]])
        identity_count = len(np.unique(benchmark.subjects[trial.templates]))
        has_both_kinds = 1 < identity_count < len(trial.templates)
    if not has_both_kinds:
        raise InputError(
            f"{benchmark.title}: no face was found in {(~has_face).sum():,} of {len(has_face):,} images, "
            "which leaves too few pairs for a threshold. If the images are aligned crops, pass --aligned"
        )
    return trial


def _fit_threshold(
    scorer: Scorer, trial: Pairs | AllPairs, pooling: Pooling, far: float | None
) -> StoredThreshold:
    benchmark = scorer.benchmark
    roc = scorer.trial(trial)
    if far is not None:
        value = _threshold_at_far(roc, far)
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
        pool=pooling,
        origin=f"{aim} on {pairs:,} pairs of {benchmark.title}, {date.today()}",
        pairs=pairs,
        false_accepts=false_accepts,
        false_rejects=false_rejects,
    )


def _threshold_at_far(roc: Scores, far: float) -> float:
    threshold = roc.threshold_at_far(far)
    if threshold is None:
        raise InputError(
            f"FAR {far:g} is not measurable on {roc.impostors:,} impostor pairs. It needs at least "
            f"{1 / far:,.0f}. Use a higher FAR or more pairs"
        )
    return roc.clear_of_scores(threshold)

"""Fitting the one threshold that a model carries, for `--store-threshold`."""

from datetime import date
from pathlib import Path

from vmffl.benchmarks import Pairs
from vmffl.benchmarks.description import whole_trial
from vmffl.embeddings import Threshold
from vmffl.embeddings.scoring import Pooling
from vmffl.errors import InputError
from vmffl.evaluation.figures import StoredThreshold
from vmffl.evaluation.result import Result
from vmffl.evaluation.scorer import Scorer
from vmffl.metrics import Scores, best_threshold
from vmffl.model import FaceModel
from vmffl.model.opening import card_file


def parse_target(text: str) -> float | None:
    """Return None for `accuracy`, and the FAR for `far=0.001`, `0.001` or `0.1%`."""
    number = text.lower().removeprefix("far").lstrip("=:")
    if number == "accuracy":
        return None
    error = InputError(f"--store-threshold {text}: expected 'accuracy', or a FAR below 1 as in far=0.001")
    try:
        far = float(number.removesuffix("%"))
    except ValueError:
        raise error from None
    if number.endswith("%"):
        far /= 100
    if not 0 < far < 1:
        raise error
    return far


def store_threshold_in(model: FaceModel, path: Path, result: Result, far: float | None) -> None:
    """Write the threshold for a FAR, or with None for the best accuracy, into the model at `path`."""
    assert result.scorer is not None
    stored = _fit_threshold(result.scorer, result.figures["pool"], far)
    threshold = Threshold(
        value=stored["value"], score=stored["score"], pool=stored["pool"], origin=stored["origin"]
    )
    model.card = model.card.model_copy(update={"threshold": threshold})
    model.store_card(path)
    result.figures["stored_threshold"] = stored
    result.notes.append(
        f"Stored in {card_file(path)}: the threshold {threshold.value:.4f} ({threshold.origin}), which makes "
        f"{stored['false_accepts']:,} false accepts and {stored['false_rejects']:,} false rejects there."
    )
    templates = result.scorer.templates
    is_unsure = model.card.rule().is_unsure(templates.kappa, len(templates))
    if is_unsure.any():
        result.notes.append(
            f"{is_unsure.sum():,} of {len(is_unsure):,} faces have a low κ: `verify` calls their pairs "
            "unsure, and gives the decision counted here as `same`."
        )


def _fit_threshold(scorer: Scorer, pooling: Pooling, far: float | None) -> StoredThreshold:
    benchmark = scorer.benchmark
    if not (benchmark.folds or benchmark.trials):
        raise InputError(f"{benchmark.title}: a threshold needs verification pairs, and this subset has none")
    trial = whole_trial(benchmark)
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
            f"FAR {far:g} is not measurable on {roc.impostors:,} different-person pairs: "
            f"it needs {1 / far:,.0f}"
        )
    return roc.clear_of_scores(threshold)

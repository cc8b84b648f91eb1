"""Fitting the one threshold that a model will carry."""

from datetime import date
from pathlib import Path
from typing import Any

from vmffl.benchmarks import Pairs
from vmffl.embeddings import Threshold
from vmffl.embeddings.scoring import Pooling
from vmffl.errors import InputError
from vmffl.evaluation.comparisons import Scorer
from vmffl.evaluation.result import Result
from vmffl.metrics import best_threshold
from vmffl.model import FaceModel
from vmffl.model.opening import card_file


def parse_target(text: str) -> float | None:
    """`accuracy` gives None; `far=0.001`, `0.001` and `0.1%` give that FAR."""
    number = text.lower().removeprefix("far").lstrip("=:")
    if number == "accuracy":
        return None
    try:
        far = float(number.removesuffix("%")) / (100 if number.endswith("%") else 1)
    except ValueError:
        far = 0
    if not 0 < far < 1:
        raise InputError(f"--store-threshold {text}: expected 'accuracy', or a FAR below 1 as in far=0.001")
    return far


def fit_threshold(scorer: Scorer, pooling: Pooling, far: float | None) -> tuple[Threshold, dict[str, Any]]:
    """The threshold over all of the benchmark's pairs (in BLUFR, its first trial's), and its errors there."""
    benchmark = scorer.benchmark
    parts = [*benchmark.folds, *benchmark.trials]
    if not parts:
        raise InputError(f"{benchmark.title}: a threshold needs verification pairs, and this subset has none")
    listed = [part for part in parts if isinstance(part, Pairs)]
    trial = Pairs.join(listed) if listed else parts[0]
    scores = scorer.trial(trial)
    if far is not None:
        found = scores.threshold_at_far(far)
        if found is None:
            raise InputError(
                f"FAR {far:g} is not measurable on {scores.impostors:,} different-person pairs: "
                f"it needs {1 / far:,.0f}"
            )
        value, aim = scores.clear_of_scores(found), f"FAR {far:g}"
    elif benchmark.folds and isinstance(trial, Pairs):
        value, aim = best_threshold(scorer.pairs(trial), trial.same), "best accuracy"
    else:
        value, aim = scores.balanced_threshold(), "best balanced accuracy"
    pairs = len(scores.genuine) + scores.impostors
    origin = f"{aim} on {pairs:,} pairs of {benchmark.title}, {date.today()}"
    threshold = Threshold(value=value, score=scorer.score, pool=pooling, origin=origin)
    accepts, rejects = scores.errors(value)
    return threshold, {
        **threshold.model_dump(),
        "pairs": pairs,
        "false_accepts": accepts,
        "false_rejects": rejects,
    }


def store_threshold_in(model: FaceModel, path: Path, result: Result, far: float | None) -> None:
    assert result.scorer is not None
    templates = result.scorer.templates
    threshold, counted = fit_threshold(result.scorer, result.figures["pool"], far)
    model.card = model.card.model_copy(update={"threshold": threshold})
    model.store_card(path)
    result.figures["stored_threshold"] = counted
    result.notes.append(
        f"Stored in {card_file(path)}: the threshold {threshold.value:.4f} ({threshold.origin}), which makes "
        f"{counted['false_accepts']:,} false accepts and {counted['false_rejects']:,} false rejects there."
    )
    if (unsure := model.card.rule().is_unsure(templates.kappa, len(templates))).any():
        result.notes.append(
            f"{unsure.sum():,} of {len(unsure):,} faces have a low κ: `verify` calls their pairs unsure, "
            "and gives the decision counted here as `same`."
        )

"""Fitting the one threshold that a model will carry."""

from datetime import date
from typing import Any

from vmffl.benchmarks import Pairs
from vmffl.embeddings import Threshold
from vmffl.embeddings.scoring import Pooling
from vmffl.errors import InputError
from vmffl.evaluation.comparisons import Scorer
from vmffl.metrics import best_threshold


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

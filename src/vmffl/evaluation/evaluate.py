"""From the embeddings of a benchmark's faces to all of its metrics."""

import math

from vmffl.benchmarks import Benchmark, Metric
from vmffl.embeddings import Embeddings
from vmffl.embeddings.scoring import Pooling, Score, default_pooling
from vmffl.embeddings.templates import require_kappa
from vmffl.errors import InputError
from vmffl.evaluation import catalogue
from vmffl.evaluation.details import Details
from vmffl.evaluation.figures import Figures
from vmffl.evaluation.identification import measure_retrieval, measure_searches
from vmffl.evaluation.intervals import Bootstrap
from vmffl.evaluation.quality_file import Qualities
from vmffl.evaluation.result import Result
from vmffl.evaluation.scorer import Scorer, templates_of
from vmffl.evaluation.verification import measure_folds, measure_trials
from vmffl.metrics.bootstrap import interval

_MEANS = "Figures are means over the trials, ± their sample deviation; counts are totals."


def evaluate(
    benchmark: Benchmark,
    faces: Embeddings,
    score: Score = "cosine",
    pooling: Pooling | None = None,
    with_details: bool = False,
    bootstrap: Bootstrap | None = None,
    qualities: Qualities | None = None,
) -> Result:
    """Measure every metric of a benchmark.

    Args:
        benchmark: What to compare.
        faces: One row for each of the benchmark's faces, in its order.
        score: How two templates are compared.
        pooling: How a template's faces are combined. By default, this follows the benchmark and the score.
        with_details: Whether to gather the curves and the worst pairs that a report shows.
        bootstrap: With this, the accuracy and each TAR get a confidence interval.
        qualities: Further quality methods, each of which gets an error-versus-discard curve.
    """
    catalogue.check_own_metrics(benchmark)
    pooling = pooling or _usual_pooling(benchmark, score)
    require_kappa(faces.kappa is not None, score, pooling)
    scorer = Scorer(benchmark, templates_of(benchmark, faces, pooling), score)

    figures = Figures(benchmark=benchmark.title, score=score, pool=pooling, faces=len(faces))
    result = Result(benchmark, figures, list(benchmark.notes), Details() if with_details else None, scorer)
    if benchmark.folds:
        measure_folds(result, scorer, bootstrap, qualities)
    if benchmark.trials:
        measure_trials(result, scorer, bootstrap, qualities)
    if benchmark.searches:
        measure_searches(result, scorer)
    if benchmark.retrieves:
        measure_retrieval(result, scorer)
    if bootstrap is not None and result.draws:
        _add_intervals(result, bootstrap)
    if benchmark.less_deviation:
        _add_mean_minus_deviation(figures, catalogue.BLUFR_VR, catalogue.tar_at(0.001))
        _add_mean_minus_deviation(figures, catalogue.BLUFR_DIR, catalogue.dir_at(0.01))
    for metric in benchmark.metrics:
        _measure_own(figures, metric, scorer)

    if len(benchmark.trials) > 1 or len(benchmark.searches) > 1:
        result.notes.append(_MEANS)
    result.notes = list(dict.fromkeys(result.notes))  # Every trial may have added the same note.
    return result


def _usual_pooling(benchmark: Benchmark, score: Score) -> Pooling:
    if benchmark.pools_by_media and score == "cosine":
        return "media"
    return default_pooling(score)


def _add_intervals(result: Result, bootstrap: Bootstrap) -> None:
    intervals = {key: interval(draws) for key, draws in result.draws.items()}
    result.figures["intervals"] = {key: list(bounds) for key, bounds in intervals.items() if bounds}
    result.notes += bootstrap.notes


def _add_mean_minus_deviation(figures: Figures, metric: Metric, averaged: Metric) -> None:
    mean = catalogue.read(figures, averaged)
    value = None if mean.value is None else mean.value - (mean.deviation or 0)
    catalogue.store(figures, metric, value)


def _measure_own(figures: Figures, metric: Metric, scorer: Scorer) -> None:
    """Call a benchmark's own `measure` function. A value that is not finite counts as not measurable."""
    assert metric.measure is not None
    try:
        measured = metric.measure(scorer)
        value, bounds = measured if isinstance(measured, tuple) else (measured, None)
        catalogue.store(figures, metric, _finite(value))
        if bounds is not None:
            low, high = map(_finite, bounds)
            if low is not None and high is not None:
                figures.setdefault("intervals", {})[metric.key] = [low, high]
    except Exception as error:
        raise InputError.caused_by(f"{scorer.benchmark.title}, metric '{metric.key}'", error) from error


def _finite(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None

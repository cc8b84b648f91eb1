"""Computing all metrics of a benchmark from the embeddings of its faces."""

import math

from vmffl.benchmarks import Benchmark, Metric
from vmffl.embeddings import Embeddings
from vmffl.embeddings.decisions import default_pooling
from vmffl.embeddings.scores import Pooling, Score, require_kappa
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

_MEANS = "Metrics are the mean over the trials ± the sample standard deviation. Counts are totals."


def evaluate(
    benchmark: Benchmark,
    faces: Embeddings,
    score: Score = "cosine",
    pooling: Pooling | None = None,
    with_details: bool = False,
    bootstrap: Bootstrap | None = None,
    qualities: Qualities | None = None,
) -> Result:
    """Compute a benchmark's metrics from embeddings that are already in the benchmark's order.

    This is the low-level step of `evaluate_model`. It reads no files and does not match faces by name. It
    does not compute the error rates of groups, or the metrics of a likelihood ratio.

    Args:
        benchmark: The benchmark, from `open_benchmark` or built directly.
        faces: The embeddings, with one row for each face of `benchmark.faces`, in that order.
        score: How two templates are compared: `"cosine"`, or `"mls"` (the mutual likelihood score).
        pooling: How the faces of a template are combined: `"mean"`, `"media"` or `"kappa"`. With None, it is
            `"kappa"` for the score `"mls"`, otherwise `"media"` if `benchmark.pools_by_media` is set, and
            otherwise `"mean"`.
        with_details: Whether to fill `Result.details` with the curves and the worst pairs for a report.
        bootstrap: A `vmffl.evaluation.intervals.Bootstrap` of the benchmark, which gives confidence intervals
            for the accuracy and for each TAR at FAR (1 − FNMR at FMR). With None, they are not computed.
        qualities: Image quality scores from `vmffl.evaluation.quality_file.read_qualities`. Each method gets
            an error-versus-discard curve. With None, only κ and the feature norm get a curve.

    Returns:
        The result.

    Raises:
        InputError: If the score or the pooling needs a κ that `faces` does not have, if a search has no mated
            probe, or if one of the benchmark's own metrics is invalid or raises an exception.

    Example:
        >>> import numpy as np
        >>> from vmffl.benchmarks import Benchmark, Face, Pairs
        >>> from vmffl.embeddings import Embeddings
        >>> from vmffl.evaluation import evaluate
        >>> names = ["ada/1.jpg", "ada/2.jpg", "kim/1.jpg"]
        >>> faces = Embeddings(names, np.array([[1.0, 0.0], [0.8, 0.6], [0.0, 1.0]]))
        >>> pairs = Pairs([0, 0], [1, 2], [True, False])
        >>> benchmark = Benchmark("mine", [Face(name) for name in names], folds=[pairs])
        >>> result = evaluate(benchmark, faces)
        >>> result.value("accuracy"), round(result.value("threshold"), 3)
        (1.0, 0.4)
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

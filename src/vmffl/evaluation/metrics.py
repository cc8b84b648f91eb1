"""The metrics of a benchmark: their keys and labels, and how they are measured from its embeddings."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vmffl.benchmarks import Benchmark, Metric, Pairs
from vmffl.benchmarks.description import PERCENT, has_unbalanced_folds
from vmffl.embeddings import Embeddings
from vmffl.embeddings.scores import Pooling, Score
from vmffl.errors import InputError
from vmffl.evaluation.cross_validation import (
    CROSS_VALIDATED,
    TOO_FEW_IDENTITIES,
    balanced_accuracy_of_trial,
    thresholds_of_list,
)
from vmffl.evaluation.intervals import Bootstrap, ResampledTrial
from vmffl.evaluation.quality import Qualities, measure_discard, rejection_curves
from vmffl.evaluation.result import HEADLINE_KEYS, Details, Figures, Measurement, Result, count
from vmffl.evaluation.scorer import Scorer
from vmffl.metrics import FoldResult, Scores, best_threshold, k_fold_accuracy
from vmffl.metrics.neighbours import RECALL_RANKS

FARS = (0.1, 0.01, 0.001, 0.0001, 0.00001, 0.000001)
SEARCH_FARS = (0.1, 0.01)
_LAST_RANK_OF_CMC = 100

ACCURACY = Metric("accuracy", "accuracy", format=PERCENT)
AUC = Metric("auc", "AUC", format=".5f")
EER = Metric("eer", "EER", higher_is_better=False, format=PERCENT)
MAP_AT_R = Metric("map@r", "MAP@R", format=PERCENT, json_path=("map_at_r",))
BLUFR_VR = Metric("vr", "VR at FAR 0.1%, mean − deviation", format=PERCENT)
BLUFR_DIR = Metric("dir", "rank-1 DIR at FAR 1%, mean − deviation", format=PERCENT)
GROUP_DEVIATION = Metric(
    "group_deviation", "standard deviation between groups", higher_is_better=False, format=PERCENT
)
FPIR = Metric("fpir", "FPIR", higher_is_better=False, format=PERCENT)
FNIR = Metric("fnir", "FNIR", higher_is_better=False, format=PERCENT)
STANDARD_ERROR = Metric("standard_error", "standard error")
THRESHOLD = Metric("threshold", "threshold")
_SHOWN_WITH_DEVIATION = ("tar_at_far", "dir_at_far", "rank")  # These are sections of the JSON output.

_MEANS = "Metrics are the mean over the trials ± the sample standard deviation. Counts are totals."
_TIED = "Many scores are tied, so at least one TAR is measured at a higher FAR than its label states."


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
    does not compute the error rates of groups or of `open_set`, or the metrics of a likelihood ratio.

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
        qualities: Image quality scores from `vmffl.evaluation.quality.read_qualities`. Each method gets an
            error-versus-discard curve. With None, only κ and the feature norm get a curve.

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
        >>> result.metrics["auc"].value, round(result.figures["threshold"], 3)
        (1.0, 0.4)
    """
    check_own_metrics(benchmark)
    scorer = Scorer.of(benchmark, faces, score, pooling)
    details = Details() if with_details else None
    return measure(scorer, len(faces), bootstrap, qualities, details).as_result(scorer, details)


def measure(
    scorer: Scorer,
    face_count: int,
    bootstrap: Bootstrap | None,
    qualities: Qualities | None,
    details: Details | None,
) -> Measurement:
    """Measure each kind of comparison that the benchmark has. `details` collects the curves of a report."""
    benchmark = scorer.benchmark
    found = Measurement(notes=list(benchmark.notes))
    if benchmark.folds:
        found += _measure_folds(scorer, bootstrap, qualities, details)
    if benchmark.trials:
        found += _measure_trials(scorer, bootstrap, qualities, details)
    if benchmark.searches:
        found += _measure_searches(scorer, details)
    if benchmark.retrieves:
        found += Measurement(_retrieval_metrics(scorer))
    if benchmark.less_deviation:
        found = Measurement(_blufr_metrics(found.metrics)) + found
    own = [_measure_own(metric, scorer) for metric in benchmark.metrics]

    notes = []
    if bootstrap is not None and any(metric.draws is not None for metric in found.metrics):
        notes += bootstrap.notes
    if len(benchmark.trials) > 1 or len(benchmark.searches) > 1:
        notes.append(_MEANS)
    return found + Measurement([*own, count("faces", face_count)], notes)


def tar_at(far: float) -> Metric:
    """Return the true accept rate (TAR, or 1 − FNMR) at a false accept rate (FAR, or FMR)."""
    level = _decimal(far)
    label = f"TAR at FAR {_percent(far)}"
    return Metric(f"tar@{level}", label, format=PERCENT, json_path=("tar_at_far", level))


def dir_at(far: float) -> Metric:
    """Return the rank-1 detection and identification rate at a false accept rate."""
    level = _decimal(far)
    label = f"rank-1 DIR at FAR {_percent(far)}"
    return Metric(f"dir@{level}", label, format=PERCENT, json_path=("dir_at_far", level))


def accuracy_at_rank(rank: int) -> Metric:
    """Return the fraction of mated probes whose mate is among the first `rank` matches."""
    return Metric(f"rank{rank}", f"rank {rank}", format=PERCENT, json_path=("rank", str(rank)))


def accuracy_of_group(group: str) -> Metric:
    """Return the accuracy over one group's folds."""
    return Metric(
        f"accuracy:{group}", f"accuracy, {group}", format=PERCENT, json_path=("accuracy_by_group", group)
    )


def recall_at(rank: int) -> Metric:
    """Return the fraction of queries with an image of their class among the first `rank` results."""
    return Metric(f"recall@{rank}", f"Recall@{rank}", format=PERCENT, json_path=("recall_at", str(rank)))


def _percent(far: float) -> str:
    return _decimal(round(100 * far, 10)) + "%"  # Rounding removes the product's floating-point error.


def _decimal(number: float) -> str:
    return np.format_float_positional(number, trim="-")


def headline_metrics(benchmark: Benchmark) -> list[Metric]:
    """Return the metrics that `Result.headline` will give, before any of them is measured."""
    by_key = {metric.key: metric for metric in _built_in_metrics(benchmark)}
    return [*(by_key[key] for key in HEADLINE_KEYS if key in by_key), *benchmark.metrics]


def check_own_metrics(benchmark: Benchmark) -> None:
    """Raise an `InputError` if one of the benchmark's own metrics could not be measured or reported."""
    built_in = _built_in_metrics(benchmark)
    taken = {"notes", *Figures.__annotations__, *HEADLINE_KEYS, *(metric.key for metric in built_in)}
    if benchmark.open_set is None:
        taken -= {FPIR.key, FNIR.key, "identities"}
    earlier: list[Metric] = []
    for metric in benchmark.metrics:
        if not isinstance(metric, Metric) or metric.measure is None:
            raise InputError(f"{benchmark.title}: {metric!r} must be a Metric with a `measure` function")
        where = f"{benchmark.title}, metric '{metric.key}'"
        if not metric.key or "/" in metric.key:  # Training logs a metric as BENCHMARK/KEY.
            raise InputError(f"{where}: a key must not be empty or contain '/'")
        if metric.key in taken or metric.json_path[0] in taken:
            raise InputError(
                f"{where}: vmffl already uses that name for a built-in result. Choose another name"
            )
        if any(_clash(metric, other) for other in earlier):
            raise InputError(
                f"{where}: another of the benchmark's metrics has that name. Choose another name"
            )
        try:
            format(0.0, metric.format)
        except ValueError:
            raise InputError(
                f"{where}: '{metric.format}' is not a format for a number. Use a format such as .2%"
            ) from None
        earlier.append(metric)


def _clash(first: Metric, second: Metric) -> bool:
    depth = min(len(first.json_path), len(second.json_path))
    return first.key == second.key or first.json_path[:depth] == second.json_path[:depth]


def _built_in_metrics(benchmark: Benchmark) -> list[Metric]:
    """Return the metrics that `measure` will give, without values."""
    metrics = [BLUFR_VR, BLUFR_DIR] if benchmark.less_deviation else []
    if benchmark.folds or (benchmark.trials and benchmark.operating_far is None):
        metrics.append(ACCURACY)
    metrics += map(accuracy_of_group, benchmark.group_names())
    if benchmark.folds or benchmark.trials:
        metrics += [AUC, EER, *map(tar_at, FARS)]
    if benchmark.searches:
        metrics += [*map(dir_at, SEARCH_FARS), *map(accuracy_at_rank, benchmark.ranks)]
    if benchmark.retrieves:
        metrics += [*map(recall_at, RECALL_RANKS), MAP_AT_R]
    if benchmark.open_set is not None:
        metrics += [FPIR, FNIR]
    return metrics


def _measure_folds(
    scorer: Scorer, bootstrap: Bootstrap | None, qualities: Qualities | None, details: Details | None
) -> Measurement:
    """Measure the accuracy over the folds, and the ROC of all their pairs together."""
    benchmark = scorer.benchmark
    pairs = Pairs.join(benchmark.folds)
    fold_of_pair = np.repeat(np.arange(len(benchmark.folds)), [len(fold) for fold in benchmark.folds])
    scores = scorer.pairs(pairs)
    folds, unbiased_thresholds, notes = _decide_folds(scorer, pairs, scores, fold_of_pair)
    thresholds = np.array([fold.threshold for fold in folds])[fold_of_pair]
    margins = scores - unbiased_thresholds
    has_accuracy = not np.isnan(unbiased_thresholds).any()
    errors_by_fold = np.bincount(fold_of_pair, weights=(margins >= 0) != pairs.same)
    accuracies = 1 - errors_by_fold / np.bincount(fold_of_pair)
    roc = Scores.of(scores[pairs.same], scores[~pairs.same])
    if details is not None:
        details.add_roc(roc)
        details.add_mistakes(scorer, pairs, thresholds)

    # The bootstrap's copy of the benchmark has the same pairs, but may number the templates differently.
    listed = pairs if bootstrap is None else Pairs.join(bootstrap.benchmark.folds)

    def accuracy_of(metric: Metric, is_chosen: np.ndarray) -> Metric:
        """Return the mean accuracy of the chosen folds."""
        if not has_accuracy:
            return metric
        value = float(np.mean(accuracies[is_chosen]))
        if bootstrap is None:
            return replace(metric, value=value)
        rows = is_chosen[fold_of_pair]
        errors = bootstrap.errors_of_pairs(listed.where(rows), margins[rows])
        return replace(metric, value=value, draws=errors.accuracy())

    accuracy = accuracy_of(ACCURACY, np.ones(len(folds), bool))
    _, deviation = _mean_and_deviation(accuracies.tolist())
    if deviation is not None and has_accuracy:
        standard_error = deviation / len(folds) ** 0.5
        accuracy = replace(accuracy, label="accuracy ± standard error", deviation=standard_error)
    by_group = [
        accuracy_of(accuracy_of_group(group), np.array(benchmark.fold_groups) == group)
        for group in benchmark.group_names()
    ]
    if len(by_group) > 1:
        _, between_groups = _mean_and_deviation([metric.value for metric in by_group])
        by_group.append(replace(GROUP_DEVIATION, value=between_groups))

    threshold = float(np.mean([fold.threshold for fold in folds]))
    false_accepts = sum(fold.false_accepts for fold in folds)
    false_rejects = sum(fold.false_rejects for fold in folds)
    metrics = [
        accuracy,
        replace(STANDARD_ERROR, value=accuracy.deviation),
        *by_group,
        *_roc_metrics(
            roc, None if bootstrap is None else bootstrap.resample_pairs(listed, scores, roc, FARS)
        ),
        replace(THRESHOLD, label=f"threshold ({scorer.score})", value=threshold),
        *_pair_counts(roc, false_accepts, false_rejects),
    ]
    notes += _notes_on_roc(roc)
    if has_unbalanced_folds(benchmark):
        notes.append(_note_on_imbalance(roc, false_accepts, false_rejects))
    figures = Figures(rejection=rejection_curves(scorer, pairs, (scores >= thresholds) != pairs.same))
    by_fold = [
        _fold_metrics(fold, value if has_accuracy else None)
        for fold, value in zip(folds, accuracies.tolist(), strict=True)
    ]
    found = Measurement(metrics, notes, figures, {"folds": by_fold})
    return found + measure_discard(scorer, pairs, roc, qualities)


def _decide_folds(
    scorer: Scorer, pairs: Pairs, scores: np.ndarray, fold_of_pair: np.ndarray
) -> tuple[list[FoldResult], np.ndarray, list[str]]:
    """Return each fold's errors, each pair's threshold for the accuracy, and notes on how those were fitted.

    A threshold is fitted on the training pairs if there are any, or else on the other folds of its group. A
    fold that is alone gets its own threshold, but its accuracy is cross-validated by identity. If there are
    too few identities for that, its pairs' thresholds are NaN.
    """
    benchmark = scorer.benchmark
    same = pairs.same
    if benchmark.fit is not None:
        threshold = best_threshold(scorer.pairs(benchmark.fit), benchmark.fit.same)
        masks = (fold_of_pair == number for number in range(len(benchmark.folds)))
        note = f"The threshold was fitted on the benchmark's {len(benchmark.fit):,} training pairs."
        folds = [FoldResult.at(threshold, scores[mask], same[mask]) for mask in masks]
        return folds, np.full(len(pairs), threshold), [note]

    fold_groups = np.array(benchmark.fold_groups or [""] * len(benchmark.folds))
    by_number: dict[int, FoldResult] = {}
    thresholds = np.zeros(len(pairs))
    notes = []
    for group in np.unique(fold_groups):
        numbers = np.flatnonzero(fold_groups == group)
        rows = np.isin(fold_of_pair, numbers)
        folds = k_fold_accuracy(scores[rows], same[rows], fold_of_pair[rows])
        for number, fold in zip(numbers, folds, strict=True):
            thresholds[fold_of_pair == number] = fold.threshold
        if len(numbers) == 1:
            by_identity = thresholds_of_list(scorer, pairs.where(rows), scores[rows])
            notes.append(TOO_FEW_IDENTITIES if by_identity is None else CROSS_VALIDATED)
            thresholds[rows] = np.nan if by_identity is None else by_identity
        by_number.update(zip(numbers.tolist(), folds, strict=True))
    return [by_number[number] for number in sorted(by_number)], thresholds, notes


def _fold_metrics(fold: FoldResult, accuracy: float | None) -> list[Metric]:
    return [
        replace(ACCURACY, value=accuracy),
        replace(THRESHOLD, value=fold.threshold),
        count("pairs", fold.pairs),
        count("false_accepts", fold.false_accepts),
        count("false_rejects", fold.false_rejects),
    ]


def _note_on_imbalance(roc: Scores, false_accepts: int, false_rejects: int) -> str:
    genuine = len(roc.genuine)
    impostor = roc.impostors
    return (
        f"The list is unbalanced, with {genuine:,} genuine and {impostor:,} impostor pairs, so giving every "
        f"pair the same answer would score {max(genuine, impostor) / (genuine + impostor):.2%}. The "
        f"threshold rejects {false_rejects / genuine:.2%} of the genuine pairs, and accepts "
        f"{false_accepts / impostor:.2%} of the impostor pairs."
    )


def _measure_trials(
    scorer: Scorer, bootstrap: Bootstrap | None, qualities: Qualities | None, details: Details | None
) -> Measurement:
    """Measure each trial's ROC and errors, and their means."""
    benchmark = scorer.benchmark
    found = Measurement()
    trials: list[Measurement] = []
    for roc in scorer.trials():  # `enumerate` would keep the last trial's scores in memory.
        trials.append(_measure_trial(scorer, len(trials), roc, bootstrap))
        found += replace(trials[-1], metrics=[])
        if len(trials) == 1:
            found += measure_discard(scorer, benchmark.trials[0], roc, qualities)
        if details is not None:
            details.add_roc(roc)
        del roc  # Its memory is freed before the next trial's scores are gathered.
    if details is not None:
        assert trials[0].threshold is not None
        details.add_mistakes(scorer, scorer.hardest(benchmark.trials[0]), trials[0].threshold)

    label = f"threshold ({scorer.score})"
    if "operating_far" in found.figures:
        label += f" at FAR {_percent(found.figures['operating_far'])}"
    parts = [trial.metrics for trial in trials]
    means = [replace(mean, label=label) if mean.key == THRESHOLD.key else mean for mean in _means(parts)]
    return found + Measurement(means, parts={"trials": parts})


def _measure_trial(scorer: Scorer, number: int, roc: Scores, bootstrap: Bootstrap | None) -> Measurement:
    """Measure one trial at the benchmark's `operating_far`, or else at the best balanced accuracy."""
    far = scorer.benchmark.operating_far
    if far is None:
        threshold = roc.balanced_threshold()
    else:
        far = max(far, 1 / roc.impostors)  # With too few impostor pairs, use their highest score.
        threshold = roc.threshold_at_far(far) or 0.0
    resampled = None
    if bootstrap is not None:
        trial = bootstrap.benchmark.trials[number]
        resampled = bootstrap.resample_trial(scorer, trial, roc, FARS, threshold if far is None else None)
    false_accepts, false_rejects = roc.errors(threshold)
    metrics = [
        *_roc_metrics(roc, resampled),
        replace(THRESHOLD, value=threshold),
        *_pair_counts(roc, false_accepts, false_rejects),
    ]
    if far is not None:
        return Measurement(metrics, _notes_on_roc(roc), Figures(operating_far=far))

    value = balanced_accuracy_of_trial(scorer, scorer.benchmark.trials[number])
    accuracy = replace(ACCURACY, label="balanced accuracy", value=value)
    if value is not None and resampled is not None:
        # The spread is that of the errors at the one threshold of all pairs.
        at_threshold = 1 - (false_accepts / roc.impostors + false_rejects / len(roc.genuine)) / 2
        draws = resampled.errors().balanced_accuracy() + (value - at_threshold)
        accuracy = replace(accuracy, draws=draws)
    note = TOO_FEW_IDENTITIES if value is None else CROSS_VALIDATED
    return Measurement([accuracy, STANDARD_ERROR, *metrics], [*_notes_on_roc(roc), note])


def _roc_metrics(roc: Scores, resampled: ResampledTrial | None) -> list[Metric]:
    metrics = [replace(AUC, value=roc.auc()), replace(EER, value=roc.eer())]
    for far in FARS:
        draws = None if resampled is None else resampled.tar(far)
        metrics.append(replace(tar_at(far), value=roc.tar_at_far(far), draws=draws))
    return metrics


def _pair_counts(roc: Scores, false_accepts: int, false_rejects: int) -> list[Metric]:
    return [
        count("false_accepts", false_accepts),
        count("false_rejects", false_rejects),
        count("pairs", len(roc.genuine) + roc.impostors),
        count("genuine_pairs", len(roc.genuine)),
        count("impostor_pairs", roc.impostors),
    ]


def _notes_on_roc(roc: Scores) -> list[str]:
    notes = []
    for far in FARS:
        threshold = roc.threshold_at_far(far)
        if threshold is not None and roc.false_accepts(threshold) > 2 * far * roc.impostors + 1:
            notes.append(_TIED)
    if not roc.is_exact:
        notes.append(
            f"Metrics that depend on FARs above {len(roc.top) / roc.impostors:.2%} are estimated from a "
            "uniform sample of the impostor pairs."
        )
    return notes


def _measure_searches(scorer: Scorer, details: Details | None) -> Measurement:
    """Measure each search's closed-set and open-set identification rates, and their means."""
    benchmark = scorer.benchmark
    searches = [scorer.search(search) for search in benchmark.searches]
    parts = []
    for search in searches:
        metrics = [replace(dir_at(far), value=search.dir_at_far(far)) for far in SEARCH_FARS]
        metrics += [replace(accuracy_at_rank(k), value=search.rank_accuracy(k)) for k in benchmark.ranks]
        metrics.append(count("known_probes", len(search.mate_ranks)))
        metrics.append(count("unknown_probes", len(search.stranger_scores)))
        parts.append(metrics)
    if details is not None:
        smallest_gallery = min(len(search.gallery) for search in benchmark.searches)
        ranks = range(1, min(_LAST_RANK_OF_CMC, smallest_gallery) + 1)
        details.cmc = np.mean([[search.rank_accuracy(rank) for rank in ranks] for search in searches], axis=0)
    return Measurement(_means(parts), parts={"searches": parts})


def _retrieval_metrics(scorer: Scorer) -> list[Metric]:
    found = scorer.retrieval()
    recalls = [replace(recall_at(rank), value=value) for rank, value in found.recall_at.items()]
    return [*recalls, replace(MAP_AT_R, value=found.map_at_r)]


def _blufr_metrics(means: Sequence[Metric]) -> list[Metric]:
    """Return BLUFR's two metrics, each of which is a mean minus one standard deviation."""
    by_key = {mean.key: mean for mean in means}
    metrics = []
    for metric, source in (BLUFR_VR, tar_at(0.001)), (BLUFR_DIR, dir_at(0.01)):
        mean = by_key.get(source.key, source)
        value = None if mean.value is None else mean.value - (mean.deviation or 0)
        metrics.append(replace(metric, value=value))
    return metrics


def _measure_own(metric: Metric, scorer: Scorer) -> Metric:
    """Call a benchmark's own `measure` function. A value that is not finite counts as not measurable."""
    assert metric.measure is not None
    try:
        measured = metric.measure(scorer)
        value, bounds = measured if isinstance(measured, tuple) else (measured, None)
        low, high = (None, None) if bounds is None else map(_finite, bounds)
        interval = None if low is None or high is None else (low, high)
        return replace(metric, value=_finite(value), interval=interval)
    except Exception as error:
        raise InputError.caused_by(f"{scorer.benchmark.title}, metric '{metric.key}'", error) from error


def _finite(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


def _means(parts: Sequence[Sequence[Metric]]) -> list[Metric]:
    """Combine trials or searches. Counts are summed, and the rest get a mean and a standard deviation."""
    combined = []
    deviations = []
    for metrics in zip(*parts, strict=True):
        first = metrics[0]
        if isinstance(first.value, int):
            combined.append(replace(first, value=sum(metric.value or 0 for metric in metrics)))
            continue
        mean, deviation = _mean_and_deviation([metric.value for metric in metrics])
        draws = [metric.draws for metric in metrics if metric.draws is not None]
        combined.append(
            replace(
                first,
                value=mean,
                deviation=deviation if first.json_path[0] in _SHOWN_WITH_DEVIATION else None,
                draws=np.mean(draws, axis=0) if len(draws) == len(metrics) else None,
            )
        )
        path = ("deviation", *first.json_path)
        deviations.append(Metric(f"deviation/{first.key}", "deviation", deviation, json_path=path))
    return combined + deviations


def _mean_and_deviation(values: Sequence[float | None]) -> tuple[float | None, float | None]:
    """Return the mean and the sample standard deviation. Both are None if any value is None."""
    measured = [value for value in values if value is not None]
    if len(measured) < len(values):
        return None, None
    deviation = float(np.std(measured, ddof=1)) if len(measured) > 1 else None
    return float(np.mean(measured)), deviation

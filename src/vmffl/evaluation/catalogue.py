"""Which metrics a benchmark reports. Only this module defines their keys, labels and JSON paths."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from vmffl.benchmarks import Benchmark, Metric
from vmffl.benchmarks.description import PERCENT
from vmffl.errors import InputError
from vmffl.evaluation.figures import Figures

FARS = (0.1, 0.01, 0.001, 0.0001, 0.00001, 0.000001)
SEARCH_FARS = (0.1, 0.01)
RECALL_RANKS = (1, 2, 4, 8)
# The metrics that are logged and plotted during training. All of them are fractions.
HEADLINE_KEYS = ("accuracy", "eer", "vr", "dir", "tar@0.01", "tar@0.001", "rank1", "recall@1", "map@r")

ACCURACY = Metric("accuracy", "accuracy", format=PERCENT, deviation_path=("standard_error",))
AUC = Metric("auc", "AUC", format=".5f")
EER = Metric("eer", "EER", higher_is_better=False, format=PERCENT)
MAP_AT_R = Metric("map@r", "MAP@R", format=PERCENT, json_path=("map_at_r",))
BLUFR_VR = Metric("vr", "VR at FAR 0.1%, mean − deviation", format=PERCENT)
BLUFR_DIR = Metric("dir", "rank-1 DIR at FAR 1%, mean − deviation", format=PERCENT)
GROUP_DEVIATION = Metric(
    "group_deviation", "standard deviation between groups", higher_is_better=False, format=PERCENT
)
CLLR = Metric("cllr", "Cllr", higher_is_better=False)
MIN_CLLR = Metric("min_cllr", "minimum Cllr", higher_is_better=False)
UNSURE = Metric("unsure", "unsure pairs", higher_is_better=False, format=PERCENT)
OWN_QUALITY_LABELS = {"kappa": "κ", "norm": "feature norm"}  # The model's own quality methods.

# Tables show these beside the metrics, in the same way.
THRESHOLD = Metric("threshold", "threshold")
FALSE_ACCEPTS = Metric("false_accepts", "false accepts", format=",")
FALSE_REJECTS = Metric("false_rejects", "false rejects", format=",")
PAIRS = Metric("pairs", "pairs", format=",")
FACES = Metric("faces", "faces", format=",")
KNOWN_PROBES = Metric("known_probes", "known probes", format=",")
UNKNOWN_PROBES = Metric("unknown_probes", "unknown probes", format=",")


def tar_at(far: float) -> Metric:
    """Return the true accept rate (TAR, or 1 − FNMR) at a false accept rate (FAR, or FMR)."""
    level = _decimal(far)
    return _rate_at_level(f"tar@{level}", f"TAR at FAR {far_as_percent(far)}", "tar_at_far", level)


def dir_at(far: float) -> Metric:
    """Return the rank-1 detection and identification rate at a false accept rate."""
    level = _decimal(far)
    return _rate_at_level(f"dir@{level}", f"rank-1 DIR at FAR {far_as_percent(far)}", "dir_at_far", level)


def accuracy_at_rank(rank: int) -> Metric:
    """Return the fraction of mated probes whose mate is among the first `rank` matches."""
    return _rate_at_level(f"rank{rank}", f"rank {rank}", "rank", str(rank))


def accuracy_of_group(group: str) -> Metric:
    """Return the accuracy over one group's folds."""
    return Metric(
        f"accuracy:{group}", f"accuracy, {group}", format=PERCENT, json_path=("accuracy_by_group", group)
    )


def group_metrics(benchmark: Benchmark) -> list[Metric]:
    """Return each group's accuracy and, if there are several groups, their standard deviation."""
    accuracies = [accuracy_of_group(group) for group in benchmark.group_names()]
    return [*accuracies, GROUP_DEVIATION] if len(accuracies) > 1 else accuracies


def recall_at(rank: int) -> Metric:
    """Return the fraction of queries with an image of their class among the first `rank` results."""
    return _rate_at_level(f"recall@{rank}", f"Recall@{rank}", "recall_at", str(rank))


def pauc_of(method: str, fmr: float) -> Metric:
    """Return the partial area under a quality method's error-versus-discard curve."""
    label = f"EDC pAUC at FMR {100 * fmr:.3g}%: {quality_label(method)}"
    return Metric(
        f"pauc:{method}", label, higher_is_better=False, format=".5f", json_path=("edc", method, "pauc")
    )


def quality_label(method: str) -> str:
    """Return a quality method's name in tables and plots."""
    return OWN_QUALITY_LABELS.get(method, method)


def far_as_percent(far: float) -> str:
    """Return a FAR as a percentage without trailing zeros, such as 0.1% for 0.001."""
    percentage = round(100 * far, 10)  # Rounding removes the product's floating-point error.
    return f"{_decimal(percentage)}%"


def metrics_of(benchmark: Benchmark) -> list[Metric]:
    """Return the metrics that a benchmark reports, without values, in the order of its table."""
    metrics = [BLUFR_VR, BLUFR_DIR] if benchmark.less_deviation else []
    if benchmark.trials and benchmark.operating_far is None:
        metrics.append(replace(ACCURACY, label="balanced accuracy"))
    elif len(benchmark.folds) > 1:
        metrics.append(replace(ACCURACY, label="accuracy ± standard error"))
    elif benchmark.folds:
        metrics.append(ACCURACY)
    metrics += group_metrics(benchmark)
    if benchmark.folds or benchmark.trials:
        metrics += [AUC, EER, *map(tar_at, FARS)]
    if benchmark.searches:
        metrics += [*map(dir_at, SEARCH_FARS), *map(accuracy_at_rank, benchmark.ranks)]
    if benchmark.retrieves:
        metrics += [*map(recall_at, RECALL_RANKS), MAP_AT_R]
    return [*metrics, *benchmark.metrics]


def ratio_metrics(figures: Figures) -> list[Metric]:
    """Return the metrics of the likelihood ratio, without values, if these results have them."""
    if "cllr" not in figures:
        return []
    overlap = figures.get("calibration_overlap")
    return [replace(CLLR, caveat=f"shares identities with {overlap}" if overlap else ""), MIN_CLLR, UNSURE]


def quality_metrics(figures: Figures) -> list[Metric]:
    """Return a metric for each quality method in these results, without values."""
    return [pauc_of(method, curve["fmr"]) for method, curve in figures.get("edc", {}).items()]


def headline_metrics(benchmark: Benchmark) -> list[Metric]:
    """Return the metrics that validation logs during training: a few built-in ones, and the benchmark's."""
    by_key = {metric.key: metric for metric in metrics_of(benchmark)}
    return [*(by_key[key] for key in HEADLINE_KEYS if key in by_key), *benchmark.metrics]


def check_own_metrics(benchmark: Benchmark) -> None:
    """Raise an `InputError` if one of the benchmark's own metrics could not be measured or reported."""
    built_in = metrics_of(replace(benchmark, metrics=()))
    taken = {"notes", *Figures.__annotations__, *HEADLINE_KEYS, *(metric.key for metric in built_in)}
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


def store(figures: Mapping[str, object], metric: Metric, value: float | None) -> None:
    """Put a metric's value into the results of a benchmark, a trial or a search."""
    *sections, last = metric.json_path
    section = cast(dict[str, Any], figures)  # The keys of a TypedDict cannot be variables.
    for key in sections:
        section = section.setdefault(key, {})
    section[last] = value


def read(figures: Mapping[str, object], metric: Metric) -> Metric:
    """Return a metric with the value, the deviation and the confidence interval that these results hold."""
    bounds = _look_up(figures, ("intervals", metric.key))
    return replace(
        metric,
        value=_look_up(figures, metric.json_path),
        deviation=_look_up(figures, metric.deviation_path) if metric.deviation_path else None,
        interval=None if bounds is None else (bounds[0], bounds[1]),
    )


def _rate_at_level(key: str, label: str, section: str, level: str) -> Metric:
    path = (section, level)
    return Metric(key, label, format=PERCENT, json_path=path, deviation_path=("deviation", *path))


def _decimal(number: float) -> str:
    return np.format_float_positional(number, trim="-")


def _clash(first: Metric, second: Metric) -> bool:
    depth = min(len(first.json_path), len(second.json_path))
    return first.key == second.key or first.json_path[:depth] == second.json_path[:depth]


def _look_up(figures: Mapping[str, object], path: Sequence[str]) -> Any:
    found: Any = figures
    for key in path:
        if key not in found:
            return None
        found = found[key]
    return found

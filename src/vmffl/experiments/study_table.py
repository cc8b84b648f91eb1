"""The table of a study's results: each variant's metrics, and their differences from the first variant's."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vmffl.experiments.study import VariantRun, has_diverged
from vmffl.metrics.bootstrap import interval
from vmffl.training.report import validation_keys
from vmffl.training.run_folder import RunFolder
from vmffl.training.validation import HELD_OUT_LOSS, StoredDraws, is_fraction


@dataclass(frozen=True)
class _FinishedRun:
    """The last value of each validation metric of a run, and the metrics' bootstrap samples."""

    metrics: dict[str, float]
    bootstraps: dict[str, StoredDraws]


@dataclass(frozen=True)
class _Outcome:
    """One metric of one variant, over its finished seeds."""

    key: str
    values: list[float]
    people_checksum: int | None = None
    samples: np.ndarray | None = None  # The mean over the seeds, in each bootstrap sample.


def study_table(runs: Sequence[VariantRun]) -> tuple[list[str], list[list[str]]]:
    """Return a header and rows: each variant's last validation metrics, and then the differences.

    Fractions are shown as percentages.
    """
    runs_by_variant: dict[str, list[VariantRun]] = {}
    for run in runs:
        runs_by_variant.setdefault(run.variant, []).append(run)
    finished = {variant: _read_finished(its_runs) for variant, its_runs in runs_by_variant.items()}
    keys = _metric_keys(finished)

    rows = []
    outcomes = {}
    for variant, its_runs in runs_by_variant.items():
        outcomes[variant] = [_outcome(key, finished[variant]) for key in keys]
        cells = [_outcome_cell(outcome) for outcome in outcomes[variant]]
        rows.append([variant, _count_cell(its_runs, len(finished[variant])), *cells])

    variants = list(runs_by_variant)
    for variant in variants[1:]:
        baseline = variants[0]
        pairs = zip(outcomes[variant], outcomes[baseline], strict=True)
        cells = [_difference_cell(outcome, baseline_outcome) for outcome, baseline_outcome in pairs]
        if any(cells):
            rows.append([f"{variant} − {baseline}", "", *cells])
    return ["variant", "runs", *keys], rows


def _read_finished(runs: list[VariantRun]) -> list[_FinishedRun]:
    folders = [RunFolder(run.stages[-1].output) for run in runs]
    return [_read_run(folder) for folder in folders if folder.model.exists()]


def _read_run(folder: RunFolder) -> _FinishedRun:
    records = folder.records()
    last_values = {}
    for record in records:
        last_values.update({key: value for key, value in record.items() if value is not None})
    metrics = {key: last_values[key] for key in validation_keys(records) if key != HELD_OUT_LOSS.key}
    bootstraps = json.loads(folder.bootstrap.read_text()) if folder.bootstrap.exists() else {}
    return _FinishedRun(metrics, bootstraps)


def _metric_keys(finished: dict[str, list[_FinishedRun]]) -> list[str]:
    """Return the key of every metric that any run has, in order of first appearance."""
    keys: list[str] = []
    for runs in finished.values():
        for run in runs:
            keys.extend(run.metrics)
    return list(dict.fromkeys(keys))


def _outcome(key: str, runs: list[_FinishedRun]) -> _Outcome:
    """Gather a metric over the seeds. It has bootstrap samples if all seeds resampled the same identities."""
    values = [run.metrics[key] for run in runs if key in run.metrics]
    bootstraps = [run.bootstraps[key] for run in runs if key in run.bootstraps]
    checksums = {bootstrap["people"] for bootstrap in bootstraps}
    if len(bootstraps) < len(runs) or len(checksums) != 1:
        return _Outcome(key, values)
    samples = np.mean([bootstrap["draws"] for bootstrap in bootstraps], axis=0)
    return _Outcome(key, values, bootstraps[0]["people"], samples)


def _count_cell(runs: list[VariantRun], finished: int) -> str:
    diverged = [config for run in runs for config in run.stages if has_diverged(config)]
    cell = f"{finished} of {len(runs)}"
    if diverged:
        cell += f", {len(diverged)} diverged"
    return cell


def _outcome_cell(outcome: _Outcome) -> str:
    """Return "mean ± standard deviation [confidence interval]", without the parts that are not known."""
    if not outcome.values:
        return ""
    scale, number_format = (100, ".1f") if is_fraction(outcome.key) else (1, ".3f")
    cell = f"{scale * statistics.mean(outcome.values):{number_format}}"
    if len(outcome.values) > 1:
        cell += f" ± {scale * statistics.stdev(outcome.values):{number_format}}"
    if outcome.samples is not None:
        cell += _interval_text(outcome.samples, ".1f")
    return cell


def _difference_cell(outcome: _Outcome, baseline: _Outcome) -> str:
    """Return the difference and its confidence interval, if the two have paired bootstrap samples."""
    if outcome.samples is None or baseline.samples is None:
        return ""
    if outcome.people_checksum != baseline.people_checksum:
        return ""
    difference = statistics.mean(outcome.values) - statistics.mean(baseline.values)
    return f"{100 * difference:+.1f}" + _interval_text(outcome.samples - baseline.samples, "+.1f")


def _interval_text(samples: np.ndarray, number_format: str) -> str:
    """Return a confidence interval in percent. Only fractions are resampled."""
    bounds = interval(samples)
    if bounds is None:
        return ""
    low, high = bounds
    return f" [{100 * low:{number_format}}, {100 * high:{number_format}}]"

"""The result of one model on one benchmark."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from vmffl.benchmarks import Benchmark, Metric
from vmffl.benchmarks.description import PERCENT, PairSample, has_unbalanced_folds
from vmffl.evaluation import catalogue
from vmffl.evaluation.details import Details
from vmffl.evaluation.figures import Figures
from vmffl.evaluation.scorer import Scorer

_COUNTS = (catalogue.FALSE_ACCEPTS, catalogue.FALSE_REJECTS, catalogue.PAIRS, catalogue.FACES)


@dataclass(frozen=True)
class Evidence:
    """A benchmark's pairs, and the log₁₀ likelihood ratio of each."""

    sample: PairSample
    log10_lr: np.ndarray


@dataclass
class Result:
    """The result of one model on one benchmark.

    Attributes:
        benchmark: The benchmark that was run.
        figures: All values, with the keys that `--json` writes. `metrics` gives the metrics among them as
            `Metric` objects.
        notes: Warnings and remarks that are needed to interpret the values.
        details: The curves and the worst pairs for a report, or None if they were not requested.
        scorer: Computes the model's scores for any pairs, trial or search of the benchmark, as
            `vmffl.benchmarks.Scoring` describes.
        label: The model's name in tables.
        draws: The value of each resampled metric in each of the 1,000 bootstrap samples, by metric key. It
            is empty if there was no bootstrap.
        evidence: The pairs with their log₁₀ likelihood ratios, or None if these were not computed. They need
            a model with a likelihood ratio.
    """

    benchmark: Benchmark
    figures: Figures
    notes: list[str]
    details: Details | None = None
    scorer: Scorer | None = field(default=None, repr=False, compare=False)
    label: str = ""
    draws: dict[str, np.ndarray] = field(default_factory=dict, repr=False, compare=False)
    evidence: Evidence | None = field(default=None, repr=False, compare=False)

    @property
    def metrics(self) -> dict[str, Metric]:
        """All metrics with their values and confidence intervals, by key, such as `tar@0.001`."""
        metrics = catalogue.metrics_of(self.benchmark)
        metrics += catalogue.ratio_metrics(self.figures)
        metrics += catalogue.quality_metrics(self.figures)
        return {metric.key: catalogue.read(self.figures, metric) for metric in metrics}

    def headline(self) -> dict[str, float | None]:
        """Return the main metrics, which validation logs during training.

        Returns:
            The values by key: those of `accuracy`, `eer`, `vr`, `dir`, `tar@0.01`, `tar@0.001`, `rank1`,
            `recall@1` and `map@r` that the benchmark has, and its own metrics. None means "not measurable".
        """
        metrics = self.metrics
        return {
            metric.key: metrics[metric.key].value for metric in catalogue.headline_metrics(self.benchmark)
        }

    def value(self, key: str) -> Any:
        """Look up one value.

        Args:
            key: A key of `metrics`, such as `accuracy` or `tar@0.001`, or else a key of `figures`.

        Returns:
            The value, or None for a metric that is not measurable.

        Raises:
            KeyError: If neither `metrics` nor `figures` has the key.
        """
        metrics = self.metrics
        figures: Mapping[str, object] = self.figures
        return metrics[key].value if key in metrics else figures[key]

    def leading_keys(self) -> Sequence[str]:
        """Select the rows of the short table that `vmffl eval` prints.

        Returns:
            The keys of the rows to show. They may include keys that this result does not have.
        """
        keys = self.benchmark.known_by or _usual_leading_keys(self.benchmark)
        further = [*self.benchmark.metrics, *catalogue.ratio_metrics(self.figures)]
        if self.figures.get("edc", {}).keys() - {"norm"}:  # The norm alone has nothing to be compared with.
            further += catalogue.quality_metrics(self.figures)
        added = [metric.key for metric in further if metric.key not in keys]
        return [*keys, *added] if added else keys

    def table(self) -> list[Metric]:
        """Return the rows of the full table, which the report shows.

        Returns:
            The metrics, followed by the threshold and the counts. In a series such as TAR at FAR (1 − FNMR at
            FMR), the rows after the first one that is not measurable are omitted.
        """
        return [*self._metric_rows(), *self._context_rows()]

    def lines(self) -> list[tuple[str, str, str]]:
        """Return the rows of `table` as text, with their keys.

        Returns:
            The key, the label and the formatted value of each row.
        """
        return [(row.key, row.label, row.value_text()) for row in self.table()]

    def rows(self) -> list[tuple[str, str, str]]:
        """Return the rows of `table` as text, with the results of the paper.

        Returns:
            The label, the formatted value and the `paper_text` of each row.
        """
        return [(row.label, row.value_text(), self.paper_text(row.key)) for row in self.table()]

    def paper_text(self, key: str) -> str:
        """Return the result that Hasnat et al. (2017) report for a metric on this benchmark.

        Args:
            key: The key of the metric, such as `accuracy`.

        Returns:
            The value formatted as a percentage, or an empty string if the paper does not report it.
        """
        value = self.benchmark.paper.get(key)
        return "" if value is None else format(value, PERCENT)

    def _metric_rows(self) -> list[Metric]:
        """Omit the levels after the first one that is not measurable, since they are not either."""
        rows = []
        ended_sections = set()
        for metric in self.metrics.values():
            section = metric.json_path[0]
            if section not in ended_sections:
                rows.append(metric)
            if metric.value is None and metric.measure is None:
                ended_sections.add(section)
        return rows

    def _context_rows(self) -> list[Metric]:
        figures = self.figures
        label = f"threshold ({figures['score']})"
        if "operating_far" in figures:
            label += f" at FAR {catalogue.far_as_percent(figures['operating_far'])}"
        threshold = replace(catalogue.THRESHOLD, label=label)
        rows = [catalogue.read(figures, row) for row in (threshold, *_COUNTS)]
        for way, count in figures.get("crops", {}).items():
            rows.append(Metric(f"crops: {way}", f"crops: {way}", count, format=","))
        return [row for row in rows if row.value is not None]


def _usual_leading_keys(benchmark: Benchmark) -> list[str]:
    keys = ["accuracy", *(metric.key for metric in catalogue.group_metrics(benchmark)), "auc"]
    if benchmark.trials or has_unbalanced_folds(benchmark):
        keys += ["tar@0.01", "tar@0.001"]
    keys.append("rank1")
    if benchmark.retrieves:
        keys += [catalogue.recall_at(rank).key for rank in catalogue.RECALL_RANKS]
    return [*keys, "map@r", "threshold"]

"""The result of one model on one benchmark."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from vmffl.benchmarks import Benchmark, Metric
from vmffl.benchmarks.description import has_unbalanced_folds
from vmffl.benchmarks.metric import PERCENT
from vmffl.benchmarks.sampling import PairSample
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
        benchmark: What was measured.
        figures: Every value, as `--json` writes it. `metrics` gives the metrics among them as records.
        notes: Sentences that a reader of the values should know.
        details: The curves and worst pairs that a report shows, if they were asked for.
        scorer: Gives the scores of any of the benchmark's comparisons.
        label: The model's name in tables.
        draws: By metric key, the metric's value in each bootstrap sample.
        evidence: The pairs' likelihood ratios, if the model is calibrated.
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
        """Every metric with its value and confidence interval, by key."""
        metrics = catalogue.metrics_of(self.benchmark)
        metrics += catalogue.ratio_metrics(self.figures)
        metrics += catalogue.quality_metrics(self.figures)
        return {metric.key: catalogue.read(self.figures, metric) for metric in metrics}

    def headline(self) -> dict[str, float | None]:
        """Return the values of the few metrics that validation logs during training, by key."""
        metrics = self.metrics
        return {
            metric.key: metrics[metric.key].value for metric in catalogue.headline_metrics(self.benchmark)
        }

    def value(self, key: str) -> Any:
        """Return the value of a metric, such as `accuracy` or `tar@0.001`, or any other key of `figures`."""
        metrics = self.metrics
        figures: Mapping[str, object] = self.figures
        return metrics[key].value if key in metrics else figures[key]

    def leading_keys(self) -> Sequence[str]:
        """Return the keys of the rows that the brief table shows."""
        keys = self.benchmark.known_by or _usual_leading_keys(self.benchmark)
        further = [*self.benchmark.metrics, *catalogue.ratio_metrics(self.figures)]
        if self.figures.get("edc", {}).keys() - {"norm"}:  # The norm alone has nothing to be compared with.
            further += catalogue.quality_metrics(self.figures)
        added = [metric.key for metric in further if metric.key not in keys]
        return [*keys, *added] if added else keys

    def table(self) -> list[Metric]:
        """Return the rows of the full table: the metrics, and then the threshold and the counts."""
        return [*self._metric_rows(), *self._context_rows()]

    def lines(self) -> list[tuple[str, str, str]]:
        """Return each row of `table` as its key, its label and its value as text."""
        return [(row.key, row.label, row.value_text()) for row in self.table()]

    def rows(self) -> list[tuple[str, str, str]]:
        """Return each row of `table` as its label, its value and the paper's value, all as text."""
        return [(row.label, row.value_text(), self.paper_text(row.key)) for row in self.table()]

    def paper_text(self, key: str) -> str:
        """Return the value that Hasnat et al. give for a metric, or "" if they give none."""
        value = self.benchmark.paper.get(key)
        return "" if value is None else format(value, PERCENT)

    def _metric_rows(self) -> list[Metric]:
        """Leave out the FARs below the first that cannot be measured, since they cannot be either."""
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

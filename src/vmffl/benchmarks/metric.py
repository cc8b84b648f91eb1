"""The record of one metric, which every table, report and JSON file is made from."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Protocol

import numpy as np

from vmffl.benchmarks.comparisons import AllPairs, Pairs, Search
from vmffl.embeddings.templates import Templates
from vmffl.metrics import Scores, SearchScores
from vmffl.metrics.bootstrap import Interval

NOT_MEASURABLE = "not measurable"
PERCENT = ".2%"


class Scoring(Protocol):
    """One model's scores on a benchmark, from which a benchmark measures a metric of its own."""

    @property
    def templates(self) -> Templates:
        """The `directions`, `kappa` and `norms` of the benchmark's templates."""

    def pairs(self, pairs: Pairs) -> np.ndarray:
        """Return the score of each pair."""

    def trial(self, trial: Pairs | AllPairs) -> Scores:
        """Return the genuine and impostor scores of a trial, which give its ROC."""

    def search(self, search: Search) -> SearchScores:
        """Return the ranks and scores of a search's probes."""


@dataclass(frozen=True)
class Metric:
    """One number that describes a model on a benchmark.

    A benchmark adds a metric of its own by listing it in `Benchmark.metrics` with a `measure` function.

    Attributes:
        key: The name that programs and configs use, such as `tar@0.01`.
        label: The name that tables show, such as "TAR at FAR 1%".
        value: None until the metric is measured, or if it cannot be.
        interval: The value's 95% confidence interval, if it has one.
        higher_is_better: Which model `validation.best` keeps.
        format: The format specification of the value in tables, such as `.2%`.
        deviation: The spread over folds or trials, which tables show after ±.
        caveat: A few words that must stand beside the value wherever it is shown.
        json_path: The keys that lead to the value in the JSON output. By default, that is `key` alone.
        deviation_path: The keys that lead to the deviation there, if tables show one.
        measure: Returns the value, or the value and its interval, or None if it cannot be measured.
    """

    key: str
    label: str
    value: float | None = None
    interval: Interval | None = None
    higher_is_better: bool = True
    _: KW_ONLY
    format: str = ".4f"
    deviation: float | None = None
    caveat: str = ""
    json_path: tuple[str, ...] = field(default=(), repr=False)
    deviation_path: tuple[str, ...] = field(default=(), repr=False)
    measure: Callable[[Scoring], float | tuple[float, Interval] | None] | None = field(
        default=None, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        if not self.json_path:
            object.__setattr__(self, "json_path", (self.key,))  # The record is frozen.

    def is_better(self, value: float, than: float) -> bool:
        """Return whether one value of this metric is better than another."""
        return value > than if self.higher_is_better else value < than

    def value_text(self) -> str:
        """Return the value as tables show it, with its deviation."""
        if self.value is None:
            return NOT_MEASURABLE
        text = format(self.value, self.format)
        if self.deviation is not None:
            text += f" ± {self._number(self.deviation)}"
        return f"{text} ({self.caveat})" if self.caveat else text

    def interval_text(self) -> str:
        """Return the confidence interval as tables show it, or "" if there is none."""
        if self.interval is None:
            return ""
        low, high = self.interval
        return f"[{self._number(low)}, {self._number(high)}]"

    def _number(self, number: float) -> str:
        return format(number, self.format).removesuffix("%")

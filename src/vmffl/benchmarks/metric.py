"""The description and value of one metric, from which tables, reports and JSON files are made."""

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
    """Access to one model's scores on a benchmark. The `measure` function of a custom `Metric` receives it.

    A score is a cosine similarity, or a mutual likelihood score if the `score` setting is `mls`.
    """

    @property
    def templates(self) -> Templates:
        """The pooled templates, with `directions` (T, dim), `norms` (T,) and `kappa` ((T,) or None)."""

    def pairs(self, pairs: Pairs) -> np.ndarray:
        """Score a list of pairs.

        Args:
            pairs: N pairs of the benchmark's templates.

        Returns:
            The scores, of shape (N,). A higher score means more similar faces.
        """

    def trial(self, trial: Pairs | AllPairs) -> Scores:
        """Score a set of pairs for a ROC curve.

        Args:
            trial: The pairs, which must include both genuine and impostor pairs.

        Returns:
            The sorted genuine and impostor scores.
        """

    def search(self, search: Search) -> SearchScores:
        """Run a 1:N search.

        Args:
            search: The gallery and the probes.

        Returns:
            The score and rank of each mated probe's mate, and the best score of each non-mated probe.

        Raises:
            InputError: No probe's identity is in the gallery.
        """


@dataclass(frozen=True)
class Metric:
    """One metric of a model on a benchmark: its name, its value and how it is shown.

    To add a custom metric to a benchmark, give it a `measure` function and list it in `Benchmark.metrics`.

    Attributes:
        key: The name that programs and configs use, such as `tar@0.01`. The key of a custom metric must not
            contain `/` or be the key of a built-in result.
        label: The name that tables show, such as "TAR at FAR 1%".
        value: The result. It is None until the metric is measured, and if it is not measurable.
        interval: The 95% confidence interval as (low, high), or None if there is none.
        higher_is_better: Whether a higher value is better. `validation.best` uses it to choose a model.
        format: The Python format specification of the value in tables, such as `.2%`.
        deviation: The standard error over folds or the standard deviation over trials, which tables show
            after ±. It is None if there is none.
        caveat: A short warning that is shown in brackets after the value.
        json_path: The nested keys of the value in the JSON output. If it is empty, it becomes `(key,)`.
        deviation_path: The nested keys of `deviation` in the JSON output, if tables show a deviation.
        measure: The function that computes a custom metric from a `Scoring`. It returns the value, or
            `(value, (low, high))` to add a confidence interval, or None if the metric is not measurable.

    Example:
        >>> from vmffl.benchmarks import Metric
        >>> metric = Metric("accuracy", "accuracy", 0.9912, (0.988, 0.994), format=".2%")
        >>> metric.value_text(), metric.interval_text()
        ('99.12%', '[98.80, 99.40]')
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
            object.__setattr__(self, "json_path", (self.key,))  # The dataclass is frozen.

    def is_better(self, value: float, than: float) -> bool:
        """Compare two values of this metric, according to `higher_is_better`.

        Args:
            value: The candidate value.
            than: The value to compare it with.

        Returns:
            Whether `value` is strictly better.
        """
        return value > than if self.higher_is_better else value < than

    def value_text(self) -> str:
        """Format the value as tables show it.

        Returns:
            The value with its deviation and caveat, if it has them, or "not measurable" if it is None.
        """
        if self.value is None:
            return NOT_MEASURABLE
        text = format(self.value, self.format)
        if self.deviation is not None:
            text += f" ± {self._number(self.deviation)}"
        return f"{text} ({self.caveat})" if self.caveat else text

    def interval_text(self) -> str:
        """Format the confidence interval as tables show it.

        Returns:
            `[low, high]` without percent signs, or an empty string if there is no confidence interval.
        """
        if self.interval is None:
            return ""
        low, high = self.interval
        return f"[{self._number(low)}, {self._number(high)}]"

    def _number(self, number: float) -> str:
        return format(number, self.format).removesuffix("%")

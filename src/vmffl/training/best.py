"""Keeping the model that does best on one validation metric."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypedDict

from vmffl.benchmarks import Metric
from vmffl.errors import InputError, suggestion


class StoredBest(TypedDict):
    """The fields of a `Best` that a checkpoint stores."""

    key: str
    value: float | None
    step: int


@dataclass(frozen=True)
class Best:
    """A metric's best value so far, or None before the first measurement, and the step of that value."""

    metric: Metric
    value: float | None = None
    step: int = 0

    @property
    def key(self) -> str:
        """The metric's key in the run's log."""
        return self.metric.key

    def after(self, values: Mapping[str, float | None], step: int) -> "Best":
        """Return the best after a validation with these values, which is `self` unless they are better."""
        value = values.get(self.key)
        if value is None or not math.isfinite(value):
            return self
        if self.value is not None and not self.metric.is_better(value, than=self.value):
            return self
        return replace(self, value=value, step=step)

    def stored(self) -> StoredBest:
        """Return the fields that a checkpoint stores."""
        return StoredBest(key=self.key, value=self.value, step=self.step)


def choose_metric(wanted: str, metrics: Sequence[Metric]) -> Metric:
    """Return the metric that `validation.best` names. `eer` is enough if only one key ends in `/eer`."""
    if not metrics:
        raise InputError(
            "validation.best: this run has no validation metrics. Increase data.held_out_people, add a "
            "benchmark to validation.benchmarks, or set validation.best=null"
        )
    matches = [metric for metric in metrics if wanted in (metric.key, metric.key.rpartition("/")[2])]
    if len(matches) == 1:
        return matches[0]
    if matches:
        hint = f"Choose from: {', '.join(metric.key for metric in matches)}."
    else:
        hint = suggestion(wanted, [metric.key for metric in metrics])
    raise InputError(f"validation.best: '{wanted}' does not name exactly one metric of this run. {hint}")

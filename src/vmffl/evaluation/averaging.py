"""Combining the results of a benchmark's folds, trials or searches."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from vmffl.evaluation.figures import Figures


def mean_and_deviation(values: Sequence[float | None]) -> tuple[float | None, float | None]:
    """Return the mean and the sample standard deviation. Both are None if any value is None."""
    measured = [value for value in values if value is not None]
    if len(measured) < len(values):
        return None, None
    deviation = float(np.std(measured, ddof=1)) if len(measured) > 1 else None
    return float(np.mean(measured)), deviation


def add_means(figures: Figures, parts: Sequence[Mapping[str, object]]) -> None:
    """Add the parts' keys to `figures`. Counts are summed; the rest get a mean and standard deviation."""
    deviations = figures.setdefault("deviation", {})
    _combine(parts, cast(dict[str, object], figures), cast(dict[str, object], deviations))


def _combine(
    parts: Sequence[Mapping[str, Any]], combined: dict[str, Any], deviations: dict[str, Any]
) -> None:
    for key, first in parts[0].items():
        values = [part[key] for part in parts]
        if isinstance(first, dict):
            _combine(values, combined.setdefault(key, {}), deviations.setdefault(key, {}))
        elif isinstance(first, int):
            combined[key] = sum(values)
        else:
            combined[key], deviations[key] = mean_and_deviation(values)

"""The plots of an evaluation's report."""

from collections.abc import Sequence

import numpy as np

from vmffl.evaluation.details import Details
from vmffl.evaluation.result import Result
from vmffl.page import Page

_BLUE = "#1f77b4"
_ORANGE = "#d9622b"
_ROC_AXES = ("false accept rate", "true accept rate")
_QUALITY_LABELS = {"kappa": "lowest κ", "norm": "lowest feature norm"}


def plot_result(page: Page, result: Result, details: Details) -> None:
    """Add each plot that the result has data for."""
    if details.rocs:
        _plot_rocs(page, details.rocs)
    _plot_histogram(page, details, result.figures["score"])
    if details.cmc is not None:
        with page.plot("CMC", "rank", "share of known probes found") as axes:
            axes.semilogx(np.arange(len(details.cmc)) + 1, details.cmc, color=_BLUE, marker=".")
    _plot_rejection(page, result.figures.get("rejection", {}))


def plot_rocs_together(page: Page, results: Sequence[Result]) -> None:
    """Add one plot with the first ROC of each model."""
    with page.plot("ROC", *_ROC_AXES) as axes:
        for result in results:
            assert result.details is not None
            fars, tars = result.details.rocs[0]
            # Matplotlib hides a label that starts with `_`, and reads text between `$` as mathematics.
            label = " " + result.label.replace("$", r"\$")
            axes.semilogx(fars, tars, label=label, drawstyle="steps-post")


def _plot_rocs(page: Page, rocs: Sequence[tuple[np.ndarray, np.ndarray]]) -> None:
    has_several = len(rocs) > 1
    with page.plot("ROC, each trial" if has_several else "ROC", *_ROC_AXES) as axes:
        for fars, tars in rocs:
            axes.semilogx(fars, tars, color=_BLUE, alpha=0.5 if has_several else 1, drawstyle="steps-post")


def _plot_histogram(page: Page, details: Details, score: str) -> None:
    if details.histogram is None:
        return
    edges, genuine, impostor = details.histogram
    title = "Scores, first trial" if len(details.rocs) > 1 else "Scores"
    with page.plot(title, score, "share of pairs") as axes:
        axes.stairs(genuine, edges, fill=True, alpha=0.6, color=_BLUE, label="same person")
        axes.stairs(impostor, edges, fill=True, alpha=0.6, color=_ORANGE, label="different people")
        axes.axvline(details.threshold or 0, color="black", linestyle="--", linewidth=1, label="threshold")


def _plot_rejection(page: Page, curves: dict[str, list[float]]) -> None:
    qualities = [key for key in _QUALITY_LABELS if key in curves]
    if not qualities:
        return
    with page.plot("Error against rejection", "share of pairs rejected", "error rate of the rest") as axes:
        for key in qualities:
            axes.plot(curves["rejected"], curves[key], "-", label=_QUALITY_LABELS[key])
        axes.plot(curves["rejected"], curves["chance"], "--", label="chance")
        axes.set_ylim(bottom=0)

"""The plots of an evaluation's report."""

from collections.abc import Sequence

import numpy as np

from vmffl.embeddings.likelihood import probability
from vmffl.evaluation.catalogue import quality_label
from vmffl.evaluation.details import Details
from vmffl.evaluation.figures import DiscardFigures
from vmffl.evaluation.result import Evidence, Result
from vmffl.metrics import Scores
from vmffl.metrics.discard import PAUC_LIMIT, DiscardCurve
from vmffl.page import Page

_BLUE = "#1f77b4"
_ORANGE = "#d9622b"
_ROC_AXES = ("false accept rate", "true accept rate")
_RELIABILITY_BINS = 10
_TIPPETT_POINTS = 200
_MOST_DISCARDED = 0.5  # Beyond this fraction, few pairs remain and the curve is mostly noise.


def plot_result(page: Page, result: Result, details: Details) -> None:
    """Add each plot that the result has data for."""
    if details.rocs:
        _plot_rocs(page, details.rocs)
    _plot_histogram(page, details, result.figures["score"])
    if details.cmc is not None:
        with page.plot("CMC", "rank", "identification rate") as axes:
            axes.semilogx(np.arange(len(details.cmc)) + 1, details.cmc, color=_BLUE, marker=".")
    if result.evidence is not None:
        _plot_reliability(page, result.evidence)
        _plot_tippett(page, result.evidence)
    if "edc" in result.figures:
        _plot_discard(page, result.figures["edc"])


def plot_rocs_together(page: Page, results: Sequence[Result]) -> None:
    """Add one plot with the first ROC of each model."""
    with page.plot("ROC", *_ROC_AXES) as axes:
        for result in results:
            assert result.details is not None
            fars, tars = result.details.rocs[0]
            axes.semilogx(fars, tars, label=_as_legend(result.label), drawstyle="steps-post")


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
    with page.plot(title, score, "fraction of pairs") as axes:
        axes.stairs(genuine, edges, fill=True, alpha=0.6, color=_BLUE, label="same person")
        axes.stairs(impostor, edges, fill=True, alpha=0.6, color=_ORANGE, label="different people")
        axes.axvline(details.threshold or 0, color="black", linestyle="--", linewidth=1, label="threshold")


def _plot_reliability(page: Page, evidence: Evidence) -> None:
    """Plot how often pairs with a predicted probability are genuine. Both kinds of pair have equal weight."""
    same = evidence.sample.pairs.same
    stated = probability(evidence.log10_lr, prior=0.5)
    weights = np.where(same, 1 / same.sum(), 1 / (~same).sum())

    def sums_by_bin(values: np.ndarray) -> np.ndarray:
        return np.histogram(stated, _RELIABILITY_BINS, range=(0, 1), weights=weights * values)[0]

    totals = sums_by_bin(np.ones(len(same)))
    has_pairs = totals > 0
    mean_stated = sums_by_bin(stated)[has_pairs] / totals[has_pairs]
    observed = sums_by_bin(same)[has_pairs] / totals[has_pairs]
    axis_labels = ("predicted probability, for a prior of 0.5", "observed fraction of genuine pairs")
    with page.plot("Reliability diagram", *axis_labels) as axes:
        axes.plot([0, 1], [0, 1], color="black", linestyle="--", linewidth=1, label="perfect calibration")
        axes.plot(mean_stated, observed, color=_BLUE, marker="o", label="measured")


def _plot_tippett(page: Page, evidence: Evidence) -> None:
    same = evidence.sample.pairs.same
    levels = np.linspace(evidence.log10_lr.min(), evidence.log10_lr.max(), _TIPPETT_POINTS)
    ratios = Scores.of(evidence.log10_lr[same], evidence.log10_lr[~same])
    genuine_shares = ratios.true_accepts(levels) / len(ratios.genuine)
    impostor_shares = ratios.false_accepts(levels) / ratios.impostors
    with page.plot("Tippett plot", "log₁₀ likelihood ratio", "fraction of pairs at or above it") as axes:
        axes.plot(levels, genuine_shares, color=_BLUE, label="same person")
        axes.plot(levels, impostor_shares, color=_ORANGE, label="different people")
        axes.axvline(0, color="black", linestyle="--", linewidth=1)


def _plot_discard(page: Page, curves: dict[str, DiscardFigures]) -> None:
    fmr = next(iter(curves.values()))["fmr"]
    axis_labels = ("fraction of genuine pairs discarded", f"FNMR at FMR {100 * fmr:.3g}%")
    with page.plot("Error versus discard", *axis_labels) as axes:
        for method, values in curves.items():
            curve = DiscardCurve(np.array(values["discarded"]), np.array(values["fnmr"]))
            shares = [*curve.discarded[curve.discarded < _MOST_DISCARDED], _MOST_DISCARDED]
            rates = [curve.fnmr_at(share) for share in shares]
            style = "--" if method == "norm" else "-"  # A κ that is made from the norm has the same curve.
            axes.plot(shares, rates, style, drawstyle="steps-post", label=_as_legend(quality_label(method)))
        axes.axvspan(0, PAUC_LIMIT, color="black", alpha=0.05, linewidth=0)
        axes.set_xlim(0, _MOST_DISCARDED)
        axes.set_ylim(bottom=0)


def _as_legend(text: str) -> str:
    """Matplotlib hides a label that starts with `_`, and reads text between `$` as mathematics."""
    return " " + text.replace("$", r"\$")

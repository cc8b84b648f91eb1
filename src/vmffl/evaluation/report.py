"""The self-contained HTML page of an evaluation."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vmffl.align.thumbnails import Thumbnails
from vmffl.benchmarks import AllPairs, Benchmark, Pairs
from vmffl.embeddings.scores import probability
from vmffl.evaluation import outputs
from vmffl.evaluation.faces import locate
from vmffl.evaluation.outputs import Comparison
from vmffl.evaluation.quality import quality_label
from vmffl.evaluation.result import Details, DiscardFigures, Evidence, Result
from vmffl.files.html import Page
from vmffl.metrics import Scores
from vmffl.metrics.quality import PAUC_LIMIT, DiscardCurve

_DISAGREEMENTS_SHOWN = 20
_SMALLEST_SPREAD = 1e-12  # Used as the standard deviation if all scores are equal.
_DECISIONS = ("threshold", "pairs", "false_accepts", "false_rejects")
# For each kind of part, the heading of its number and the keys of the metrics in its table.
_PART_COLUMNS = {
    "folds": ("fold", "accuracy", *_DECISIONS),
    "trials": ("trial", "tar@0.01", "tar@0.001", *_DECISIONS),
    "searches": ("search", "rank1", "rank5", "dir@0.01", "known_probes", "unknown_probes"),
}

_GENUINE = "same identity"
_IMPOSTOR = "different identities"
_BLUE = "#1f77b4"
_ORANGE = "#d9622b"
_ROC_AXES = ("false accept rate", "true accept rate")
_RELIABILITY_BINS = 10
_TIPPETT_POINTS = 200
_MOST_DISCARDED = 0.5  # Beyond this fraction, few pairs remain and the curve is mostly noise.


def write_report(path: Path, comparisons: Sequence[Comparison]) -> None:
    """Write the page. The results must have been made with details."""
    labels = dict.fromkeys(result.label for results in comparisons for result in results)
    page = Page(f"Evaluation of {' and '.join(labels) or 'a model'}")
    thumbnails = Thumbnails()
    header, rows = outputs.summary_table(comparisons, brief=False)
    page.table(header, rows)
    paper_footnote = outputs.PAPER_FOOTNOTE if outputs.PAPER_COLUMN in header else ""
    page.add("p", f"{outputs.INTERVAL_FOOTNOTE} {paper_footnote}")
    for results in comparisons:
        benchmark = results[0].benchmark
        page.add("h2", benchmark.title)
        for note in outputs.notes_of(results):
            page.note(note)
        if len(results) > 1 and (benchmark.folds or benchmark.trials):
            _plot_rocs_together(page, results)
            _add_disagreements(page, results, thumbnails)
        for result in results:
            if len(labels) > 1:
                page.add("h2", f"{result.benchmark.title}: {result.label}")
            _add_result(page, result, thumbnails)
    page.save(path)


def _add_result(page: Page, result: Result, thumbnails: Thumbnails) -> None:
    details = result.details
    assert details is not None
    for table in outputs.group_tables(result):
        page.table(*table)
    if details.rocs:
        _plot_rocs(page, details.rocs)
        _plot_histogram(page, details, result.scorer.score)
    if details.cmc is not None:
        with page.plot("CMC", "rank", "identification rate") as axes:
            axes.semilogx(np.arange(len(details.cmc)) + 1, details.cmc, color=_BLUE, marker=".")
    if result.evidence is not None:
        _plot_reliability(page, result.evidence)
        _plot_tippett(page, result.evidence)
    if "edc" in result.figures:
        _plot_discard(page, result.figures["edc"])
        page.table(*outputs.discard_table(result))
    for kind, parts in result.parts.items():
        heading, *keys = _PART_COLUMNS[kind]
        rows = [[metric for key in keys for metric in part if metric.key == key] for part in parts]
        page.table(
            [heading, *(metric.label for metric in rows[0])],
            [[number, *(metric.value_text() for metric in row)] for number, row in enumerate(rows, 1)],
        )
    _add_mistakes(page, result, details, thumbnails)


def _add_mistakes(page: Page, result: Result, details: Details, thumbnails: Thumbnails) -> None:
    remark = "" if result.benchmark.owners is None else " (each template's first face)"
    for same, title in (False, "Worst false accepts"), (True, "Worst false rejects"):
        mistakes = [mistake for mistake in details.mistakes if mistake.same == same]
        if mistakes:
            page.add("h3", title + remark)
        for mistake in mistakes:
            faces = [details.faces[index] for index in mistake.faces]
            caption = f"score {mistake.score:.3f}"
            if mistake.kappa is not None:
                caption += f", κ {mistake.kappa[0]:.0f} and {mistake.kappa[1]:.0f}"
            page.images(thumbnails(faces), [caption, *(face.name for face in faces)])


def _add_disagreements(page: Page, results: Comparison, thumbnails: Thumbnails) -> None:
    """Count the pairs that some models accept and others reject, and show the clearest of them."""
    with_images = [result.benchmark for result in results if result.benchmark.root]
    benchmark = with_images[0] if with_images else results[0].benchmark
    scorers = [result.scorer for result in results]
    trial = _first_trial(benchmark)
    if isinstance(trial, Pairs):
        pairs = trial
        among = "pairs"
        # Each model's copy of the benchmark may number the same templates differently.
        own_pairs = [scorer.hardest(_first_trial(scorer.benchmark)) for scorer in scorers]
    else:
        hardest = Pairs.join([scorer.hardest(trial) for scorer in scorers])
        _, distinct = np.unique(np.stack([hardest.left, hardest.right]), axis=1, return_index=True)
        pairs = hardest.where(distinct)
        among = "hardest pairs"
        own_pairs = [pairs] * len(scorers)
    scores = np.stack([scorer.pairs(own) for scorer, own in zip(scorers, own_pairs, strict=True)])

    # The arrays are (models, pairs). Margins are in standard deviations, since models' scales differ.
    thresholds = np.array([[result.figures["threshold"]] for result in results])
    margins = (scores - thresholds) / scores.std(axis=1, keepdims=True).clip(min=_SMALLEST_SPREAD)
    accepts = margins >= 0
    disputed = np.flatnonzero(accepts.any(axis=0) & ~accepts.all(axis=0))
    times_right = (accepts[:, disputed] == pairs.same[disputed]).sum(axis=1)
    right = ", ".join(
        f"{count:,} by {result.label}" for result, count in zip(results, times_right, strict=True)
    )
    page.add("h3", "Pairs on which the models disagree")
    page.add(
        "p",
        f"The models disagree on {len(disputed):,} of {len(pairs):,} {among}. Each model uses its own "
        f"threshold. Correct decisions on these pairs: {right}.",
    )

    clarity = np.minimum(margins.max(axis=0), -margins.min(axis=0))
    first_faces = benchmark.first_faces()
    for index in disputed[np.argsort(-clarity[disputed])[:_DISAGREEMENTS_SHOWN]]:
        caption = [_GENUINE if pairs.same[index] else _IMPOSTOR]
        for result, accepted, score in zip(results, accepts[:, index], scores[:, index], strict=True):
            caption.append(f"{result.label}: {'accepts' if accepted else 'rejects'}, {score:.3f}")
        faces = locate(benchmark, first_faces[[pairs.left[index], pairs.right[index]]], aligned=None)
        page.images(thumbnails(faces), [*caption, *(face.name for face in faces)])


def _first_trial(benchmark: Benchmark) -> Pairs | AllPairs:
    return Pairs.join(benchmark.folds) if benchmark.folds else benchmark.trials[0]


def _plot_rocs_together(page: Page, results: Sequence[Result]) -> None:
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
    assert details.histogram is not None
    edges, genuine, impostor = details.histogram
    title = "Scores, first trial" if len(details.rocs) > 1 else "Scores"
    with page.plot(title, score, "fraction of pairs") as axes:
        axes.stairs(genuine, edges, fill=True, alpha=0.6, color=_BLUE, label=_GENUINE)
        axes.stairs(impostor, edges, fill=True, alpha=0.6, color=_ORANGE, label=_IMPOSTOR)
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
        axes.plot(levels, genuine_shares, color=_BLUE, label=_GENUINE)
        axes.plot(levels, impostor_shares, color=_ORANGE, label=_IMPOSTOR)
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

"""The self-contained HTML page of an evaluation."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vmffl.evaluation.details import disagreements
from vmffl.evaluation.faces import locate
from vmffl.evaluation.result import PAPER, Details, Result, percent
from vmffl.evaluation.summary import INTERVALS, PAPERS, Comparison, groups_table, notes_of, summary_table
from vmffl.page import Page
from vmffl.reports.thumbnails import Thumbnails

_SAME, _DIFFERENT = "#1f77b4", "#d9622b"


def write_report(path: Path, comparisons: Sequence[Comparison]) -> None:
    """The results must have been made with details."""
    labels = dict.fromkeys(result.label for results in comparisons for result in results)
    page, thumbnails = Page(f"Evaluation of {' and '.join(labels)}"), Thumbnails()
    header, rows = summary_table(comparisons, brief=False)
    page.table(header, rows)
    page.add("p", f"{INTERVALS} {PAPER if PAPERS in header else ''}")
    for results in comparisons:
        page.add("h2", results[0].benchmark.title)
        for note in notes_of(results):
            page.note(note)
        if len(results) > 1:
            _add_comparison(page, results, thumbnails)
        for result in results:
            assert result.details is not None
            if len(labels) > 1:
                page.add("h2", f"{result.benchmark.title}: {result.label}")
            if "groups" in result.figures:
                page.table(*groups_table(result))
            _add_plots(page, result, result.details)
            _add_parts(page, result)
            _add_mistakes(page, result, result.details, thumbnails)
    page.save(path)


def _add_comparison(page: Page, results: Comparison, thumbnails: Thumbnails) -> None:
    curves = [
        (result.label, result.details.rocs[0]) for result in results if result.details and result.details.rocs
    ]
    if not curves:
        return
    with page.plot("ROC", "false accept rate", "true accept rate") as axes:
        for label, (fars, tars) in curves:
            axes.semilogx(fars, tars, label=" " + label.replace("$", r"\$"), drawstyle="steps-post")
    pictured = next((result.benchmark for result in results if result.benchmark.root), results[0].benchmark)
    summary, shown = disagreements(results, pictured)
    page.add("h3", "Pairs on which they disagree")
    page.add("p", summary)
    for indices, caption in shown:
        faces = locate(pictured, indices, None)
        page.pictures(thumbnails(faces), [*caption, *(face.name for face in faces)])


def _add_plots(page: Page, result: Result, details: Details) -> None:
    first = ", first trial" if len(details.rocs) > 1 else ""
    if details.rocs:
        with page.plot(
            "ROC, each trial" if first else "ROC", "false accept rate", "true accept rate"
        ) as axes:
            for fars, tars in details.rocs:
                axes.semilogx(fars, tars, color=_SAME, alpha=0.5 if first else 1, drawstyle="steps-post")
    if details.histogram is not None:
        edges, genuine, impostor = details.histogram
        with page.plot(f"Scores{first}", result.figures["score"], "share of pairs") as axes:
            axes.stairs(genuine, edges, fill=True, alpha=0.6, color=_SAME, label="same person")
            axes.stairs(impostor, edges, fill=True, alpha=0.6, color=_DIFFERENT, label="different people")
            axes.axvline(
                details.threshold or 0, color="black", linestyle="--", linewidth=1, label="threshold"
            )
    if details.cmc is not None:
        with page.plot("CMC", "rank", "share of known probes found") as axes:
            axes.semilogx(np.arange(len(details.cmc)) + 1, details.cmc, color=_SAME, marker=".")
    curves = result.figures.get("rejection", {})
    if len(curves) > 2:
        with page.plot(
            "Error against rejection", "share of pairs rejected", "error rate of the rest"
        ) as axes:
            for key, label in ("kappa", "lowest κ"), ("norm", "lowest feature norm"), ("chance", "chance"):
                if key in curves:
                    axes.plot(curves["rejected"], curves[key], "--" if key == "chance" else "-", label=label)
            axes.set_ylim(bottom=0)


def _add_parts(page: Page, result: Result) -> None:
    counts = ["threshold", "pairs", "false accepts", "false rejects"]

    def counted(part: Mapping[str, Any]) -> list[str]:
        return [f"{part['threshold']:.4f}", *(f"{part[key.replace(' ', '_')]:,}" for key in counts[1:])]

    if folds := result.figures.get("folds"):
        rows = [[n, percent(fold["accuracy"]), *counted(fold)] for n, fold in enumerate(folds, 1)]
        page.table(["fold", "accuracy", *counts], rows)
    if trials := result.figures.get("trials"):
        rows = [
            [n, *(percent(trial["tar_at_far"][far]) for far in ("0.01", "0.001")), *counted(trial)]
            for n, trial in enumerate(trials, 1)
        ]
        page.table(["trial", "TAR at FAR 1%", "TAR at FAR 0.1%", *counts], rows)
    if searches := result.figures.get("searches"):
        rows = [
            [
                n,
                *map(percent, (part["rank"]["1"], part["rank"]["5"], part["dir_at_far"]["0.01"])),
                part["known_probes"],
                part["unknown_probes"],
            ]
            for n, part in enumerate(searches, 1)
        ]
        page.table(["search", "rank 1", "rank 5", "DIR at FAR 1%", "known probes", "unknown probes"], rows)


def _add_mistakes(page: Page, result: Result, details: Details, thumbnails: Thumbnails) -> None:
    for same, title in (False, "Worst false accepts"), (True, "Worst false rejects"):
        mistakes = [mistake for mistake in details.mistakes if mistake.same == same]
        if mistakes:
            page.add(
                "h3", title + (" (each template's first face)" if result.benchmark.owners is not None else "")
            )
        for mistake in mistakes:
            faces = [details.faces[index] for index in mistake.faces]
            kappa = f", κ {mistake.kappa[0]:.0f} and {mistake.kappa[1]:.0f}" if mistake.kappa else ""
            page.pictures(thumbnails(faces), [f"score {mistake.score:.3f}{kappa}", *(f.name for f in faces)])

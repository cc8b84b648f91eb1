"""The self-contained HTML page of an evaluation."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from vmffl.benchmarks import Metric
from vmffl.evaluation import catalogue, summary
from vmffl.evaluation.details import Details
from vmffl.evaluation.disagreements import disagreements
from vmffl.evaluation.faces import locate
from vmffl.evaluation.plots import plot_result, plot_rocs_together
from vmffl.evaluation.result import Result
from vmffl.evaluation.summary import Comparison
from vmffl.page import Page
from vmffl.reports.thumbnails import Thumbnails

_DECISION_COLUMNS = (catalogue.THRESHOLD, catalogue.PAIRS, catalogue.FALSE_ACCEPTS, catalogue.FALSE_REJECTS)
_FOLD_COLUMNS = (catalogue.ACCURACY, *_DECISION_COLUMNS)
_TRIAL_COLUMNS = (catalogue.tar_at(0.01), catalogue.tar_at(0.001), *_DECISION_COLUMNS)
_SEARCH_COLUMNS = (
    catalogue.accuracy_at_rank(1),
    catalogue.accuracy_at_rank(5),
    catalogue.dir_at(0.01),
    catalogue.KNOWN_PROBES,
    catalogue.UNKNOWN_PROBES,
)


def write_report(path: Path, comparisons: Sequence[Comparison]) -> None:
    """Write the page. The results must have been made with details."""
    labels = dict.fromkeys(result.label for results in comparisons for result in results)
    page = Page(f"Evaluation of {' and '.join(labels) or 'a model'}")
    thumbnails = Thumbnails()
    header, rows = summary.summary_table(comparisons, brief=False)
    page.table(header, rows)
    paper_footnote = summary.PAPER_FOOTNOTE if summary.PAPER_COLUMN in header else ""
    page.add("p", f"{summary.INTERVAL_FOOTNOTE} {paper_footnote}")
    for results in comparisons:
        benchmark = results[0].benchmark
        page.add("h2", benchmark.title)
        for note in summary.notes_of(results):
            page.note(note)
        if len(results) > 1 and (benchmark.folds or benchmark.trials):
            plot_rocs_together(page, results)
            _add_disagreements(page, results, thumbnails)
        for result in results:
            if len(labels) > 1:
                page.add("h2", f"{result.benchmark.title}: {result.label}")
            _add_result(page, result, thumbnails)
    page.save(path)


def _add_disagreements(page: Page, results: Comparison, thumbnails: Thumbnails) -> None:
    with_images = [result.benchmark for result in results if result.benchmark.root]
    benchmark = with_images[0] if with_images else results[0].benchmark
    sentence, shown = disagreements(results, benchmark)
    page.add("h3", "Pairs on which the models disagree")
    page.add("p", sentence)
    for disagreement in shown:
        faces = locate(benchmark, disagreement.faces, aligned=None)
        page.images(thumbnails(faces), [*disagreement.caption, *(face.name for face in faces)])


def _add_result(page: Page, result: Result, thumbnails: Thumbnails) -> None:
    assert result.details is not None
    figures = result.figures
    if "groups" in figures:
        for table in summary.group_tables(result):
            page.table(*table)
    plot_result(page, result, result.details)
    if "edc" in figures:
        page.table(*summary.discard_table(result))
    _add_parts(page, "fold", figures.get("folds", []), _FOLD_COLUMNS)
    _add_parts(page, "trial", figures.get("trials", []), _TRIAL_COLUMNS)
    _add_parts(page, "search", figures.get("searches", []), _SEARCH_COLUMNS)
    _add_mistakes(page, result, result.details, thumbnails)


def _add_parts(
    page: Page, kind: str, parts: Sequence[Mapping[str, object]], columns: Sequence[Metric]
) -> None:
    """Add a table with a row for each fold, trial or search."""
    rows = []
    for number, part in enumerate(parts, 1):
        rows.append([number, *(catalogue.read(part, column).value_text() for column in columns)])
    if rows:
        page.table([kind, *(column.label for column in columns)], rows)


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

"""Results as tables, as JSON and as a file of scores."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import TypedDict

import numpy as np

from vmffl.benchmarks import Metric
from vmffl.benchmarks.description import PERCENT, has_unbalanced_folds, listed_pairs
from vmffl.evaluation.config import unused_label
from vmffl.evaluation.decisions import CLLR
from vmffl.evaluation.quality import quality_label
from vmffl.evaluation.result import ErrorRate, Result
from vmffl.files.tables import table_suffix, write_csv, write_table
from vmffl.files.writing import write_text
from vmffl.metrics.bootstrap import interval
from vmffl.metrics.quality import PAUC_LIMIT, DiscardCurve

Comparison = Sequence[Result]  # The results of one benchmark, one for each model.
Table = tuple[list[str], list[list[str]]]  # The header and the rows.

PAPER_COLUMN = "the paper's"
PAPER_FOOTNOTE = "The paper's results are from Hasnat et al. (2017), for Res-27 trained on MS-Celeb-1M."
INTERVAL_FOOTNOTE = "Brackets show 95% confidence intervals, from a bootstrap over identities."
_DISCARDED_SHARES = (0, 0.05, 0.1, 0.2)
# A brief table has the rows in these sections of the JSON output, unless the benchmark chooses its own.
_USUAL_SECTIONS = (
    "accuracy",
    "accuracy_by_group",
    "group_deviation",
    "auc",
    "recall_at",
    "map_at_r",
    "threshold",
)
_RATIO_KEYS = ("cllr", "min_cllr", "unsure")


class Difference(TypedDict):
    """The second model's value of a metric minus the first's, with its 95% confidence interval."""

    first: str
    second: str
    figure: str
    difference: float
    low: float
    high: float


def differences(results: Comparison) -> list[Difference]:
    """Return the difference between every two models in each metric that was resampled."""
    found = []
    for first, second in combinations(results, 2):
        for key, draws in first.draws.items():
            bounds = interval(second.draws[key] - draws)
            before = first.metrics[key].value
            after = second.metrics[key].value
            if bounds is not None and before is not None and after is not None:
                found.append(
                    Difference(
                        first=first.label,
                        second=second.label,
                        figure=key,
                        difference=after - before,
                        low=bounds[0],
                        high=bounds[1],
                    )
                )
    return found


def notes_of(results: Comparison) -> list[str]:
    """Return each note once, with the model's label where it does not apply to all models."""
    shared = [note for note in results[0].notes if all(note in result.notes for result in results)]
    own = [f"{result.label}: {note}" for result in results for note in result.notes if note not in shared]
    return shared + own


def summary_table(comparisons: Sequence[Comparison], brief: bool = True) -> Table:
    """Return one table of all benchmarks, with columns for each model and its difference from the first."""
    first, *others = [result.label for result in comparisons[0]]
    model_columns = [first, *others] if others else ["measured"]
    difference_columns = [f"{label} − {first}" for label in others]
    header = ["benchmark", "metric", *model_columns, *difference_columns, PAPER_COLUMN]

    each_has_own_model = len({results[0].label for results in comparisons}) > 1
    rows = []
    for results in comparisons:
        title = results[0].benchmark.title
        if each_has_own_model:
            title += f", {results[0].label}"
        for cells in _rows_of_benchmark(results, brief):
            rows.append([title, *cells])
            title = ""  # Only a benchmark's first row names it.
    if any(row[-1] for row in rows):
        return header, rows
    return header[:-1], [row[:-1] for row in rows]


def _rows_of_benchmark(results: Comparison, brief: bool) -> list[list[str]]:
    first, *others = results
    tables = [_table_rows(result) for result in results]
    labels: dict[str, str] = {}  # The first model's rows, and then those that only others have, such as Cllr.
    for table in tables:
        for key, metric in table.items():
            labels.setdefault(key, metric.label)
    from_first = {
        (difference["second"], difference["figure"]): difference
        for difference in differences(results)
        if difference["first"] == first.label
    }
    leading_keys = {key for result in results for key in _leading_keys(result)}
    rows = []
    for key, label in labels.items():
        if not brief or key in leading_keys:
            values = [_value_cell(table.get(key)) for table in tables]
            changes = [_difference_cell(from_first.get((other.label, key))) for other in others]
            paper = first.benchmark.paper.get(key)
            rows.append([label, *values, *changes, "" if paper is None else format(paper, PERCENT)])
    return rows


def _table_rows(result: Result) -> dict[str, Metric]:
    """Omit the levels of a series after the first one that is not measurable, since they are not either."""
    rows = {}
    ended_sections = set()
    for key, metric in result.metrics.items():
        section = metric.json_path[0]
        if section not in ended_sections:
            rows[key] = metric
        if metric.value is None and metric.measure is None:
            ended_sections.add(section)
    return rows | result.context


def _leading_keys(result: Result) -> list[str]:
    """Return the keys of the rows of a brief table. The result need not have all of them."""
    benchmark = result.benchmark
    keys = list(benchmark.known_by)
    if not keys:
        rows = result.metrics | result.context
        keys = ["rank1", *(key for key, row in rows.items() if row.json_path[0] in _USUAL_SECTIONS)]
        if benchmark.trials or has_unbalanced_folds(benchmark):
            keys += ["tar@0.01", "tar@0.001"]
    methods = result.figures.get("edc", {}).keys()
    if methods - {"norm"}:  # The norm alone has nothing to be compared with.
        keys += [f"pauc:{method}" for method in methods]
    return [*keys, *_RATIO_KEYS, *(metric.key for metric in benchmark.metrics)]


def _value_cell(metric: Metric | None) -> str:
    if metric is None:
        return ""
    return f"{metric.value_text()} {metric.interval_text()}".rstrip()


def _difference_cell(difference: Difference | None) -> str:
    """Return a difference in percentage points. Only rates are resampled, so only they have one."""
    if difference is None:
        return ""
    bounds = f"[{100 * difference['low']:+.2f}, {100 * difference['high']:+.2f}]"
    return f"{100 * difference['difference']:+.2f} {bounds}"


def group_tables(result: Result) -> list[Table]:
    """Return the error rates within each group, and then any between the groups."""
    groups = result.figures.get("groups")
    if not groups:
        return []
    header = [f"group (threshold {result.figures['threshold']:.4f})", "identities"]
    header += ["false match rate", "pairs", "false non-match rate", "pairs"]
    if result.evidence is not None:
        header.append(CLLR.label)
    within = []
    between = []
    for name, group in groups.items():
        row = [name, f"{group['people']:,}"]
        row += [*_rate_cells(group["false_match"]), *_rate_cells(group["false_non_match"])]
        if result.evidence is not None:
            row.append(replace(CLLR, value=group["cllr"]).value_text())
        within.append([*row, "too small to judge" if group["too_small"] else ""])
        for other, rate in group.get("false_match_with", {}).items():
            if name < other:
                between.append([name, other, *_rate_cells(rate)])
    tables = [([*header, ""], within)]
    if between:
        tables.append((["between group", "and group", "false match rate", "pairs"], between))
    return tables


def _rate_cells(rate: ErrorRate) -> list[str]:
    if rate["rate"] is None or rate["low"] is None or rate["high"] is None:
        return ["no pairs", ""]
    return [
        f"{100 * rate['rate']:.3g}% [{100 * rate['low']:.3g}, {100 * rate['high']:.3g}]",
        f"{rate['errors']:,} of {rate['pairs']:,}",
    ]


def discard_table(result: Result) -> Table:
    """Return each quality method's FNMR at a few fractions of discarded pairs, and its partial area."""
    shares = [f"FNMR, {share:.0%} discarded" for share in _DISCARDED_SHARES]
    rows = []
    for method, values in result.figures["edc"].items():
        curve = DiscardCurve(np.array(values["discarded"]), np.array(values["fnmr"]))
        rates = [format(curve.fnmr_at(share), PERCENT) for share in _DISCARDED_SHARES]
        rows.append([quality_label(method), *rates, result.metrics[f"pauc:{method}"].value_text()])
    return ["quality method", *shares, f"pAUC, 0 to {PAUC_LIMIT:.0%}"], rows


def write_summary(path: Path, comparisons: Sequence[Comparison]) -> None:
    """Write the brief table, in the format that the file's extension selects."""
    header, rows = summary_table(comparisons)
    if table_suffix(path) == ".csv":
        header[1] = "figure"  # Programs read this column by the name that it also has in `Difference`.
    write_table(path, header, rows)


def write_json(path: Path, benchmark_labels: Sequence[str], comparisons: Sequence[Comparison]) -> None:
    """Write one benchmark's results as they are, or those of several under their labels."""
    if len(comparisons) == 1:
        content = _as_json(comparisons[0])
    else:
        content = {}
        for label, results in zip(benchmark_labels, comparisons, strict=True):
            content[unused_label(label, content)] = _as_json(results)
    write_text(path, json.dumps(content, indent=2) + "\n")


def _as_json(results: Comparison) -> dict[str, object]:
    by_model = {result.label: {**result.figures, "notes": result.notes} for result in results}
    if len(results) == 1:
        return by_model[results[0].label]
    return {"models": by_model, "differences": differences(results)}


def write_scores(path: Path, results: Comparison) -> None:
    """Write each listed pair's scores, so that `vmffl eval pairs` can read the file back."""
    columns = ["score"] if len(results) == 1 else [f"score_{result.label}" for result in results]
    write_csv(path, ["first", "second", "same", "fold", *columns], _score_rows(results))


def _score_rows(results: Comparison) -> Iterator[list[object]]:
    benchmark = results[0].benchmark
    names = [benchmark.faces[face].name for face in benchmark.first_faces()]  # One for each template.
    for fold, pairs in enumerate(listed_pairs(benchmark)):
        # Each model's copy of the benchmark may number the same templates differently.
        columns = [result.scorer.pairs(listed_pairs(result.benchmark)[fold]) for result in results]
        for left, right, same, *scores in zip(pairs.left, pairs.right, pairs.same, *columns, strict=True):
            yield [names[left], names[right], int(same), fold + 1, *map(float, scores)]

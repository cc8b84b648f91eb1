"""Results as tables. A comparison is the results of one benchmark, one for each model."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from vmffl.benchmarks import Metric
from vmffl.benchmarks.description import PERCENT
from vmffl.evaluation import catalogue
from vmffl.evaluation.figures import Difference, ErrorRate
from vmffl.evaluation.result import Result
from vmffl.metrics.bootstrap import interval
from vmffl.metrics.quality import PAUC_LIMIT, DiscardCurve

Comparison = Sequence[Result]
Table = tuple[list[str], list[list[str]]]  # The header and the rows.

PAPER_COLUMN = "the paper's"
PAPER_FOOTNOTE = "The paper's results are from Hasnat et al. (2017), for Res-27 trained on MS-Celeb-1M."
INTERVAL_FOOTNOTE = "Brackets show 95% confidence intervals, from a bootstrap over identities."
_DISCARDED_SHARES = (0, 0.05, 0.1, 0.2)


def differences(results: Comparison) -> list[Difference]:
    """Return the difference between every two models in each metric that was resampled."""
    found = []
    for first, second in combinations(results, 2):
        for key in first.draws:
            bounds = interval(second.draws[key] - first.draws[key])
            if bounds is not None:
                found.append(
                    Difference(
                        first=first.label,
                        second=second.label,
                        figure=key,
                        difference=second.value(key) - first.value(key),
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
    header = ["benchmark", "figure", *model_columns, *difference_columns, PAPER_COLUMN]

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


def group_tables(result: Result) -> list[Table]:
    """Return the error rates within each of the user's groups, and then any between the groups."""
    tables = [_within_groups_table(result), _between_groups_table(result)]
    return [(header, rows) for header, rows in tables if rows]


def discard_table(result: Result) -> Table:
    """Return each quality method's FNMR at a few fractions of discarded pairs, and its partial area."""
    shares = [f"FNMR, {share:.0%} discarded" for share in _DISCARDED_SHARES]
    rows = []
    for method, values in result.figures["edc"].items():
        curve = DiscardCurve(np.array(values["discarded"]), np.array(values["fnmr"]))
        rates = [format(curve.fnmr_at(share), PERCENT) for share in _DISCARDED_SHARES]
        area = catalogue.read(result.figures, catalogue.pauc_of(method, values["fmr"]))
        rows.append([catalogue.quality_label(method), *rates, area.value_text()])
    return ["quality method", *shares, f"pAUC, 0 to {PAUC_LIMIT:.0%}"], rows


def _within_groups_table(result: Result) -> Table:
    ratio_columns = [catalogue.CLLR] if "cllr" in result.figures else []
    header = [f"group (threshold {result.figures['threshold']:.4f})", "identities"]
    header += ["false match rate", "pairs", "false non-match rate", "pairs"]
    header += [*(column.label for column in ratio_columns), ""]
    rows = []
    for name, group in result.figures["groups"].items():
        rates = [*_rate_cells(group["false_match"]), *_rate_cells(group["false_non_match"])]
        costs = [catalogue.read(group, column).value_text() for column in ratio_columns]
        remark = "too small to judge" if group["too_small"] else ""
        rows.append([name, f"{group['people']:,}", *rates, *costs, remark])
    return header, rows


def _between_groups_table(result: Result) -> Table:
    rows = [
        [name, other, *_rate_cells(rate)]
        for name, group in result.figures["groups"].items()
        for other, rate in group.get("false_match_with", {}).items()
        if name < other
    ]
    return ["between group", "and group", "false match rate", "pairs"], rows


def _rows_of_benchmark(results: Comparison, brief: bool) -> list[list[str]]:
    first, *others = results
    tables = [{metric.key: metric for metric in result.table()} for result in results]
    leading_keys = {key for result in results for key in result.leading_keys()}
    from_first = {
        (difference["second"], difference["figure"]): difference
        for difference in differences(results)
        if difference["first"] == first.label
    }
    rows = []
    for key, label in _row_labels(tables).items():
        if not brief or key in leading_keys:
            values = [_value_cell(table.get(key)) for table in tables]
            changes = [_difference_cell(from_first.get((other.label, key))) for other in others]
            rows.append([label, *values, *changes, first.paper_text(key)])
    return rows


def _row_labels(tables: Sequence[dict[str, Metric]]) -> dict[str, str]:
    """Return the rows of the first model, and then those that only others have, such as Cllr."""
    labels: dict[str, str] = {}
    for table in tables:
        for key, metric in table.items():
            labels.setdefault(key, metric.label)
    return labels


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


def _rate_cells(rate: ErrorRate) -> list[str]:
    if rate["rate"] is None or rate["low"] is None or rate["high"] is None:
        return ["no pairs", ""]
    return [
        f"{100 * rate['rate']:.3g}% [{100 * rate['low']:.3g}, {100 * rate['high']:.3g}]",
        f"{rate['errors']:,} of {rate['pairs']:,}",
    ]

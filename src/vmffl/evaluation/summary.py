"""Results as tables and files. A comparison is the results of one benchmark, a model each."""

from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

from vmffl.benchmarks import Benchmark, Pairs
from vmffl.errors import InputError
from vmffl.evaluation.figures import Difference, Rate
from vmffl.evaluation.result import Result, percent
from vmffl.metrics.bootstrap import interval
from vmffl.tables import write_csv

Comparison = Sequence[Result]
Table = tuple[list[str], list[list[str]]]
PAPERS = "the paper's"
INTERVALS = "[ ] holds a 95% interval, from resampling people."


def differences(results: Comparison) -> list[Difference]:
    return [
        Difference(
            first=first.label,
            second=second.label,
            figure=key,
            difference=second.value(key) - first.value(key),
            low=found[0],
            high=found[1],
        )
        for first, second in combinations(results, 2)
        for key in first.draws
        if (found := interval(second.draws[key] - first.draws[key]))
    ]


def as_json(results: Comparison) -> dict[str, Any]:
    each = {result.label: {**result.figures, "notes": result.notes} for result in results}
    return (
        each[results[0].label] if len(results) == 1 else {"models": each, "differences": differences(results)}
    )


def notes_of(results: Comparison) -> list[str]:
    """Once each, with the model's label where it does not hold for all."""
    shared = [note for note in results[0].notes if all(note in result.notes for result in results)]
    return shared + [
        f"{result.label}: {note}" for result in results for note in result.notes if note not in shared
    ]


def summary_table(comparisons: Sequence[Comparison], brief: bool = True) -> Table:
    """One table for all, with a column for each model and for each one's difference from the first."""
    labels = [result.label for result in comparisons[0]]
    header = ["benchmark", "figure", *(labels if len(labels) > 1 else ["measured"])]
    header += [*(f"{label} − {labels[0]}" for label in labels[1:]), PAPERS]
    has_own_models, rows = len({results[0].label for results in comparisons}) > 1, []
    for results in comparisons:
        first = results[0]
        title = first.benchmark.title + (f", {first.label}" if has_own_models else "")
        values = [{key: value for key, _, value in result.lines()} for result in results]
        changes = {(d["second"], d["figure"]): d for d in differences(results) if d["first"] == first.label}
        for key, name, _ in first.lines():
            if not brief or key in first.leading_keys():
                shown = [
                    own.get(key, "") + _bounds(result.figures.get("intervals", {}).get(key))
                    for result, own in zip(results, values, strict=True)
                ]
                shown += [_change(changes.get((label, key))) for label in labels[1:]]
                paper = first.benchmark.paper.get(key)
                rows.append([title, name, *shown, "" if paper is None else percent(paper)])
                title = ""
    width = len(header) if any(row[-1] for row in rows) else -1
    return header[:width], [row[:width] for row in rows]


def _bounds(bounds: Sequence[float] | None, form: str = ".2f") -> str:
    return "" if bounds is None else f" [{100 * bounds[0]:{form}}, {100 * bounds[1]:{form}}]"


def _change(difference: Difference | None) -> str:
    if difference is None:
        return ""
    return f"{100 * difference['difference']:+.2f}{_bounds([difference['low'], difference['high']], '+.2f')}"


def groups_table(result: Result) -> Table:
    def cells(rate: Rate) -> list[str]:
        if rate["rate"] is None or rate["low"] is None or rate["high"] is None:
            return ["no pairs", ""]
        return [
            f"{100 * rate['rate']:.3g}%{_bounds([rate['low'], rate['high']], '.3g')}",
            f"{rate['errors']:,} of {rate['pairs']:,}",
        ]

    rows = [
        [
            name,
            f"{group['people']:,}",
            *cells(group["false_match"]),
            *cells(group["false_non_match"]),
            "too small to judge" * group["too_small"],
        ]
        for name, group in result.figures["groups"].items()
    ]
    return [
        f"group, at {result.figures['threshold']:.4f}",
        "people",
        "false match rate",
        "pairs",
        "false non-match rate",
        "pairs",
        "",
    ], rows


def listed_pairs(benchmark: Benchmark) -> list[Pairs]:
    listed = [part for part in (*benchmark.folds, *benchmark.trials) if isinstance(part, Pairs)]
    if not listed:
        raise InputError(
            f"--scores writes listed pairs, and {benchmark.title} has no list; `vmffl eval pairs` takes one"
        )
    return listed


def write_scores(path: Path, results: Comparison) -> None:
    """A template goes by its first face. It is a pairs file too."""
    benchmark = results[0].benchmark
    names = [benchmark.faces[face].name for face in benchmark.first_faces()]
    scores = [
        [result.scorer.pairs(part) for part in listed_pairs(result.benchmark)]
        for result in results
        if result.scorer
    ]
    rows = (
        [names[left], names[right], int(same), fold + 1, *map(float, values)]
        for fold, part in enumerate(listed_pairs(benchmark))
        for left, right, same, *values in zip(
            part.left, part.right, part.same, *(own[fold] for own in scores), strict=True
        )
    )
    columns = ["score"] if len(results) == 1 else [f"score_{result.label}" for result in results]
    write_csv(path, ["first", "second", "same", "fold", *columns], rows)

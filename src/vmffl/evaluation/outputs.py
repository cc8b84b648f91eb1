"""The files that `vmffl eval` writes for programs: the JSON of all results, and the CSV of pairs' scores."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from vmffl.benchmarks import Benchmark
from vmffl.benchmarks.description import listed_pairs
from vmffl.errors import InputError
from vmffl.evaluation.labels import unused_label
from vmffl.evaluation.summary import Comparison, differences
from vmffl.files import write_text
from vmffl.tables import write_csv


def write_json(path: Path, benchmark_labels: Sequence[str], comparisons: Sequence[Comparison]) -> None:
    """Write one benchmark's results as they are, or those of several under their labels."""
    if len(comparisons) == 1:
        content = _as_json(comparisons[0])
    else:
        content = {}
        for label, results in zip(benchmark_labels, comparisons, strict=True):
            content[unused_label(label, content)] = _as_json(results)
    write_text(path, json.dumps(content, indent=2) + "\n")


def require_listed_pairs(benchmark: Benchmark) -> None:
    """Raise an `InputError` if `write_scores` would have nothing to write."""
    if not listed_pairs(benchmark):
        raise InputError(
            f"--scores writes listed pairs, and {benchmark.title} has no list; `vmffl eval pairs` takes one"
        )


def write_scores(path: Path, results: Comparison) -> None:
    """Write each listed pair's scores, so that `vmffl eval pairs` can read the file back."""
    require_listed_pairs(results[0].benchmark)
    columns = ["score"] if len(results) == 1 else [f"score_{result.label}" for result in results]
    write_csv(path, ["first", "second", "same", "fold", *columns], _score_rows(results))


def _as_json(results: Comparison) -> dict[str, object]:
    by_model = {result.label: {**result.figures, "notes": result.notes} for result in results}
    if len(results) == 1:
        return by_model[results[0].label]
    return {"models": by_model, "differences": differences(results)}


def _score_rows(results: Comparison) -> Iterator[list[object]]:
    benchmark = results[0].benchmark
    names = [benchmark.faces[face].name for face in benchmark.first_faces()]  # One for each template.
    scorers = [result.scorer for result in results if result.scorer]
    for fold, pairs in enumerate(listed_pairs(benchmark)):
        # Each model's copy of the benchmark may number the same templates differently.
        columns = [scorer.pairs(listed_pairs(scorer.benchmark)[fold]) for scorer in scorers]
        for left, right, same, *scores in zip(pairs.left, pairs.right, pairs.same, *columns, strict=True):
            yield [names[left], names[right], int(same), fold + 1, *map(float, scores)]

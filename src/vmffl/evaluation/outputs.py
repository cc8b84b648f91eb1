"""The files that an evaluation writes: the JSON, the table, the CSV of pairs' scores and the report."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from vmffl.benchmarks import Benchmark
from vmffl.benchmarks.description import listed_pairs
from vmffl.errors import InputError
from vmffl.evaluation.config import BenchmarkSettings, JobSettings, OutputSettings, unused_label
from vmffl.evaluation.summary import Comparison, differences, summary_table
from vmffl.files.tables import table_suffix, write_csv, write_table
from vmffl.files.writing import check_outputs, write_text
from vmffl.model.files import model_file


def check_paths(outputs: OutputSettings, inputs: Sequence[Path | None]) -> None:
    """Refuse, before any work, an output that would replace an input or another output."""
    paths = {".json": outputs.json_file, ".html": outputs.report, ".csv": outputs.scores}
    check_outputs(paths, inputs)
    if outputs.table:
        check_outputs({table_suffix(outputs.table): outputs.table}, [*inputs, *paths.values()])


def input_files(jobs: Iterable[BenchmarkSettings]) -> list[Path | None]:
    """Return the files that these jobs read, other than images."""
    files = []
    for job in jobs:
        files.append(job.protocol)
        if job.root and job.benchmark == "pairs":
            files.append(job.root / "pairs.csv")
        if isinstance(job, JobSettings):
            files += [job.embeddings, job.groups, job.quality, model_file(job.model) if job.model else None]
    return files


def write_outputs(
    outputs: OutputSettings, benchmark_labels: Sequence[str], comparisons: Sequence[Comparison]
) -> None:
    """Write each file that was asked for. A report needs results with details."""
    if outputs.json_file:
        _write_json(outputs.json_file, benchmark_labels, comparisons)
    if outputs.table:
        write_table(outputs.table, *summary_table(comparisons))
    if outputs.scores:
        _write_scores(outputs.scores, comparisons[0])
    if outputs.report:
        from vmffl.evaluation.report import write_report  # It imports Matplotlib, which is slow.

        write_report(outputs.report, comparisons)


def _write_json(path: Path, benchmark_labels: Sequence[str], comparisons: Sequence[Comparison]) -> None:
    """Write one benchmark's results as they are, or those of several under their labels."""
    if len(comparisons) == 1:
        content = _as_json(comparisons[0])
    else:
        content = {}
        for label, results in zip(benchmark_labels, comparisons, strict=True):
            content[unused_label(label, content)] = _as_json(results)
    write_text(path, json.dumps(content, indent=2) + "\n")


def require_listed_pairs(benchmark: Benchmark) -> None:
    """Raise an `InputError` if a file of scores would have no rows."""
    if not listed_pairs(benchmark):
        raise InputError(
            f"--scores needs a list of pairs, but {benchmark.title} has no list. To score your own list of "
            "pairs, use `vmffl eval pairs`"
        )


def _write_scores(path: Path, results: Comparison) -> None:
    """Write each listed pair's scores, so that `vmffl eval pairs` can read the file back."""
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

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer.core import TyperCommand

from vmffl.cli.shared import Aligned, Detector, Precision, Preprocessing, Score, print_table
from vmffl.errors import InputError

if TYPE_CHECKING:
    from vmffl.evaluation import EvaluationSettings, Result

_NAMES = "lfw, blufr, ytf, cacd, calfw, cplfw, ijba, ijbb, ijbc, cfp, bin, pairs, folder or retrieval."
_SUBSETS = (
    "lfw: view2, view1, corrected. cfp: fp, ff. ytf: original, corrected. ijb*: verification, identification."
)


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Remember the order of --model and --embeddings, which are parsed into a list each."""
        flags = (word.partition("=")[0] for word in args)
        ctx.meta["sources"] = [flag[2:] for flag in flags if flag in ("--model", "--embeddings")]
        return super().parse_args(ctx, args)


def evaluate(
    context: typer.Context,
    benchmark: Annotated[str | None, typer.Argument(help=_NAMES)] = None,
    options: Annotated[
        list[str] | None, typer.Argument(metavar="[OPTION=VALUE]...", help="Of a benchmark of your own.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(help="YAML with these options, or several benchmarks.")
    ] = None,
    root: Annotated[Path | None, typer.Option(help="The benchmark's images.")] = None,
    protocol: Annotated[
        Path | None, typer.Option(help="Its list file or folder, if not by the images.")
    ] = None,
    subset: Annotated[str | None, typer.Option(help=_SUBSETS)] = None,
    model: Annotated[
        list[Path] | None, typer.Option(help="sface, or a model's file. Repeat it to compare.")
    ] = None,
    embeddings: Annotated[
        list[Path] | None, typer.Option(help="An .npz of names and embeddings; likewise.")
    ] = None,
    aligned: Aligned = None,
    score: Score = None,
    pool: Annotated[Literal["mean", "media", "kappa"] | None, typer.Option(help="For templates.")] = None,
    frames: Annotated[
        int | None, typer.Option(help="Use at most this many frames of each YTF video.")
    ] = None,
    groups: Annotated[
        Path | None, typer.Option(help="A CSV of people or pictures, and their groups.")
    ] = None,
    json_file: Annotated[Path | None, typer.Option("--json", help="Write all the figures here.")] = None,
    report: Annotated[Path | None, typer.Option(help="Write an HTML report here.")] = None,
    table: Annotated[Path | None, typer.Option(help="Write the table here: .csv, .md or .tex.")] = None,
    scores: Annotated[Path | None, typer.Option(help="Write each listed pair's score here, as CSV.")] = None,
    store_threshold: Annotated[
        str | None,
        typer.Option(metavar="accuracy|far=FAR", help="Write a threshold into the model, for verify."),
    ] = None,
    preprocessing: Preprocessing = None,
    device: Annotated[str | None, typer.Option(help="auto, cpu, cuda or cuda:N.")] = None,
    detector: Detector = None,
    precision: Precision = None,
) -> None:
    """Evaluate models or embeddings files on a benchmark."""
    apart = "context", "options", "config", "model", "embeddings", "json_file", "store_threshold", "apart"
    flags = {key: value for key, value in locals().items() if key not in apart}
    from vmffl.devices import reuse_freed_memory
    from vmffl.evaluation import load_settings, run_benchmark
    from vmffl.evaluation.run import compare, prepare
    from vmffl.evaluation.summary import listed_pairs
    from vmffl.settings import apply_overrides

    given = {"model": iter(model or []), "embeddings": iter(embeddings or [])}
    flags |= {
        "models": [{kind: next(given[kind])} for kind in context.meta["sources"]] or None,
        "json": json_file,
    }
    apply_overrides(flags, options or [])
    settings = load_settings(config, flags)
    _check_outputs(settings, config)
    if any(job.model for job in settings.benchmarks):
        reuse_freed_memory()
    with_details = settings.report is not None
    if store_threshold is None:
        models: dict[Any, Any] = {}
        prepared = [prepare(jobs, models) for jobs in settings.comparisons()]
        if settings.scores:
            listed_pairs(prepared[0][0].benchmark)
        comparisons = [compare(entrants, with_details) for entrants in prepared]
    elif len(settings.benchmarks) > 1:
        raise InputError("--store-threshold needs one model and one benchmark: name that after `eval`")
    else:
        comparisons = [[run_benchmark(settings.benchmarks[0], with_details, store_threshold)]]
    _print(comparisons)
    _write(settings, comparisons)


def _check_outputs(settings: "EvaluationSettings", config: Path | None) -> None:
    from vmffl.files import check_outputs
    from vmffl.model.file import model_file
    from vmffl.tables import table_suffix

    if settings.scores and len(settings.comparisons()) > 1:
        raise InputError("--scores needs one benchmark: name it after `eval`")
    inputs = [config]
    for job in settings.benchmarks:
        inputs += [job.model and model_file(job.model), job.embeddings, job.protocol, job.groups]
        inputs += [job.root / "pairs.csv"] if job.root and job.benchmark == "pairs" else []
    outputs = {".json": settings.json_file, ".html": settings.report, ".csv": settings.scores}
    check_outputs(outputs, inputs)
    if settings.table:
        check_outputs({table_suffix(settings.table): settings.table}, [*inputs, *outputs.values()])


def _print(comparisons: list[list["Result"]]) -> None:
    from vmffl.evaluation.result import PAPER
    from vmffl.evaluation.summary import INTERVALS, PAPERS, groups_table, notes_of, summary_table

    header, rows = summary_table(comparisons)
    print_table(header, rows)
    for results in comparisons:
        for result in (result for result in results if "groups" in result.figures):
            print(f"\n{result.benchmark.title}, {result.label}")
            print_table(*groups_table(result))
        for note in notes_of(results):
            print(f"{results[0].benchmark.title}: {note}")
    footnotes = [INTERVALS] * any(results[0].draws for results in comparisons) + [PAPER] * (PAPERS in header)
    print(*footnotes, sep="\n")


def _write(settings: "EvaluationSettings", comparisons: list[list["Result"]]) -> None:
    from vmffl.evaluation.summary import as_json, summary_table, write_scores
    from vmffl.files import write_text
    from vmffl.tables import write_table

    if settings.json_file:
        several: dict[str, object] = {}
        for (job, *_), results in zip(settings.comparisons(), comparisons, strict=True):
            key = f"{job.label}-{len(several) + 1}" if job.label in several else job.label
            several[key] = as_json(results)
        write_text(
            settings.json_file, json.dumps(several if len(several) > 1 else several[key], indent=2) + "\n"
        )
    if settings.table:
        write_table(settings.table, *summary_table(comparisons))
    if settings.scores:
        write_scores(settings.scores, comparisons[0])
    if settings.report:
        from vmffl.evaluation.report import write_report

        write_report(settings.report, comparisons)
        print(f"report: {settings.report}")

"""`vmffl eval`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer.core import TyperCommand

from vmffl.cli.launched import as_team
from vmffl.cli.shared import Aligned, BatchSize, Detector, Precision, Preprocessing, Score, print_table
from vmffl.errors import InputError

if TYPE_CHECKING:
    from vmffl.evaluation import EvaluationSettings, Result
    from vmffl.evaluation.models import Models

_NAMES = (
    "lfw, blufr, ytf, cacd, calfw, cplfw, ijba, ijbb, ijbc, cfp, tinyface, rfw, bin, pairs, folder or "
    "retrieval."
)
_SUBSETS = (
    "lfw: view2, view1, corrected. cfp: fp, ff. ytf: original, corrected. "
    "ijb*: verification, identification. rfw: one group, such as asian."
)


class Command(TyperCommand):
    """Remembers the order of --model and --embeddings, which Typer parses into one list each."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = (word.partition("=")[0] for word in args)
        ctx.meta["source_flags"] = [flag for flag in flags if flag in ("--model", "--embeddings")]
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
    groups: Annotated[Path | None, typer.Option(help="A CSV of people or images, and their groups.")] = None,
    quality: Annotated[
        Path | None,
        typer.Option(
            help="A CSV with a 'name' column and a column for each image quality method to compare."
        ),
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
    batch_size: BatchSize = None,
) -> None:
    """Evaluate models or embeddings files on a benchmark."""
    from vmffl.devices import reuse_freed_memory
    from vmffl.evaluation import load_settings
    from vmffl.evaluation.models import Models
    from vmffl.settings import apply_overrides

    flags: dict[str, object] = {
        "benchmark": benchmark,
        "root": root,
        "protocol": protocol,
        "subset": subset,
        "models": _in_given_order(context.meta["source_flags"], model or [], embeddings or []),
        "aligned": aligned,
        "score": score,
        "pool": pool,
        "frames": frames,
        "groups": groups,
        "quality": quality,
        "json": json_file,
        "report": report,
        "table": table,
        "scores": scores,
        "preprocessing": preprocessing,
        "device": device,
        "detector": detector,
        "precision": precision,
    }
    apply_overrides(flags, options or [])
    with as_team() as team:
        models = Models(team, batch_size)
        if team.is_first:
            _run(load_settings(config, flags), config, store_threshold, models)
        else:
            reuse_freed_memory()
            team.serve(models.embed_share)


def _run(
    settings: "EvaluationSettings", config: Path | None, store_threshold: str | None, models: "Models"
) -> None:
    """Evaluate, print the results and write the files."""
    from vmffl.devices import reuse_freed_memory
    from vmffl.evaluation.jobs import run_grid
    from vmffl.evaluation.outputs import check_paths, input_files, write_outputs

    grid = settings.comparisons()
    if settings.scores and len(grid) > 1:
        raise InputError("--scores needs one benchmark: name it after `eval`")
    if store_threshold is not None and len(settings.benchmarks) > 1:
        raise InputError("--store-threshold needs one model and one benchmark: name that after `eval`")
    check_paths(settings, [config, *input_files(settings.benchmarks)])
    if any(job.model for job in settings.benchmarks):
        reuse_freed_memory()
    comparisons = run_grid(grid, bool(settings.report), store_threshold, bool(settings.scores), models)
    _print(comparisons)
    write_outputs(settings, [jobs[0].label for jobs in grid], comparisons)
    if settings.report:
        print(f"report: {settings.report}")


def _in_given_order(flags: list[str], models: list[Path], embeddings: list[Path]) -> list[dict[str, Path]]:
    remaining = {"--model": iter(models), "--embeddings": iter(embeddings)}
    return [{flag.removeprefix("--"): next(remaining[flag])} for flag in flags]


def _print(comparisons: list[list["Result"]]) -> None:
    from vmffl.evaluation import summary

    header, rows = summary.summary_table(comparisons)
    print_table(header, rows)
    for results in comparisons:
        for result in results:
            if "groups" in result.figures:
                print(f"\n{result.benchmark.title}, {result.label}")
                for table in summary.group_tables(result):
                    print_table(*table)
                    print()
        for note in summary.notes_of(results):
            print(f"{results[0].benchmark.title}: {note}")
    footnotes = []
    if any(results[0].draws for results in comparisons):
        footnotes.append(summary.INTERVAL_FOOTNOTE)
    if summary.PAPER_COLUMN in header:
        footnotes.append(summary.PAPER_FOOTNOTE)
    print("\n".join(footnotes))

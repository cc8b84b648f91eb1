"""`vmffl eval`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from vmffl.cli.launched import as_team
from vmffl.cli.options import (
    Aligned,
    AssumeUnseen,
    BatchSize,
    Detector,
    PlainCommand,
    Precision,
    Preprocessing,
    Table,
    print_table,
)
from vmffl.errors import InputError

if TYPE_CHECKING:
    from vmffl.evaluation import EvaluationSettings, Result
    from vmffl.evaluation.faces import Models


class Command(PlainCommand):
    """Remembers the order of --model and --embeddings, which Typer parses into one list each."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = (word.partition("=")[0] for word in args)
        ctx.meta["source_flags"] = [flag for flag in flags if flag in ("--model", "--embeddings")]
        return super().parse_args(ctx, args)


def evaluate(
    context: typer.Context,
    benchmark: Annotated[
        str | None,
        typer.Argument(
            metavar="BENCHMARK",
            help="The benchmark is `lfw`, `blufr`, `ytf`, `cacd`, `calfw`, `cplfw`, `ijba`, `ijbb`, `ijbc`, "
            "`cfp`, `tinyface`, `rfw`, or one that a plugin registers. For other data, use `bin` (an "
            "InsightFace pack), `pairs` (a CSV file of pairs), `folder` (all pairs of a folder with "
            "one subfolder per identity), `search` (galleries from such a folder) or `retrieval` (each of "
            "its images as a query). It may be omitted with `--config`.",
        ),
    ] = None,
    options: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="OPTION=VALUE",
            help="Set an option of the benchmark, such as `identities=100` for `search`.",
        ),
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Read the options from this YAML file, which may list several benchmarks and models. "
            "Options on the command line override it.",
        ),
    ] = None,
    root: Annotated[
        Path | None, typer.Option(metavar="DIR", help="This folder holds the benchmark's images.")
    ] = None,
    protocol: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH",
            help="Read the benchmark's lists from this file or folder. By default, they are looked for in "
            "and beside `--root`. For `bin`, this is the pack. For `folder`, `search` and `retrieval`, it "
            "is an optional list of the identities to use.",
        ),
    ] = None,
    subset: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Use this subset of the benchmark. `lfw` has `view2` (the default), `view1` and "
            "`corrected`. `cfp` has `fp` (the default) and `ff`. `ytf` has `original` (the default) "
            "and `corrected`. `ijba`, `ijbb` and `ijbc` have `verification` and `identification`, and "
            "run both by default. `rfw` has `african`, `asian`, `caucasian` and `indian`, and runs all "
            "four by default.",
        ),
    ] = None,
    model: Annotated[
        list[Path] | None,
        typer.Option(
            "--model",
            metavar="MODEL",
            help="Evaluate this model, which is `sface`, a `.safetensors` or `.onnx` file, or a training "
            "run's folder. Repeat the option to compare models.",
        ),
    ] = None,
    embeddings: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="Evaluate this `.npz` embeddings file, which needs no images. The option may be repeated, "
            "and combined with `--model`.",
        ),
    ] = None,
    aligned: Aligned = None,
    score: Annotated[
        Literal["cosine", "mls"] | None,
        typer.Option(
            metavar="cosine|mls",
            help="Compare faces with this score. `mls` is the mutual likelihood score, which needs each "
            "face's confidence κ. The default is `cosine`.",
        ),
    ] = None,
    pool: Annotated[
        Literal["mean", "media", "kappa"] | None,
        typer.Option(
            metavar="mean|media|kappa",
            help="Choose how the faces of a template are combined. `mean` averages them, `media` first "
            "averages within each video or image, and `kappa` weights them by κ. The default is "
            "`kappa` with `--score mls`. Otherwise it is `media` for IJB-B and IJB-C, and `mean` for "
            "the others.",
        ),
    ] = None,
    frames: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Use at most this many evenly spaced frames of each YTF video. By default, all frames are "
            "used.",
        ),
    ] = None,
    fpir: Annotated[
        float | None,
        typer.Option(
            metavar="RATE",
            help="In the benchmark `search`, set each gallery's threshold for this false-positive "
            "identification rate. The default is 0.01.",
        ),
    ] = None,
    groups: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Report the FMR and FNMR of each group, as for a fairness analysis. This CSV file assigns "
            "identities or images to groups.",
        ),
    ] = None,
    quality: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Compare image quality methods by their error-versus-discard curves. This CSV file has a "
            "`name` column, and one column for each method, in which higher is better.",
        ),
    ] = None,
    json_file: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Write all the metrics to this JSON file.")
    ] = None,
    report: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Write an HTML report to this file. It has plots, and shows the faces of the worst errors.",
        ),
    ] = None,
    table: Table = None,
    scores: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Write the score of each listed pair to this CSV file. This needs a single benchmark.",
        ),
    ] = None,
    store_threshold: Annotated[
        str | None,
        typer.Option(
            metavar="accuracy|far=FAR",
            help="Fit a threshold on the benchmark and store it with the model, for `vmffl verify` and "
            "other commands. `accuracy` chooses the most accurate threshold, and `far=0.001` the one "
            "with that false accept rate. This needs a single model and a single benchmark.",
        ),
    ] = None,
    assume_unseen: AssumeUnseen = False,
    preprocessing: Preprocessing = None,
    device: Annotated[
        str | None,
        typer.Option(
            "--device",
            metavar="DEVICE",
            help="The device to compute on is `auto`, `cpu`, or an accelerator such as `cuda:1`, `mps` or "
            "`xpu`. `auto`, the default, uses a CUDA GPU if there is one.",
        ),
    ] = None,
    detector: Detector = None,
    precision: Precision = None,
    batch_size: BatchSize = None,
) -> None:
    """Evaluate models or embeddings files on a benchmark.

    The command prints a table of the benchmark's main metrics for 1:1 verification or 1:N identification.
    Accuracy and TAR at FAR have 95% confidence intervals. With several models, the table also shows how each
    differs from the first.
    """
    from vmffl.devices.hardware import reuse_freed_memory
    from vmffl.evaluation import load_settings
    from vmffl.evaluation.faces import Models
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
        "fpir": fpir,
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
            _run(load_settings(config, flags), config, store_threshold, assume_unseen, models)
        else:
            reuse_freed_memory()
            team.serve(models.embed_share)


def _run(
    settings: "EvaluationSettings",
    config: Path | None,
    store_threshold: str | None,
    assume_unseen: bool,
    models: "Models",
) -> None:
    """Evaluate, print the results and write the files."""
    from vmffl.devices.hardware import reuse_freed_memory
    from vmffl.evaluation.decisions import ThresholdTarget
    from vmffl.evaluation.run import check_paths, run_grid, write_outputs

    grid = settings.comparisons()
    if settings.scores and len(grid) > 1:
        raise InputError("--scores needs one benchmark. Choose it with `vmffl eval BENCHMARK`")
    if store_threshold is not None and len(settings.benchmarks) > 1:
        raise InputError(
            "--store-threshold needs one model and one benchmark. Choose them with "
            "`vmffl eval BENCHMARK --model MODEL`"
        )
    target = None
    if store_threshold is not None:
        target = ThresholdTarget.parse(store_threshold, settings.benchmarks[0].model, assume_unseen)
    check_paths(settings, settings.benchmarks, config)
    if any(job.model for job in settings.benchmarks):
        reuse_freed_memory()
    comparisons = run_grid(grid, bool(settings.report), target, bool(settings.scores), models)
    _print(comparisons)
    write_outputs(settings, [jobs[0].label for jobs in grid], comparisons)
    if settings.report:
        print(f"report: {settings.report}")


def _in_given_order(flags: list[str], models: list[Path], embeddings: list[Path]) -> list[dict[str, Path]]:
    remaining = {"--model": iter(models), "--embeddings": iter(embeddings)}
    return [{flag.removeprefix("--"): next(remaining[flag])} for flag in flags]


def _print(comparisons: list[list["Result"]]) -> None:
    from vmffl.evaluation import outputs

    header, rows = outputs.summary_table(comparisons)
    print_table(header, rows)
    for results in comparisons:
        for result in results:
            if "groups" in result.figures:
                print(f"\n{result.benchmark.title}, {result.label}")
                for table in outputs.group_tables(result):
                    print_table(*table)
                    print()
        for note in outputs.notes_of(results):
            print(f"{results[0].benchmark.title}: {note}")
    footnotes = []
    if any(results[0].draws for results in comparisons):
        footnotes.append(outputs.INTERVAL_FOOTNOTE)
    if outputs.PAPER_COLUMN in header:
        footnotes.append(outputs.PAPER_FOOTNOTE)
    print("\n".join(footnotes))

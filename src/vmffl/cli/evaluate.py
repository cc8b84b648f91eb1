import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from vmffl.cli.shared import Aligned, Detector, Precision, Preprocessing, Score, print_table
from vmffl.errors import InputError

_NAMES = "lfw, blufr, ytf, cacd, calfw, cplfw, ijba, ijbb, ijbc, cfp, bin, pairs or folder."
_SUBSETS = "lfw: view2, view1. cfp: fp, ff. ytf: original, corrected. ijb*: verification, identification."


def evaluate(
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
    model: Annotated[Path | None, typer.Option(help="sface, or a .safetensors or .onnx model.")] = None,
    embeddings: Annotated[Path | None, typer.Option(help="An .npz of names and embeddings, instead.")] = None,
    aligned: Aligned = None,
    score: Score = None,
    pool: Annotated[Literal["mean", "media", "kappa"] | None, typer.Option(help="For templates.")] = None,
    frames: Annotated[
        int | None, typer.Option(help="Use at most this many frames of each YTF video.")
    ] = None,
    json_file: Annotated[Path | None, typer.Option("--json", help="Write the figures here.")] = None,
    report: Annotated[Path | None, typer.Option(help="Write an HTML report here.")] = None,
    store_threshold: Annotated[
        str | None,
        typer.Option(metavar="accuracy|far=FAR", help="Write a threshold into the model, for verify."),
    ] = None,
    preprocessing: Preprocessing = None,
    device: Annotated[str | None, typer.Option(help="auto, cpu, cuda or cuda:N.")] = None,
    detector: Detector = None,
    precision: Precision = None,
) -> None:
    """Evaluate a model or an embeddings file on a benchmark."""
    flags = {
        key: value
        for key, value in locals().items()
        if key not in ("config", "json_file", "store_threshold", "options")
    }
    from vmffl.devices import reuse_freed_memory
    from vmffl.evaluation import load_settings, run_benchmark
    from vmffl.evaluation.result import PAPER, summary_table
    from vmffl.files import check_outputs, write_text
    from vmffl.model.file import model_file
    from vmffl.settings import apply_overrides

    apply_overrides(flags, options or [])
    settings = load_settings(config, flags | {"json": json_file})
    jobs = settings.benchmarks
    if store_threshold is not None and len(jobs) > 1:
        raise InputError("--store-threshold needs one benchmark: name it after `eval`")
    sources = [
        source
        for job in jobs
        for source in (job.model and model_file(job.model), job.embeddings, job.protocol)
    ]
    check_outputs({".json": settings.json_file, ".html": settings.report}, [config, *sources])
    if any(job.model for job in jobs):
        reuse_freed_memory()
    results = [run_benchmark(job, settings.report is not None, store_threshold) for job in jobs]

    header, rows = summary_table(results)
    print_table(header, rows)
    notes = [f"{result.benchmark.title}: {note}" for result in results for note in result.notes]
    print(*notes, *([PAPER] if len(header) == 4 else []), sep="\n")
    if settings.json_file:
        several: dict[str, object] = {}
        for job, result in zip(jobs, results, strict=True):
            key = f"{job.label}-{len(several) + 1}" if job.label in several else job.label
            several[key] = {**result.figures, "notes": result.notes}
        write_text(
            settings.json_file, json.dumps(several if len(jobs) > 1 else several[key], indent=2) + "\n"
        )
    if settings.report:
        from vmffl.evaluation.report import write_report

        subjects = dict.fromkeys("/".join((job.model or job.embeddings or Path()).parts[-2:]) for job in jobs)
        write_report(settings.report, results, " and ".join(subjects))
        print(f"report: {settings.report}")

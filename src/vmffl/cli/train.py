"""The `vmffl train` command."""

from pathlib import Path
from typing import Annotated

import typer

from vmffl.cli.launched import as_training_process
from vmffl.cli.shared import Overrides, print_table


def train(
    config: Annotated[str, typer.Option(help="A YAML file, or a recipe such as quickstart or small-data.")],
    overrides: Overrides = None,
    output: Annotated[
        Path | None, typer.Option(help="The run's folder; by default runs/<config's name>.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the folder's checkpoint.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run in the folder.")] = False,
) -> None:
    """Train a model, or a confidence head for one."""
    from vmffl import training
    from vmffl.devices import reuse_freed_memory
    from vmffl.training.report import results_table

    all_overrides = list(overrides or [])
    if output is not None:
        all_overrides.append(f"output={output.absolute()}")
    with as_training_process() as is_first_process:
        settings = training.load_config(config, all_overrides)
        reuse_freed_memory()
        folder = training.train(settings, resume, overwrite)
    if not is_first_process:
        return
    header, rows = results_table(folder.records())
    if rows:
        print_table(header, rows)
    if settings.validation.best and folder.best.exists():
        print(f"best:   {folder.best}")
    print(f"model:  {folder.model}")
    print(f"report: {folder.report}")

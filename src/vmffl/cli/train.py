"""The `vmffl train` command."""

from pathlib import Path
from typing import Annotated

import typer

from vmffl.cli.launched import as_training_team
from vmffl.cli.options import print_table


def train(
    config: Annotated[
        str,
        typer.Option(
            metavar="FILE_OR_NAME",
            help="The config is a YAML file, or the name of a built-in recipe such as `quickstart`, "
            "`finetune` or `small-data`.",
        ),
    ],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="KEY=VALUE",
            help="Override a key of the config, as in `data.root=photos` or `optim.lr=0.05`.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Write the run to this folder. The default is the config's `output` key, or else "
            "`runs/NAME`, where `NAME` is the config's file name without its extension.",
        ),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Resume training from the checkpoint in the output folder.")
    ] = False,
    overwrite: Annotated[
        bool,
        typer.Option(
            "--overwrite",
            help="Replace the run in the output folder. Its models are kept as `previous-*.safetensors` "
            "until a run finishes.",
        ),
    ] = False,
) -> None:
    """Train or fine-tune a model.

    The config says what to do: train from scratch, fine-tune a model, distil a teacher model, or add a
    confidence head to a trained model. The output folder gets the model (`model.safetensors`), a checkpoint,
    the metrics and an HTML report.

    For multi-GPU or distributed training, start the command with `torchrun` or Slurm's `srun`.
    """
    from vmffl import training
    from vmffl.devices.hardware import reuse_freed_memory
    from vmffl.training.run_folder import results_table

    all_overrides = list(overrides or [])
    if output is not None:
        all_overrides.append(f"output={output.absolute()}")
    with as_training_team() as team:
        settings = training.load_config(config, all_overrides)
        reuse_freed_memory()
        folder = training.train(settings, resume, overwrite)
    if not team.is_first:
        return
    header, rows = results_table(folder.records())
    if rows:
        print_table(header, rows)
    if settings.validation.best and folder.best.exists():
        print(f"best:   {folder.best}")
    print(f"model:  {folder.model}")
    print(f"report: {folder.report}")

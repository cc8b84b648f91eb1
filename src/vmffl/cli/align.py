"""The `vmffl align` command."""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from vmffl.cli.launched import as_team
from vmffl.cli.options import Aligned, Device, Preprocessing, load_model


def align(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="SRC", help="This folder holds the images to align. Its subfolders are included."
        ),
    ],
    target: Annotated[
        Path,
        typer.Argument(
            metavar="DST",
            help="The crops and `manifest.csv` are written to this folder, which must not be inside `SRC`.",
        ),
    ],
    model: Annotated[
        Path | None,
        typer.Option(
            "--model",
            metavar="MODEL",
            help="Make the crops that this model takes as input. The model is `sface`, a `.safetensors` or "
            "`.onnx` file, or a training run's folder.",
        ),
    ] = None,
    face: Annotated[
        Literal["central", "largest", "confident"] | None,
        typer.Option(
            metavar="central|largest|confident",
            help="If an image shows several faces, use the most central one, the largest one, or the one "
            "that the detector is most confident of. The default is the model's setting, or `central` "
            "without `--model`.",
        ),
    ] = None,
    template: Annotated[
        Literal["112x96", "arcface"] | None,
        typer.Option(
            metavar="112x96|arcface",
            help="Align the landmarks to this template. `112x96`, the default, is 112 pixels high and 96 "
            "wide, and `arcface` is 112×112. This option cannot be used with `--model`.",
        ),
    ] = None,
    color: Annotated[
        Literal["grey", "gray", "rgb"] | None,
        typer.Option(
            metavar="grey|gray|rgb",
            help="Write the crops in this colour mode. The default is `grey`. This option cannot be used "
            "with `--model`.",
        ),
    ] = None,
    aligned: Aligned = None,
    device: Device = "auto",
    detector: Annotated[
        Literal["mtcnn", "yunet"] | None,
        typer.Option(
            metavar="mtcnn|yunet",
            help="Use this face detector. The default is the model's detector, or `mtcnn` without `--model`.",
        ),
    ] = None,
    preprocessing: Preprocessing = None,
) -> None:
    """Detect and align the faces in a folder of images.

    Each image gives one PNG crop, and `DST` gets the same subfolders as `SRC`. The file `manifest.csv` in
    `DST` records the status and the landmarks of every image.

    After an interruption, run the same command again to resume.
    """
    from vmffl.align import Aligner, CropSettings
    from vmffl.align.crop_folder import MANIFEST, align_folder, crop_block
    from vmffl.devices.hardware import reuse_freed_memory
    from vmffl.errors import InputError

    if model is None and preprocessing is not None:
        raise InputError("--preprocessing describes a model, so it needs --model")
    if model is not None and (template or color):
        raise InputError("--model sets the template and the colour. Omit --template and --color")
    reuse_freed_memory()
    defaults = CropSettings() if model is None else load_model(model, "cpu", preprocessing).card.model.crop
    flags = {"template": template, "color": color, "face": face, "detector": detector}
    settings = defaults.model_copy(update={key: value for key, value in flags.items() if value is not None})
    with as_team() as team:
        if not team.is_first:
            team.serve(partial(crop_block, Aligner(settings, team.device(device))))
            return
        counts = align_folder(source, target, settings, team.device(device), aligned, team)
    summary = ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
    print(f"{summary}: see {target / MANIFEST}")

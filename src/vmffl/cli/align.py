"""The `vmffl align` command."""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from vmffl.cli.launched import as_team
from vmffl.cli.shared import Aligned, Device, Preprocessing, load_model


def align(
    source: Annotated[Path, typer.Argument(metavar="SRC", help="A folder of photographs.")],
    target: Annotated[Path, typer.Argument(metavar="DST", help="Where the crops and manifest.csv go.")],
    model: Annotated[Path | None, typer.Option(help="Make the crops that this model takes.")] = None,
    face: Annotated[
        Literal["central", "largest", "confident"] | None,
        typer.Option(help="Which face of several. Without a model, the default is central."),
    ] = None,
    template: Annotated[
        Literal["112x96", "arcface"] | None,
        typer.Option(help="arcface is 112×112. Without a model, the default is 112x96."),
    ] = None,
    color: Annotated[
        Literal["grey", "rgb"] | None, typer.Option(help="Without a model, the default is grey.")
    ] = None,
    aligned: Aligned = None,
    device: Device = "auto",
    detector: Annotated[
        Literal["mtcnn", "yunet"] | None, typer.Option(help="Without a model, the default is mtcnn.")
    ] = None,
    preprocessing: Preprocessing = None,
) -> None:
    """Write an aligned crop of each photograph in a folder. Run it again to go on where it stopped."""
    from vmffl.align import Aligner, CropSettings
    from vmffl.align.crop_folder import MANIFEST, align_folder, crop_block
    from vmffl.devices import reuse_freed_memory
    from vmffl.errors import InputError

    if model is None and preprocessing is not None:
        raise InputError("--preprocessing describes a model, so it needs --model")
    if model is not None and (template or color):
        raise InputError("--model sets the template and the colour: leave out --template and --color")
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

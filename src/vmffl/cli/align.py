"""The `vmffl align` command."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from vmffl.cli.shared import Aligned, Device


def align(
    source: Annotated[Path, typer.Argument(metavar="SRC", help="A folder of photographs.")],
    target: Annotated[Path, typer.Argument(metavar="DST", help="Where the crops and manifest.csv go.")],
    face: Annotated[
        Literal["central", "largest", "confident"], typer.Option(help="Which face, of several.")
    ] = "central",
    template: Annotated[Literal["112x96", "arcface"], typer.Option(help="arcface is 112×112.")] = "112x96",
    color: Literal["grey", "rgb"] = "grey",
    aligned: Aligned = None,
    device: Device = "auto",
    detector: Literal["mtcnn", "yunet"] = "mtcnn",
) -> None:
    """Write an aligned crop of each photograph in a folder. Run it again to go on where it stopped."""
    from vmffl.align import CropSettings
    from vmffl.align.crop_folder import MANIFEST, align_folder
    from vmffl.devices import reuse_freed_memory

    reuse_freed_memory()
    settings = CropSettings(template=template, color=color, face=face, detector=detector)
    counts = align_folder(source, target, settings, device, aligned)
    summary = ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
    print(f"{summary}: see {target / MANIFEST}")

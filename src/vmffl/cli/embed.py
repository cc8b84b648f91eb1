"""The `vmffl embed` command."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from vmffl.cli.shared import Aligned, Detector, Device, Faces, Model, Precision, Preprocessing, load_model

logger = logging.getLogger(__name__)


def embed(
    source: Annotated[Path, typer.Argument(metavar="SRC", help="A folder of photographs, or one.")],
    model: Model,
    output: Annotated[Path, typer.Option(help="The .npz file to write.")],
    aligned: Aligned = None,
    preprocessing: Preprocessing = None,
    device: Device = "auto",
    detector: Detector = None,
    precision: Precision = None,
    face: Faces = None,
) -> None:
    """Embed every photograph in a folder. Those that cannot be used are listed beside the output."""
    from vmffl.model.bulk import embed_folder

    loaded = load_model(model, device, preprocessing, detector)
    loaded.use_precision(precision or "fp32")
    count, skipped, listing = embed_folder(loaded, source, output, aligned, face)
    if skipped:
        logger.warning(f"{skipped:,} photographs could not be used: see {listing}")
    print(f"{count:,} embeddings in {output}")

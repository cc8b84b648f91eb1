"""The `vmffl embed` command."""

import logging
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from vmffl.cli.launched import as_team
from vmffl.cli.shared import (
    Aligned,
    BatchSize,
    Detector,
    Device,
    Faces,
    Model,
    Precision,
    Preprocessing,
    load_model,
)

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
    batch_size: BatchSize = None,
) -> None:
    """Embed every photograph in a folder. Those that cannot be used are listed beside the output.

    After an interruption, run it again to go on where it stopped.
    """
    from vmffl.model.folder_embedding import embed_block, embed_folder

    with as_team() as team:
        loaded = load_model(model, team.device(device), preprocessing, detector, batch_size)
        loaded.use_precision(precision or "fp32")
        if not team.is_first:
            team.serve(partial(embed_block, loaded))
            return
        count, skipped, listing = embed_folder(loaded, source, output, aligned, face, team)
    if skipped:
        logger.warning(f"{skipped:,} photographs could not be used: see {listing}")
    print(f"{count:,} embeddings in {output}")

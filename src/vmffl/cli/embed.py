"""The `vmffl embed` command."""

import logging
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from vmffl.cli.launched import as_team
from vmffl.cli.options import (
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
    source: Annotated[
        Path,
        typer.Argument(
            metavar="SRC", help="This is a folder of images, including its subfolders, or a single image."
        ),
    ],
    model: Model,
    output: Annotated[Path, typer.Option(metavar="FILE", help="Write the embeddings to this `.npz` file.")],
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the file even if it was edited as a gallery.")
    ] = False,
    aligned: Aligned = None,
    preprocessing: Preprocessing = None,
    device: Device = "auto",
    detector: Detector = None,
    precision: Precision = None,
    face: Faces = None,
    batch_size: BatchSize = None,
) -> None:
    """Compute face embeddings for a folder of images.

    The output can be used as a gallery for `vmffl identify`, or as the `--embeddings` of other commands.
    Images that cannot be read or that show no face are skipped. For the output `NAME.npz`, they are listed in
    `NAME.skipped.csv`.

    If you run the command again, it embeds only the new and changed images, and drops the faces of deleted
    ones. That also resumes it after an interruption.
    """
    from vmffl.model.folders import embed_block, embed_folder

    with as_team() as team:
        loaded = load_model(model, team.device(device), preprocessing, detector, batch_size)
        loaded.use_precision(precision or "fp32")
        if not team.is_first:
            team.serve(partial(embed_block, loaded.snapshot()))
            return
        count, skipped, listing = embed_folder(
            loaded.snapshot(), source, output, aligned, face, team, overwrite
        )
    if skipped:
        logger.warning(f"{skipped:,} images could not be used: see {listing}")
    print(f"{count:,} embeddings in {output}")

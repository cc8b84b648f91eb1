"""The `vmffl download` command."""

from pathlib import Path
from typing import Annotated, Literal

import typer


def download(
    dataset: Annotated[
        Literal["lfw"],
        typer.Argument(metavar="DATASET", help="The only dataset is `lfw` (Labeled Faces in the Wild)."),
    ],
    folder: Annotated[
        Path,
        typer.Argument(
            metavar="DIR", help="The lists are saved in this folder, and the images in its subfolder `lfw`."
        ),
    ],
    mirror: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="Download from this base URL instead. It must serve the same files under the same names.",
        ),
    ] = None,
) -> None:
    """Download the LFW dataset and its lists of pairs.

    Every downloaded file is verified against its checksum. Files that are already complete are not downloaded
    again.
    """
    from vmffl.data.download import download_lfw

    photographs = download_lfw(folder, mirror)
    print(f"LFW is in {photographs}")

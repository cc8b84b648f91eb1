"""The `vmffl download` command."""

from pathlib import Path
from typing import Annotated, Literal

import typer


def download(
    dataset: Annotated[Literal["lfw"], typer.Argument()],
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    mirror: Annotated[
        str | None, typer.Option(help="A URL that serves the same files under their names.")
    ] = None,
) -> None:
    """Download LFW and its lists, and check them."""
    from vmffl.data.download import download_lfw

    photographs = download_lfw(folder, mirror)
    print(f"LFW is in {photographs}")

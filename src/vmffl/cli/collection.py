"""What `vmffl cluster` and `vmffl audit` share. Both take a folder and a model, or an embeddings file."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vmffl.cli.shared import Faces
from vmffl.errors import InputError

if TYPE_CHECKING:
    from vmffl.embeddings import Embeddings
    from vmffl.model import FaceModel

logger = logging.getLogger(__name__)

Model = Annotated[Path | None, typer.Option(help="With --embeddings, it gives only the threshold.")]
Stored = Annotated[Path | None, typer.Option(help="An .npz of names and embeddings, instead of a folder.")]
Threshold = Annotated[float | None, typer.Option(min=-1, max=1, help="A cosine, instead of the model's.")]
Root = Annotated[Path | None, typer.Option(help="With --embeddings, their images, for the report.")]
Report = Annotated[Path | None, typer.Option(help="Write an HTML report with the faces here.")]


def check_paths(
    source: Path | None,
    model: Path | None,
    embeddings: Path | None,
    root: Path | None,
    output: Path,
    report: Path | None,
    against: Path | None = None,
) -> Path:
    """Check a command's paths before any work is done, and return the one that its faces come from."""
    from vmffl.files import check_outputs, existing_folder

    inputs = [path for path in (source, embeddings) if path is not None]
    if len(inputs) != 1:
        raise InputError("give a folder with --model, or --embeddings")
    for path in source, against:
        if path is not None and model is None and not _is_embeddings_file(path):
            raise InputError(f"{path}: photographs need a --model")
    if root is not None:
        existing_folder(root)
    if report is not None and source is None and root is None:
        logger.warning("without --root, the report has names but no faces")
    check_outputs({".csv": output, ".html": report}, [model, embeddings, against])
    return inputs[0]


def read_faces(
    path: Path, model: "FaceModel | None", aligned: bool | None, face: Faces = None
) -> "Embeddings":
    """Embed a folder of images, or read an embeddings file."""
    from vmffl.embeddings import Embeddings
    from vmffl.model.bulk import embed_collection

    if model is not None and not _is_embeddings_file(path):
        return embed_collection(model, path, aligned, face)
    if face is not None:
        raise InputError("--face is for photographs: give it to `vmffl embed` when you make the embeddings")
    faces = Embeddings.load(path)
    if model is not None and not model.has_made(faces):
        raise InputError(f"{path}: these embeddings are not this model's")
    return faces


def _is_embeddings_file(path: Path) -> bool:
    return path.suffix.lower() == ".npz"

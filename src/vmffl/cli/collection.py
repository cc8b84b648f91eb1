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

Model = Annotated[
    Path | None,
    typer.Option(
        "--model",
        metavar="MODEL",
        help="The model embeds the images and gives the default threshold. It is `sface`, a `.safetensors` "
        "or `.onnx` file, or a training run's folder. It is optional if all inputs are embeddings "
        "files, but must then be the model that made them.",
    ),
]
Stored = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="Read the faces from this `.npz` embeddings file instead of a folder of images."
    ),
]
Threshold = Annotated[
    float | None,
    typer.Option(
        metavar="COSINE",
        min=-1,
        max=1,
        help="Faces count as one identity if their mean cosine similarity is at least this value. The "
        "default is the model's clustering threshold, which is stricter than its verification "
        "threshold.",
    ),
]
Root = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        help="With `--embeddings`, look for the images in this folder, so that the report can show the "
        "faces.",
    ),
]
Report = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write an HTML report that shows the faces to this file.")
]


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
        raise InputError("give exactly one input: a folder of images (with --model), or --embeddings")
    for path in source, against:
        if path is not None and model is None and not _is_embeddings_file(path):
            raise InputError(f"{path}: a model is needed to embed images. Give one with --model")
    if root is not None:
        existing_folder(root)
    if report is not None and source is None and root is None:
        logger.warning(
            "the report will list names but show no faces. Give the folder of the images with --root"
        )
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
        raise InputError(
            "--face applies only to images, not to an embeddings file. Give it to `vmffl embed` when you "
            "make the embeddings"
        )
    faces = Embeddings.load(path)
    if model is not None and not model.has_made(faces):
        raise InputError(
            f"{path}: these embeddings are not this model's. Use the model that made them, or embed the "
            "images again"
        )
    return faces


def _is_embeddings_file(path: Path) -> bool:
    return path.suffix.lower() == ".npz"

"""`vmffl embed`: any number of photographs, streamed into one embeddings file."""

import csv
import logging
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from tqdm import tqdm

from vmffl.align import Crop, Face, refuse_aligned_crops
from vmffl.data.sources import file_face
from vmffl.embeddings.file import write_embeddings
from vmffl.errors import InputError
from vmffl.files import check_outputs, replacing
from vmffl.images.folders import people_root, walk_images
from vmffl.images.people import person_in
from vmffl.lists import as_cell
from vmffl.model.face_model import FaceModel

logger = logging.getLogger(__name__)
_NAMED_ON_SCREEN = 10


def embed_folder(
    model: FaceModel, source: Path, output: Path, aligned: bool | None = None
) -> tuple[int, int, Path]:
    """Returns how many were embedded, how many were skipped, and the CSV file that lists the latter."""
    if output.suffix.lower() != ".npz":
        raise InputError(f"{output}: the name of an embeddings file must end in .npz")
    check_outputs({".npz": output}, [])
    faces = (
        iter([file_face(source.name, source, aligned)]) if source.is_file() else _faces_in(source, aligned)
    )
    first = list(islice(faces, 1000))
    if not first:
        raise InputError(f"{source}: no pictures in this folder")
    if aligned is None:
        refuse_aligned_crops(first, model.card.model.crop)

    listing, skipped = output.with_suffix(".skipped.csv"), 0
    with (
        replacing(listing) as partial,
        partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(["path", "status", "problem"])

        def skip(crop: Crop) -> None:
            nonlocal skipped
            skipped += 1
            writer.writerow([as_cell(crop.face.name), crop.status.value, crop.problem])
            if skipped <= _NAMED_ON_SCREEN:
                logger.warning(f"skipped {crop.face.name}: {crop.problem}")

        progress = tqdm(chain(first, faces), "Embedding", unit="photo", disable=None)
        count = write_embeddings(output, model.embed_faces(progress, skip), model.signature())
    if not skipped:
        listing.unlink()
    return count, skipped, listing


def _faces_in(folder: Path, aligned: bool | None) -> Iterator[Face]:
    wrappers = "".join(f"{part}/" for part in people_root(folder).relative_to(folder).parts)
    for name in walk_images(folder):
        person = person_in(name.removeprefix(wrappers)) if name.startswith(wrappers) else ""
        yield file_face(name, folder / name, aligned, person)

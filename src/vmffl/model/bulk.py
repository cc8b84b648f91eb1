"""Embedding a folder of any size: streamed into a file, or through the cache."""

import csv
import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import numpy as np
from tqdm import tqdm

from vmffl.align import Crop, Face, refuse_aligned_crops
from vmffl.align.description import Faces
from vmffl.data.crops import CachedCrops
from vmffl.data.sources import file_face
from vmffl.embeddings import Embeddings
from vmffl.embeddings.file import write_embeddings
from vmffl.errors import InputError
from vmffl.files import check_outputs, replacing
from vmffl.images.folders import people_root, walk_images
from vmffl.images.people import person_in
from vmffl.lists import as_cell
from vmffl.model.face_model import FaceModel
from vmffl.model.pictures import as_faces

logger = logging.getLogger(__name__)
_NAMED_ON_SCREEN = 10


def embed_folder(
    model: FaceModel, source: Path, output: Path, aligned: bool | None = None, face: Faces | None = None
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
        count = write_embeddings(output, model.embed_faces(progress, skip, face), model.signature())
    if not skipped:
        listing.unlink()
    return count, skipped, listing


def embed_collection(model: FaceModel, source: Path, aligned: bool | None, face: Faces | None) -> Embeddings:
    """The usable faces of a folder, with a warning of the others."""
    faces, settings = as_faces(source, aligned, model.card.model.crop), model.card.model.crop
    skipped: list[Crop] = []
    if face is None:
        crops = CachedCrops(faces, settings, str(model.device))
        whole = replace(
            model.embed_cached(crops), names=[f.name for f in faces], people=[f.person for f in faces]
        )
        parts, unusable = [whole.take(crops.usable)], [faces[row] for row in np.flatnonzero(~crops.usable)]
    else:
        parts = list(
            model.embed_faces(tqdm(faces, "Embedding", unit="photo", disable=None), skipped.append, face)
        )
        unusable = [crop.face for crop in skipped]
    if len(unusable) == len(faces):
        raise InputError(f"{source}: no usable face in any of {len(faces):,} pictures")
    if unusable:
        logger.warning(
            f"left out {len(unusable):,} pictures that show no face or cannot be read, such as "
            f"{unusable[0].name}"
        )
    return replace(Embeddings.join(parts) if len(parts) > 1 else parts[0], signature=model.signature())


def _faces_in(folder: Path, aligned: bool | None) -> Iterator[Face]:
    wrappers = "".join(f"{part}/" for part in people_root(folder).relative_to(folder).parts)
    for name in walk_images(folder):
        person = person_in(name.removeprefix(wrappers)) if name.startswith(wrappers) else ""
        yield file_face(name, folder / name, aligned, person)

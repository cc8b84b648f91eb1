"""Embedding a folder of any size: streamed into a file, or collected through the cache."""

import csv
import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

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
from vmffl.model.embedder import Embedder, collect
from vmffl.model.inputs import as_faces

logger = logging.getLogger(__name__)
_NAMED_ON_SCREEN = 10  # Further skipped images are named only in the CSV file.
_INSPECTED_FIRST = 1000  # Only these images are checked for being crops, so that work starts at once.


def embed_folder(
    model: Embedder, source: Path, output: Path, aligned: bool | None = None, face: Faces | None = None
) -> tuple[int, int, Path]:
    """Embed a folder or one image into an `.npz` file, in bounded memory.

    Return how many faces were embedded, how many images were skipped, and the CSV file that lists those.
    """
    if output.suffix.lower() != ".npz":
        raise InputError(f"{output}: the name of an embeddings file must end in .npz")
    check_outputs({".npz": output}, [])
    faces = _faces_in(source, aligned)
    first_faces = list(islice(faces, _INSPECTED_FIRST))
    if not first_faces:
        raise InputError(f"{source}: no images in this folder")
    if aligned is None:
        refuse_aligned_crops(first_faces, model.card.model.crop)

    skipped_file = output.with_suffix(".skipped.csv")
    with (
        replacing(skipped_file) as partial,
        partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        skipped = _SkippedImages(file)
        progress = tqdm(chain(first_faces, faces), "Embedding", unit="photo", disable=None)
        embedded = write_embeddings(output, model.embed_faces(progress, skipped.add, face), model.signature())
    if not skipped.count:
        skipped_file.unlink()
    return embedded, skipped.count, skipped_file


def embed_collection(model: Embedder, source: Path, aligned: bool | None, face: Faces | None) -> Embeddings:
    """Return the embeddings of a folder's usable faces, with one warning about the other images."""
    faces = as_faces(source, aligned, model.card.model.crop)
    unusable: list[Face] = []
    if face is None:
        crops = CachedCrops(faces, model.card.model.crop, str(model.device))
        every_image = replace(
            model.embed_cached(crops),
            names=[image.name for image in faces],
            people=[image.person for image in faces],
            cropping=model.cropping_of(faces[0]),
        )
        batches = [every_image.take(crops.usable)]
        unusable = [faces[row] for row in np.flatnonzero(~crops.usable)]
    else:  # The cache holds one crop of each image, chosen as the model chooses.
        progress = tqdm(faces, "Embedding", unit="photo", disable=None)
        batches = list(model.embed_faces(progress, lambda crop: unusable.append(crop.face), face))
    if len(unusable) == len(faces):
        raise InputError(f"{source}: no usable face in any of {len(faces):,} images")
    if unusable:
        logger.warning(
            f"left out {len(unusable):,} images that show no face or cannot be read, such as "
            f"{unusable[0].name}"
        )
    return collect(batches, model)


class _SkippedImages:
    """Lists the images that could not be used in a CSV file."""

    def __init__(self, file: TextIO) -> None:
        self.count = 0
        self._writer = csv.writer(file)
        self._writer.writerow(["path", "status", "problem"])

    def add(self, crop: Crop) -> None:
        self.count += 1
        self._writer.writerow([as_cell(crop.face.name), crop.status.value, crop.problem])
        if self.count <= _NAMED_ON_SCREEN:
            logger.warning(f"skipped {crop.face.name}: {crop.problem}")


def _faces_in(source: Path, aligned: bool | None) -> Iterator[Face]:
    if source.is_file():
        yield file_face(source.name, source, aligned)
        return
    wrappers = "".join(f"{folder}/" for folder in people_root(source).relative_to(source).parts)
    for name in walk_images(source):
        identity = person_in(name.removeprefix(wrappers)) if name.startswith(wrappers) else ""
        yield file_face(name, source / name, aligned, identity)

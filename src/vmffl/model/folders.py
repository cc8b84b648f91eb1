"""Embedding a whole folder: into a file of any size, block by block, or into memory through the cache."""

import csv
import hashlib
import json
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock, Timeout
from tqdm import tqdm

from vmffl.align import Crop, Face, refuse_aligned_crops
from vmffl.align.aligner import CropKey
from vmffl.align.faces import Faces
from vmffl.data.crops import CachedCrops
from vmffl.data.sources import file_face
from vmffl.devices.processes import ALONE, Team, in_blocks
from vmffl.embeddings import Embeddings
from vmffl.embeddings.embeddings import write_embeddings
from vmffl.errors import InputError
from vmffl.files.cache import forget_deleted
from vmffl.files.lists import as_cell
from vmffl.files.writing import check_outputs, replacing, write_text
from vmffl.images.folders import people_root, walk_images
from vmffl.images.identities import person_in
from vmffl.model.embedder import Embedder, as_faces
from vmffl.model.face_model import FaceModel

logger = logging.getLogger(__name__)
_NAMED_ON_SCREEN = 10  # Further skipped images are named only in the CSV file.
_INSPECTED_FIRST = 1000  # Only these images are checked for being crops, so that work starts at once.
_LOCK = ".lock"
# Only files with such names are ever removed. The second kind is left by a process that was killed.
_OWN_FILE = re.compile(r"([0-9a-f]{64}|\.[0-9a-f]+\.partial)\.(npz|json)")

SkippedRow = list[str]  # An image's name, its status and its problem.


def embed_collection(model: FaceModel, source: Path, aligned: bool | None, face: Faces | None) -> Embeddings:
    """Return the embeddings of a folder's usable faces, with one warning about the other images."""
    now = model.snapshot()
    faces = as_faces(source, aligned, now.card.model.crop)
    unusable: list[Face] = []
    if face is None:
        crops = CachedCrops(faces, now.card.model.crop, str(model.device))
        every_image = replace(
            now.cached(crops),
            names=[image.name for image in faces],
            people=[image.person for image in faces],
            cropping=now.cropping(faces[0]),
            signature=now.signature,
            teacher_signature=now.teacher_signature,
        )
        batches = [every_image.take(crops.usable)]
        unusable = [faces[row] for row in np.flatnonzero(~crops.usable)]
    else:  # The cache holds one crop of each image, chosen as the model chooses.
        progress = tqdm(faces, "Embedding", unit="image", disable=None)
        batches = list(model.embed_faces(progress, lambda crop: unusable.append(crop.face), face))
    if len(unusable) == len(faces):
        raise InputError(f"{source}: no usable face in any of the {len(faces):,} images")
    if unusable:
        logger.warning(
            f"left out {len(unusable):,} images that show no face or cannot be read, such as "
            f"{unusable[0].name}"
        )
    return batches[0] if len(batches) == 1 else Embeddings.join(batches)  # Joining would copy a lone batch.


class Block(NamedTuple):
    """A block of images for one process. The key changes whenever they or the settings do."""

    key: str
    images: list[Face]
    choice: Faces | None


class EmbeddedBlock(NamedTuple):
    """A block's embeddings, if it has any, and its crops without their pixels."""

    key: str
    image_count: int
    faces: Embeddings | None
    crops: list[Crop]


class FinishedBlocks:
    """A folder with two files for each block of images: its embeddings, and the images that it skipped."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @classmethod
    @contextmanager
    def beside(cls, output: Path) -> Iterator["FinishedBlocks"]:
        """Lock this output's folder against other jobs. It is removed afterwards if it is empty."""
        folder = output.with_name(f"{output.name}.unfinished")
        folder.mkdir(0o700, parents=True, exist_ok=True)  # The output itself may be private.
        lock = FileLock(folder / _LOCK, timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"{output}: another `vmffl embed` is writing this file") from None
        try:
            yield cls(folder)
        finally:
            lock.release()
            with suppress(OSError):
                (folder / _LOCK).unlink(missing_ok=True)
                folder.rmdir()

    def has(self, key: str) -> bool:
        """Return whether the block is stored and undamaged."""
        try:
            if self.has_faces(key):
                self.faces(key)
        except (OSError, ValueError):
            return False
        return True

    def put(self, key: str, faces: Embeddings | None, skipped: list[SkippedRow]) -> None:
        """Store a block. `faces` is None if all its images were skipped."""
        if faces is not None:
            faces.save(self._folder / f"{key}.npz")
        # This file is written last, and so marks the block as finished.
        write_text(self._folder / f"{key}.json", json.dumps({"has_faces": bool(faces), "skipped": skipped}))

    def has_faces(self, key: str) -> bool:
        """Return whether any of a block's images could be used."""
        return self._notes(key)["has_faces"]

    def faces(self, key: str) -> Embeddings:
        """Return the embeddings of a block that has faces."""
        return Embeddings.load(self._folder / f"{key}.npz")

    def skipped(self, key: str) -> list[SkippedRow]:
        """Return a block's images that could not be used."""
        return self._notes(key)["skipped"]

    def clear(self) -> None:
        """Remove every block, including those of an earlier job with other settings."""
        for path in self._folder.iterdir():
            if _OWN_FILE.fullmatch(path.name):
                path.unlink()

    def _notes(self, key: str) -> dict:
        return json.loads((self._folder / f"{key}.json").read_bytes())


def embed_block(model: Embedder, block: Block) -> EmbeddedBlock:
    """Embed one block. Every process of a team runs this, but only the first logs warnings about crops."""
    crops = []

    def usable_crops() -> Iterator[Crop]:
        """Crops are made as they are needed, so that a GPU can embed one batch while the next is cropped."""
        for crop in model.aligner.crops(block.images, block.choice):
            crops.append(replace(crop, pixels=None))
            if not crop.problem:
                yield crop

    batches = list(model.stream(usable_crops(), block.choice))
    return EmbeddedBlock(block.key, len(block.images), Embeddings.join(batches) if batches else None, crops)


def embed_folder(
    model: Embedder,
    source: Path,
    output: Path,
    aligned: bool | None = None,
    face: Faces | None = None,
    team: Team = ALONE,
) -> tuple[int, int, Path]:
    """Embed a folder or one image into an `.npz` file, in bounded memory. An interrupted call is resumed.

    Return how many faces were embedded, how many images were skipped, and the CSV file that lists those.
    """
    if output.suffix.lower() != ".npz":
        raise InputError(f"{output}: the name of an embeddings file must end in .npz")
    check_outputs({".npz": output}, [])
    forget_deleted(source)
    blocks = _blocks_in(source, model, aligned, face)
    skipped_file = output.with_suffix(".skipped.csv")
    with FinishedBlocks.beside(output) as finished:
        keys = _embed_missing(model, blocks, finished, face, team)
        keys_with_faces = list(filter(finished.has_faces, keys))
        if not keys_with_faces:
            finished.clear()
            raise InputError(f"{output} was not written: no image could be used")
        embedded = write_embeddings(
            output,
            map(finished.faces, keys_with_faces),
            model.signature,
            teacher_signature=model.teacher_signature,
        )
        skipped = _write_skipped(skipped_file, chain.from_iterable(map(finished.skipped, keys)))
        finished.clear()
    return embedded, skipped, skipped_file


def _blocks_in(source: Path, model: Embedder, aligned: bool | None, face: Faces | None) -> Iterator[Block]:
    """Check the source, and return its images in blocks. They are listed only as they are needed."""
    images = _images_in(source, aligned)
    first_images = list(islice(images, _INSPECTED_FIRST))
    if not first_images:
        raise InputError(f"{source}: no images in this folder")
    if aligned is None:
        refuse_aligned_crops(first_images, model.card.model.crop)
    crop_key = CropKey.of(model.card.model.crop, detects=not aligned)
    # A block also holds what the model card adds to the network's results, such as κ.
    job = f"{crop_key}:{model.key}:{model.card.without_program()}:{face}"
    blocks = in_blocks(chain(first_images, images), model.network.block_size)
    return (Block(_key_of(job, block), block, face) for block in blocks)


def _images_in(source: Path, aligned: bool | None) -> Iterator[Face]:
    if source.is_file():
        yield file_face(source.name, source, aligned)
        return
    wrappers = "".join(f"{folder}/" for folder in people_root(source).relative_to(source).parts)
    for name in walk_images(source):
        identity = person_in(name.removeprefix(wrappers)) if name.startswith(wrappers) else ""
        yield file_face(name, source / name, aligned, identity)


def _key_of(job: str, images: list[Face]) -> str:
    digest = hashlib.sha256(job.encode(errors="backslashreplace"))
    for image in images:
        try:
            stamp = image.stamp()
        except OSError:  # The image is reported as unreadable when its turn comes.
            stamp = ""
        digest.update(f"{image.name}:{image.person}:{stamp}\n".encode(errors="backslashreplace"))
    return digest.hexdigest()


def _embed_missing(
    model: Embedder, blocks: Iterator[Block], finished: FinishedBlocks, face: Faces | None, team: Team
) -> list[str]:
    """Embed and store the blocks that are not finished yet, and return the keys of all blocks in order."""
    keys = []
    kept_images = 0

    def missing_blocks() -> Iterator[Block]:
        nonlocal kept_images
        for block in blocks:
            keys.append(block.key)
            if finished.has(block.key):
                kept_images += len(block.images)
                progress.update(len(block.images))
            else:
                yield block

    def stored_crops() -> Iterator[Crop]:
        for result in team.map(lambda block: embed_block(model, block), missing_blocks()):
            skipped = [
                [crop.face.name, crop.status.value, crop.problem] for crop in result.crops if crop.problem
            ]
            finished.put(result.key, result.faces, skipped)
            progress.update(result.image_count)
            yield from result.crops

    with tqdm(desc="Embedding", unit="image", disable=None) as progress:
        unusable = (crop for crop in model.aligner.noted(stored_crops(), face) if crop.problem)
        for number, crop in enumerate(unusable):
            if number < _NAMED_ON_SCREEN:
                logger.warning(f"skipped {crop.face.name}: {crop.problem}")
    if kept_images:
        logger.info(f"Resumed an interrupted job: {kept_images:,} images had been embedded already")
    return keys


def _write_skipped(path: Path, rows: Iterable[SkippedRow]) -> int:
    """List the images that could not be used, and return their number. Without any, there is no file."""
    count = 0
    with (
        replacing(path) as partial,
        partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(["path", "status", "problem"])
        for name, status, problem in rows:
            writer.writerow([as_cell(name), status, problem])
            count += 1
    if not count:
        path.unlink()
    return count

"""The work of `vmffl embed`: a folder of any size becomes one file, block by block."""

import csv
import hashlib
import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from vmffl.align import Crop, Face, refuse_aligned_crops
from vmffl.align.aligner import detector_checksum
from vmffl.align.faces import Faces
from vmffl.data.sources import file_face
from vmffl.devices.processes import ALONE, Team, in_blocks
from vmffl.embeddings import Embeddings
from vmffl.embeddings.embeddings import write_embeddings
from vmffl.errors import InputError
from vmffl.files.lists import as_cell
from vmffl.files.writing import check_outputs, replacing
from vmffl.images.folders import people_root, walk_images
from vmffl.images.identities import person_in
from vmffl.model.embedder import Embedder, collect
from vmffl.model.unfinished import FinishedBlocks, SkippedRow

logger = logging.getLogger(__name__)
_NAMED_ON_SCREEN = 10  # Further skipped images are named only in the CSV file.
_INSPECTED_FIRST = 1000  # Only these images are checked for being crops, so that work starts at once.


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


def embed_block(model: Embedder, block: Block) -> EmbeddedBlock:
    """Embed one block. Every process of a team runs this, but only the first logs warnings about crops."""
    crops = []

    def recorded(new_crops: Iterator[Crop]) -> Iterator[Crop]:
        """Crops are made as they are needed, so that a GPU can embed one batch while the next is cropped."""
        for crop in new_crops:
            crops.append(replace(crop, pixels=None))
            yield crop

    new_crops = recorded(model.aligner.crops(block.images, block.choice))
    batches = list(model.embed_new_crops(new_crops, model.cropping_of(block.images[0], block.choice)))
    return EmbeddedBlock(block.key, len(block.images), collect(batches, model) if batches else None, crops)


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
            model.signature(),
            teacher_signature=model.teacher_signature(),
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
    detector = None if aligned else detector_checksum(model.card.model.crop)
    settings = f"{model.card.without_program()}:{model.dtype}:{detector}:{face}"
    blocks = in_blocks(chain(first_images, images), model.block_size)
    return (Block(_key_of(settings, block), block, face) for block in blocks)


def _images_in(source: Path, aligned: bool | None) -> Iterator[Face]:
    if source.is_file():
        yield file_face(source.name, source, aligned)
        return
    wrappers = "".join(f"{folder}/" for folder in people_root(source).relative_to(source).parts)
    for name in walk_images(source):
        identity = person_in(name.removeprefix(wrappers)) if name.startswith(wrappers) else ""
        yield file_face(name, source / name, aligned, identity)


def _key_of(settings: str, images: list[Face]) -> str:
    digest = hashlib.sha256(settings.encode(errors="backslashreplace"))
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
            if finished.has(block.key, model):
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

"""Embedding a whole folder: into a file of any size, block by block, or into memory through the cache."""

import hashlib
import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from itertools import chain, compress, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from vmffl.align import Crop, Face, Status, refuse_aligned_crops
from vmffl.align.aligner import NO_FACE_FOUND, CropKey
from vmffl.align.faces import Faces
from vmffl.data.crops import CachedCrops
from vmffl.data.sources import file_face
from vmffl.devices.processes import ALONE, Team, in_blocks
from vmffl.embeddings import Embeddings
from vmffl.embeddings.embeddings import (
    about_to_be_replaced,
    as_text,
    refuse_to_drop,
    replace_unchecked,
    with_current_kappa,
)
from vmffl.embeddings.finished_work import UNKNOWN, BlockNotes, EarlierOutput, FinishedBlocks
from vmffl.embeddings.npz import BY_EMBED, BY_GALLERY, check_name, lock_of, write_embeddings
from vmffl.errors import InputError, setting
from vmffl.files.cache import forget_deleted, keys_of
from vmffl.files.tables import write_csv
from vmffl.files.writing import check_outputs
from vmffl.images.folders import people_root, walk_images
from vmffl.images.identities import file_stem, person_in, refuse_splits
from vmffl.model.embedder import Embedder, as_faces
from vmffl.model.face_model import FaceModel

logger = logging.getLogger(__name__)
_NAMED_ON_SCREEN = 10  # Further skipped images are named only in the CSV file.
_INSPECTED_FIRST = 1000  # Only these images are checked for being crops, so that work starts at once.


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
            calibration=now.card.calibration,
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
    """Some images for one process to embed. The key changes whenever they or the settings do."""

    key: str
    images: list[Face]
    choice: Faces | None


class EmbeddedBlock(NamedTuple):
    """A block's embeddings, if it has any, its notes, and its crops without their pixels."""

    key: str
    faces: Embeddings | None
    notes: BlockNotes
    crops: list[Crop]


class _Part(NamedTuple):
    """Some consecutive images of the folder, and where their faces are."""

    image_keys: np.ndarray
    earlier_counts: np.ndarray  # Of each image's faces in the earlier output, or `UNKNOWN`.
    faceless: dict[int, str]  # The names of the images in which that found no face, by their positions.
    block: str | None  # The key of the block with the other images, if there are any.


def embed_block(model: Embedder, block: Block) -> EmbeddedBlock:
    """Embed one block. Every process of a team runs this, but only the first logs warnings about crops."""
    faces, crops = model.collect(model.aligner.crops(block.images, block.choice), block.choice)
    face_counts = dict.fromkeys((image.name for image in block.images), 0)
    for crop in crops:
        if crop.status == Status.UNREADABLE:
            face_counts[crop.face.name] = UNKNOWN  # It may be readable next time.
        elif not crop.problem:
            face_counts[crop.face.name] += 1
    skipped = [[crop.face.name, crop.status.value, crop.problem] for crop in crops if crop.problem]
    return EmbeddedBlock(block.key, faces, BlockNotes(list(face_counts.values()), skipped), crops)


def embed_folder(
    model: Embedder,
    source: Path,
    output: Path,
    aligned: bool | None = None,
    face: Faces | None = None,
    team: Team = ALONE,
    overwrite: bool = False,
) -> tuple[int, int, Path]:
    """Embed a folder or one image into an `.npz` file, in bounded memory.

    Nothing is computed that the file already holds, or that an interrupted call has finished. Return how many
    faces the file has, how many images were skipped, and the CSV file that lists those.
    """
    check_name(output)
    check_outputs({".npz": output}, [])
    images = _images_in(source, aligned)
    first_images = list(islice(images, _INSPECTED_FIRST))
    if not first_images:
        raise InputError(f"{source}: no images in this folder")
    if aligned is None:
        refuse_aligned_crops(first_images, model.card.model.crop)
    if source.is_dir():
        named = ((image.name, image.person) for image in _images_in(source, aligned))
        refuse_splits(source, (folder.name for folder in people_root(source).iterdir()), named)
    if not overwrite:
        _refuse_edited(output, source)
    forget_deleted(source)

    skipped_file = output.with_suffix(".skipped.csv")
    with FinishedBlocks.beside(output) as finished, ExitStack() as files:
        earlier = EarlierOutput(output, files)
        parts = _embed_missing(model, chain(first_images, images), aligned, face, earlier, finished, team)
        face_counts = np.concatenate([_face_counts(part, finished) for part in parts])
        if face_counts.max() <= 0:
            finished.clear()
            raise InputError(f"{output} was not written: no image could be used")
        of_model = {
            "signature": model.signature,
            "teacher_signature": model.teacher_signature,
            "cropping": model.cropping(first_images[0], face),
        }

        def batches() -> Iterator[Embeddings]:
            for part in parts:
                if faces := _faces_of(part, model, earlier, finished):
                    yield replace_unchecked(faces, **of_model)
            files.close()  # Some systems cannot replace a file that is open.

        extras = {
            "writer": np.array(BY_EMBED),
            "image_keys": np.concatenate([part.image_keys for part in parts]),
            "face_counts": face_counts,
        }
        # A new file needs no lock file beside it.
        with lock_of(output) if output.exists() else nullcontext():
            if not overwrite:  # The file may have been edited in the meantime.
                _refuse_edited(output, source)
            embedded = write_embeddings(output, batches(), extras)
        skipped = int((face_counts <= 0).sum())
        if skipped:
            rows = (row for part in parts for row in _skipped(part, finished))
            write_csv(skipped_file, ["path", "status", "problem"], rows)
        else:
            skipped_file.unlink(missing_ok=True)
        finished.clear()
    return embedded, skipped, skipped_file


def _refuse_edited(output: Path, source: Path) -> None:
    """Refuse to replace a file that holds anything which embedding the folder would not restore."""
    stored = about_to_be_replaced(output)
    if stored is None or stored.writer == BY_EMBED:
        return
    if stored.writer == BY_GALLERY:
        raise InputError(
            f"{output} was not written: it has been edited as a gallery, and those edits would be lost. Use "
            f"`vmffl gallery add`, choose another file, or pass {setting('overwrite', True)}"
        )
    in_folder = {as_text(image.person or file_stem(image.name)) for image in _images_in(source, None)}
    in_file = zip(stored.faces.whose(), stored.faces.names, strict=True)
    refuse_to_drop(output, {identity or file_stem(name) for identity, name in in_file} - in_folder)


def _images_in(source: Path, aligned: bool | None) -> Iterator[Face]:
    if source.is_file():
        yield file_face(source.name, source, aligned)
        return
    wrappers = "".join(f"{folder}/" for folder in people_root(source).relative_to(source).parts)
    for name in walk_images(source):
        identity = person_in(name.removeprefix(wrappers)) if name.startswith(wrappers) else ""
        yield file_face(name, source / name, aligned, identity)


def _embed_missing(
    model: Embedder,
    images: Iterable[Face],
    aligned: bool | None,
    face: Faces | None,
    earlier: EarlierOutput,
    finished: FinishedBlocks,
    team: Team,
) -> list[_Part]:
    """Embed and store the images that neither `earlier` nor `finished` has, and return all in their order."""
    crop_key = CropKey.of(model.card.model.crop, detects=not aligned)
    job = f"{crop_key}:{model.key}:{model.card.has_head}:{face}"
    parts = []
    kept_images = 0

    def missing_blocks() -> Iterator[Block]:
        nonlocal kept_images
        for group in in_blocks(images, model.network.block_size):
            keys = keys_of(f"{job}:{image.name}:{image.person}:{_stamp_of(image)}" for image in group)
            counts = earlier.face_counts(keys)
            missing = list(compress(group, counts == UNKNOWN))
            key = hashlib.sha256(keys[counts == UNKNOWN].tobytes()).hexdigest() if missing else None
            faceless = {place: group[place].name for place in np.flatnonzero(counts == 0).tolist()}
            parts.append(_Part(keys, counts, faceless, key))
            is_finished = key is None or finished.has(key)
            kept = len(group) if is_finished else len(group) - len(missing)
            kept_images += kept
            progress.update(kept)
            if key is not None and not is_finished:
                yield Block(key, missing, face)

    def stored_crops() -> Iterator[Crop]:
        for result in team.map(lambda block: embed_block(model, block), missing_blocks()):
            finished.put(result.key, result.faces, result.notes)
            progress.update(len(result.notes.face_counts))
            yield from result.crops

    with tqdm(desc="Embedding", unit="image", disable=None) as progress:
        unusable = (crop for crop in model.aligner.noted(stored_crops(), face) if crop.problem)
        for number, crop in enumerate(unusable):
            if number < _NAMED_ON_SCREEN:
                logger.warning(f"skipped {crop.face.name}: {crop.problem}")
    if kept_images:
        logger.info(f"{kept_images:,} images had been embedded already")
    return parts


def _stamp_of(image: Face) -> str:
    try:
        return image.stamp()
    except OSError:  # The image is reported as unreadable when its turn comes.
        return ""


def _face_counts(part: _Part, finished: FinishedBlocks) -> np.ndarray:
    counts = part.earlier_counts.astype(np.int32)
    if part.block is not None:
        counts[counts == UNKNOWN] = finished.notes(part.block).face_counts
    return counts


def _faces_of(
    part: _Part, model: Embedder, earlier: EarlierOutput, finished: FinishedBlocks
) -> Embeddings | None:
    """Return a part's earlier and new faces in the order of their images, with the model's present κ."""
    sources = []
    if part.earlier_counts.max() > 0:
        sources.append(earlier.faces(part.image_keys[part.earlier_counts > 0]))
    if part.block is not None and (new := finished.faces(part.block)) is not None:
        sources.append(replace_unchecked(new, signature=None, calibration=None))
    if not sources:
        return None
    # The keys show that any κ from a head is this model's, so the faces need no record of that.
    faces = Embeddings.join(with_current_kappa(source, model.card.calibration) for source in sources)
    # The joined faces are the output's rows sorted by `is_new`, and the outer `argsort` undoes that.
    is_new = np.repeat(part.earlier_counts == UNKNOWN, _face_counts(part, finished).clip(min=0))
    return faces.take(np.argsort(np.argsort(is_new, kind="stable")))


def _skipped(part: _Part, finished: FinishedBlocks) -> list[list[str]]:
    """Return the name, the status and the problem of each of a part's images that has no face."""
    rows = {place: [name, Status.NO_FACE.value, NO_FACE_FOUND] for place, name in part.faceless.items()}
    if part.block is not None:
        places = np.flatnonzero((part.earlier_counts == UNKNOWN) & (_face_counts(part, finished) <= 0))
        rows.update(zip(places.tolist(), finished.notes(part.block).skipped, strict=True))
    return [rows[place] for place in sorted(rows)]

"""Embedding a whole folder into memory, through the cache."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
from tqdm import tqdm

from vmffl.align import Face
from vmffl.align.faces import Faces
from vmffl.data.crops import CachedCrops
from vmffl.embeddings import Embeddings
from vmffl.errors import InputError
from vmffl.model.embedder import Embedder, collect
from vmffl.model.folder_embedding import embed_folder as embed_folder  # Released programs import it here.
from vmffl.model.inputs import as_faces

logger = logging.getLogger(__name__)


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
        progress = tqdm(faces, "Embedding", unit="image", disable=None)
        batches = list(model.embed_faces(progress, lambda crop: unusable.append(crop.face), face))
    if len(unusable) == len(faces):
        raise InputError(f"{source}: no usable face in any of the {len(faces):,} images")
    if unusable:
        logger.warning(
            f"left out {len(unusable):,} images that show no face or cannot be read, such as "
            f"{unusable[0].name}"
        )
    return collect(batches, model)

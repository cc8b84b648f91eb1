"""The images that a caller gives in Python, as faces to crop."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from vmffl.align import CropSettings, Face, ImageSource, Status, refuse_aligned_crops
from vmffl.errors import InputError
from vmffl.files.reading import existing_file
from vmffl.images.folders import list_images
from vmffl.images.identities import people_of
from vmffl.images.reading import as_source

ImageInput = str | os.PathLike[str] | ImageSource
Images = ImageInput | Iterable[ImageInput]


def as_faces(images: Images, aligned: bool | None, crop: CropSettings) -> list[Face]:
    """Return a face for each image, with the identity that its folder gives it."""
    if _is_one_item(images):
        named = list(_named_images([images]))
        paths = [name for name, _ in named]  # A single folder is the root of its identities.
    else:
        named = list(_named_images(images))  # type: ignore[arg-type]
        paths = [_whole_path(name, source) for name, source in named]
    if not named:
        raise InputError("no images were given")
    status = Status.ALIGNED if aligned else None
    faces = [
        Face(name, source, aligned_as=status, person=identity)
        for (name, source), identity in zip(named, people_of(paths), strict=True)
    ]
    if aligned is None:
        refuse_aligned_crops(faces, crop)
    return faces


def _is_one_item(images: Images) -> bool:
    """Return whether this is one image or one folder, rather than a collection of them."""
    if isinstance(images, np.ndarray | torch.Tensor):
        return images.ndim != 4
    return isinstance(images, str | os.PathLike | bytes | Image.Image) or hasattr(images, "read")


def _named_images(items: Iterable[object]) -> Iterator[tuple[str, ImageSource]]:
    for number, item in enumerate(items):
        source = as_source(item, f"picture {number}")
        if not isinstance(source, Path):
            yield f"picture {number}", source
        elif os.path.isdir(source):  # noqa: PTH112 - a Path raises an error for a name that is too long
            for name in list_images(source):
                yield name, source / name
        else:
            yield source.as_posix(), existing_file(source)


def _whole_path(name: str, source: ImageSource) -> str:
    # Links are not resolved, because a link belongs to the folder that it is in.
    return os.path.abspath(source) if isinstance(source, Path) else name  # noqa: PTH100

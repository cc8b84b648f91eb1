"""The pictures that a caller gives in Python, as faces to crop."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from vmffl.align import CropSettings, Face, ImageSource, Status, refuse_aligned_crops
from vmffl.errors import InputError
from vmffl.files import existing_file
from vmffl.images.folders import list_images
from vmffl.images.people import people_of
from vmffl.images.reading import as_source

Picture = str | os.PathLike[str] | ImageSource
Pictures = Picture | Iterable[Picture]


def as_faces(pictures: Pictures, aligned: bool | None, crop: CropSettings) -> list[Face]:
    is_array = isinstance(pictures, np.ndarray | torch.Tensor) and pictures.ndim != 4
    is_one = (
        is_array or isinstance(pictures, str | os.PathLike | bytes | Image.Image) or hasattr(pictures, "read")
    )
    named: list[tuple[str, ImageSource]] = []
    for number, picture in enumerate([pictures] if is_one else pictures):  # type: ignore[arg-type]
        source = as_source(picture, f"picture {number}")
        if not isinstance(source, Path):
            named.append((f"picture {number}", source))
        elif source.is_dir():
            named += [(name, source / name) for name in list_images(source)]
        else:
            named.append((source.as_posix(), existing_file(source)))
    if not named:
        raise InputError("no pictures were given")
    # One folder is the root of its people. Among several things, the whole paths tell them apart.
    paths = [name if is_one else _whole_path(name, source) for name, source in named]
    status = Status.ALIGNED if aligned else None
    faces = [
        Face(name, source, aligned_as=status, person=person)
        for (name, source), person in zip(named, people_of(paths), strict=True)
    ]
    if aligned is None:
        refuse_aligned_crops(faces, crop)
    return faces


def _whole_path(name: str, source: ImageSource) -> str:
    # Not resolved: a link counts for the folder that it is in.
    return os.path.abspath(source) if isinstance(source, Path) else name  # noqa: PTH100

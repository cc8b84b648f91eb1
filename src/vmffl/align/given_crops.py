"""Checks of images that may be aligned crops already. Each check reads only a sample of the images."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from vmffl.align.description import CropSettings, Face
from vmffl.align.warp import GEOMETRY_OF_SIZE
from vmffl.errors import InputError
from vmffl.images.reading import UnusableImage, image_size, read_image

SAMPLE_SIZE = 16
"""The maximum number of images that a check reads."""


def refuse_aligned_crops(faces: Sequence[Face], settings: CropSettings | None = None) -> None:
    """Raise an error if images that are not marked as aligned appear to be aligned crops.

    Aligning a crop a second time would change it. So if the images have the size of a crop, the user has to
    say whether they are crops.

    Args:
        faces: The faces to check. The sizes of at most 16, evenly spaced, are read. Faces with `aligned_as`
            and unreadable files are ignored.
        settings: The crop settings that will be used. With the template `resize`, nothing is checked. With
            None, the check is always made.

    Raises:
        InputError: If every image in the sample is 112×96 or 112×112.
    """
    if settings is not None and not settings.has_faces:
        return
    sizes = set()
    for face in _sample(faces):
        if face.aligned_as is None and face.source is not None:
            with suppress(UnusableImage):
                sizes.add(image_size(face.source))
    if sizes and sizes.issubset(GEOMETRY_OF_SIZE):
        height, width = sizes.pop()
        raise InputError(
            f"{faces[0].name}: these images are {height}×{width}, the size of aligned crops. Pass --aligned "
            "if they are crops, or --no-aligned to align them. In a config or in Python, set `aligned`."
        )


def mismatch_warning(faces: Sequence[Face], settings: CropSettings) -> str | None:
    """Return a warning if aligned crops lack the width or the colour that `settings` ask for.

    Wider crops and colour crops need no warning, because the wanted crop can be made from them.
    """
    if not settings.has_faces:
        return None
    crops = list(_aligned_crops(faces))
    if not crops:
        return None
    face, narrowest = min(crops, key=lambda crop: crop[1].shape[1])
    height, width = narrowest.shape[:2]
    wanted_height, wanted_width, _ = settings.shape
    # A set of colour crops may include a few grey images.
    is_grey = all(_is_grey(pixels) for _, pixels in crops)
    lacks_colour = is_grey and settings.color == "rgb"
    if width >= wanted_width and not lacks_colour:
        return None
    colour = "grey" if is_grey else "colour"
    wanted_colour = "grey" if settings.color == "grey" else "colour"
    return (
        f"{face.place}: the aligned crops are {height}×{width} {colour}, but the model takes "
        f"{wanted_height}×{wanted_width} {wanted_colour} crops. They may have been made for another model, "
        "which lowers accuracy. Use the original images, or align those with `vmffl align --model`."
    )


def _sample(faces: Sequence[Face]) -> Iterator[Face]:
    """Yield evenly spaced faces. A damaged record is skipped here, and reported when it is used."""
    stride = len(faces) // SAMPLE_SIZE + 1
    for index in range(0, len(faces), stride):
        try:
            face = faces[index]
        except InputError:
            continue
        yield face


def _aligned_crops(faces: Sequence[Face]) -> Iterator[tuple[Face, np.ndarray]]:
    """Yield a sample of the aligned crops with their pixels. Unusable images are reported elsewhere."""
    for face in _sample(faces):
        if face.aligned_as is None or face.source is None:
            continue
        try:
            pixels = read_image(face.source)
        except InputError:
            continue
        if pixels.shape[:2] in GEOMETRY_OF_SIZE:
            yield face, pixels


def _is_grey(rgb: np.ndarray) -> bool:
    return bool((rgb == rgb[..., :1]).all())

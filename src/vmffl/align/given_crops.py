"""Checks of images that may be aligned crops already. Each check reads only a sample of the images."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from vmffl.align.description import CropSettings, Face
from vmffl.align.warp import GEOMETRY_OF_SIZE
from vmffl.errors import InputError
from vmffl.images.reading import UnusableImage, image_size, read_image

SAMPLE_SIZE = 16
"""The most images that a check reads."""


def refuse_aligned_crops(faces: Sequence[Face], settings: CropSettings | None = None) -> None:
    """Raise an `InputError` if supposed photographs all have the size of an aligned crop.

    Only a sample of `faces` is read. Nothing is checked if `settings` resize whole images.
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
            "if they are crops, or --no-aligned to align them (in a config or in Python, set `aligned`)"
        )


def mismatch_warning(faces: Sequence[Face], settings: CropSettings) -> str | None:
    """Return a warning if aligned crops lack the width or the colour that `settings` ask for.

    Wider crops and colour crops need none, because they contain the crop that is wanted.
    """
    if not settings.has_faces:
        return None
    crops = list(_aligned_crops(faces))
    if not crops:
        return None
    face, narrowest = min(crops, key=lambda crop: crop[1].shape[1])
    height, width = narrowest.shape[:2]
    wanted_height, wanted_width, _ = settings.shape
    # A set of colour crops may well include a few grey photographs.
    is_grey = all(_is_grey(pixels) for _, pixels in crops)
    lacks_colour = is_grey and settings.color == "rgb"
    if width >= wanted_width and not lacks_colour:
        return None
    colour = "grey" if is_grey else "colour"
    wanted_colour = "grey" if settings.color == "grey" else "colour"
    return (
        f"{face.place}: the aligned crops are {height}×{width} {colour}, but the model takes "
        f"{wanted_height}×{wanted_width} {wanted_colour} crops. They may have been made for another model, "
        "which lowers accuracy. Give the photographs instead, or align them with `vmffl align --model`."
    )


def _sample(faces: Sequence[Face]) -> Iterator[Face]:
    """Yield evenly spaced faces. A damaged record is left for whatever reads it later to report."""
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

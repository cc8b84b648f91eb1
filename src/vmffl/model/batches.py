"""Batches of crops for a network, cut from images or taken from a store."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from vmffl.align import Crop
from vmffl.align.faces import Box
from vmffl.data.crops import Crops
from vmffl.devices.processes import in_blocks
from vmffl.images.reading import image_size


@dataclass(frozen=True)
class Batch:
    """Crops that are ready for the network, and what is known about them."""

    pixels: np.ndarray  # (N, height, width, channels) uint8; N may be 0
    names: Sequence[str] | None = None
    identities: Sequence[str] | None = None
    boxes: np.ndarray | None = None
    unusable: Sequence[Crop] = ()  # The images that were left out of this batch.


def batches_of_new_crops(crops: Iterator[Crop], size: int, with_boxes: bool) -> Iterator[Batch]:
    """Gather an aligner's crops into batches."""
    for some in in_blocks(crops, size):
        usable = [crop for crop in some if not crop.problem]
        yield Batch(
            pixels=np.array([crop.pixels for crop in usable], np.uint8),
            names=[crop.face.name for crop in usable],
            identities=[crop.face.person for crop in usable],
            boxes=np.array([_box(crop) for crop in usable], np.float32) if with_boxes else None,
            unusable=[crop for crop in some if crop.problem],
        )


def batches_of_stored_crops(crops: Crops, indices: np.ndarray, size: int) -> Iterator[Batch]:
    """Read the crops with these indices in batches."""
    for start in range(0, len(indices), size):
        yield Batch(crops.take(indices[start : start + size]))


def _box(crop: Crop) -> np.ndarray | Box:
    """Return the detected face's box or, if no detector ran, the whole image."""
    if crop.box is not None:
        return crop.box
    assert crop.face.source is not None
    height, width = image_size(crop.face.source)
    return 0, 0, width, height

"""Crops by number: from the cache, or decoded as they are asked for."""

import logging
import math
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from vmffl.align import Aligner, CropSettings, Face, Status
from vmffl.align.pipeline import report_several_faces
from vmffl.data.cache import PASSING, RecordCache, keys_of
from vmffl.data.sources import LabelledFaces
from vmffl.errors import InputError

logger = logging.getLogger(__name__)
# Part of every key. Raise it with any change to reading, detection or warping.
_CACHE_VERSION = 2
STATUSES = list(Status)
# A tag is a position in STATUSES, and these flags.
_SECOND_LOOK, _SEVERAL, _STATUS_BITS = 32, 64, 31


class Crops(Protocol):
    statuses: np.ndarray  # positions in STATUSES

    def take(self, indices: np.ndarray) -> np.ndarray:
        """(N, height, width, channels) uint8."""


class _Cropper:
    def __init__(self, faces: Sequence[Face], settings: CropSettings, device: str) -> None:
        self._faces, self._settings, self.aligner = faces, settings, Aligner(settings, device)

    def __call__(self, indices: np.ndarray) -> Iterator[tuple[int, bytes]]:
        for crop in self.aligner.crops(self._faces[index] for index in indices.tolist()):
            tag = (
                STATUSES.index(crop.status)
                + _SECOND_LOOK * crop.needed_second_look
                + _SEVERAL * (crop.faces_seen > 1)
            )
            if crop.pixels is None:
                yield tag + PASSING, bytes(math.prod(self._settings.shape))
            else:
                yield tag, crop.pixels.tobytes()


class CachedCrops:
    """Each picture is cropped once for these settings, whichever set it is in."""

    def __init__(self, faces: Sequence[Face], settings: CropSettings, device: str = "auto") -> None:
        self.keys = keys_of(
            faces.stamps() if isinstance(faces, LabelledFaces) else (face.stamp() for face in faces)
        )
        self.recipe, self._shape = f"{_CACHE_VERSION}:{settings}", settings.shape
        cropper = _Cropper(faces, settings, device)
        self._cache = RecordCache("crops", self.recipe, self.keys, math.prod(settings.shape), cropper)
        self._cache.fill("Cropping")
        cropper.aligner = Aligner(settings, "cpu")  # a loading process may have to mend a record
        tags = self._cache.tags
        self.statuses, self.needed_second_look = tags & _STATUS_BITS, tags & _SECOND_LOOK > 0
        self.usable = ~np.isin(
            self.statuses, [STATUSES.index(Status.NO_FACE), STATUSES.index(Status.UNREADABLE)]
        )
        if len(several := np.flatnonzero(tags & _SEVERAL)):
            report_several_faces(len(several), faces[int(several[0])].place, settings.face)

    def take(self, indices: np.ndarray) -> np.ndarray:
        return self._cache.take(indices).reshape(len(indices), *self._shape)


class DecodedCrops:
    """For sets that need no detector, and are too large to copy into the cache or change at every reading."""

    def __init__(self, faces: LabelledFaces, settings: CropSettings) -> None:
        self._faces, self._shape, self._aligner = faces, settings.shape, Aligner(settings, "cpu")
        self._aligner.undetected_crop(faces[0])  # pictures of the wrong kind are refused now
        self.statuses = np.full(len(faces), STATUSES.index(Status.ALIGNED), np.uint8)
        self._damaged: set[int] = set()

    def take(self, indices: np.ndarray) -> np.ndarray:
        """A picture that cannot be read gives way to a neighbour of the same person, or else to black."""
        pixels, labels = np.zeros((len(indices), *self._shape), np.uint8), self._faces.labels
        for row, index in enumerate(indices.tolist()):
            for candidate in index, index + 1, index - 1:
                is_same_person = 0 <= candidate < len(labels) and labels[candidate] == labels[index]
                if is_same_person and (crop := self._decode(candidate)) is not None:
                    pixels[row] = crop
                    break
        return pixels

    def _decode(self, index: int) -> np.ndarray | None:
        try:
            crop = self._aligner.undetected_crop(self._faces[index])
            if crop.pixels is not None:
                return crop.pixels
            problem = f"{crop.face.name}: {crop.problem}"
        except InputError as error:
            problem = str(error)
        if index not in self._damaged:
            self._damaged.add(index)
            logger.warning(f"passed over {problem}")
        return None

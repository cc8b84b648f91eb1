"""Crops by index: from the cache, or decoded on demand."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import numpy as np

from vmffl.align import Aligner, Crop, CropSettings, Face, Status
from vmffl.align.aligner import CropKey, report_several_faces
from vmffl.data.sources import LabelledFaces
from vmffl.errors import InputError
from vmffl.files.cache import PASSING, RecordCache, keys_of

logger = logging.getLogger(__name__)

STATUSES = list(Status)
# A record's tag has its position in STATUSES in the low bits, and two flags above them.
_STATUS_BITS = 0b001_1111
_SECOND_LOOK = 0b010_0000
_SEVERAL_FACES = 0b100_0000


class Crops(Protocol):
    """A set of crops that can be read in any order."""

    statuses: np.ndarray  # Each crop's position in STATUSES.

    def take(self, indices: np.ndarray) -> np.ndarray:
        """Return these crops as an (N, height, width, channels) array of uint8."""


class _Cropper:
    """Makes the cache's records. Unlike a closure, it can be pickled for a data-loading worker."""

    def __init__(self, faces: Sequence[Face], settings: CropSettings, device: str) -> None:
        self._faces = faces
        self._settings = settings
        self._aligner = Aligner(settings, device)
        self._is_repairing = False

    def start_repairing(self) -> None:
        """Make only damaged records from now on. This uses the CPU, as a data-loading worker may do it."""
        self._aligner = Aligner(self._settings, "cpu")
        self._is_repairing = True

    def file_of(self, index: int) -> Path | None:
        """Return a face's image file, if it has one of its own."""
        with suppress(InputError):  # A damaged record is reported when it is cropped.
            source = self._faces[index].source
            return source if isinstance(source, Path) else None
        return None

    def __call__(self, indices: np.ndarray) -> Iterator[tuple[int, bytes]]:
        faces = (self._faces[index] for index in indices.tolist())
        for crop in self._aligner.crops(faces):
            if crop.pixels is not None:
                yield _tag(crop), crop.pixels.tobytes()
            elif self._is_repairing:  # Its status says that it is readable, so a blank crop would be used.
                raise InputError(
                    f"{crop.face.place}: {crop.problem}. The image is needed because its cached crop is "
                    "damaged"
                )
            else:  # The file may be readable next time.
                yield _tag(crop) + PASSING, bytes(math.prod(self._settings.shape))


def _tag(crop: Crop) -> int:
    tag = STATUSES.index(crop.status)
    if crop.needed_second_look:
        tag |= _SECOND_LOOK
    if crop.faces_seen > 1:
        tag |= _SEVERAL_FACES
    return tag


class CachedCrops:
    """Crops from the cache. Each image is cropped once for these settings, whichever data set it is in.

    Attributes:
        keys: Each face's cache key.
        file_of: Returns the image file at an index, if there is one.
        key: Everything besides its own key that a crop depends on.
        statuses: Each crop's position in `STATUSES`.
        needed_second_look: Whether each face was found only after its image was padded or rotated.
        has_several_faces: Whether each image shows more than one face. With `reports_several_faces`, a
            warning counts those images.
        usable: Whether each image is readable and has a face.
    """

    def __init__(
        self,
        faces: Sequence[Face],
        settings: CropSettings,
        device: str = "auto",
        reports_several_faces: bool = True,
    ) -> None:
        if isinstance(faces, LabelledFaces):  # There may be millions, and they are all of one kind.
            self.keys = keys_of(faces.stamps())
            detects = len(faces) > 0 and faces[0].needs_detector
        else:
            self.keys = keys_of(face.stamp() for face in faces)
            detects = any(face.needs_detector for face in faces)
        self.key = str(CropKey.of(settings, detects))
        Aligner(settings, "cpu").check_aligned_crops(faces)
        self._shape = settings.shape
        cropper = _Cropper(faces, settings, device)
        self.file_of = cropper.file_of
        size = math.prod(settings.shape)
        self._cache = RecordCache("crops", self.key, self.keys, size, cropper, self.file_of)
        self._cache.forget_deleted()
        self._cache.fill("Cropping")
        cropper.start_repairing()

        tags = self._cache.tags
        self.statuses = tags & _STATUS_BITS
        self.needed_second_look = (tags & _SECOND_LOOK) != 0
        unusable = [STATUSES.index(Status.NO_FACE), STATUSES.index(Status.UNREADABLE)]
        self.usable = ~np.isin(self.statuses, unusable)
        self.has_several_faces = (tags & _SEVERAL_FACES) != 0
        several = np.flatnonzero(self.has_several_faces)
        if len(several) and reports_several_faces:
            report_several_faces(len(several), faces[int(several[0])].place, settings.face)

    def take(self, indices: np.ndarray) -> np.ndarray:
        """Return these crops as an (N, height, width, channels) array of uint8.

        A damaged crop is made again. If its image can no longer be read, an `InputError` names the file.
        """
        return self._cache.take(indices).reshape(len(indices), *self._shape)


class DecodedCrops:
    """Crops that are decoded on demand.

    This is for data sets that need no detector, and that are too large to copy into the cache or that change
    each time they are read.
    """

    def __init__(self, faces: LabelledFaces, settings: CropSettings) -> None:
        self._faces = faces
        self._shape = settings.shape
        self._aligner = Aligner(settings, "cpu")
        self._aligner.undetected_crop(faces[0])  # This refuses images of the wrong kind before training.
        self._aligner.check_aligned_crops(faces)
        self.statuses = np.full(len(faces), STATUSES.index(Status.ALIGNED), np.uint8)
        self._reported: set[int] = set()

    def take(self, indices: np.ndarray) -> np.ndarray:
        """Return these crops as an (N, height, width, channels) array of uint8.

        An unreadable image is replaced by a neighbour of the same identity, or else by black.
        """
        pixels = np.zeros((len(indices), *self._shape), np.uint8)
        for row, index in enumerate(indices.tolist()):
            crop = self._decode_or_substitute(index)
            if crop is not None:
                pixels[row] = crop
        return pixels

    def _decode_or_substitute(self, index: int) -> np.ndarray | None:
        labels = self._faces.labels
        for candidate in index, index + 1, index - 1:
            if 0 <= candidate < len(labels) and labels[candidate] == labels[index]:
                crop = self._decode(candidate)
                if crop is not None:
                    return crop
        return None

    def _decode(self, index: int) -> np.ndarray | None:
        try:
            crop = self._aligner.undetected_crop(self._faces[index])
        except InputError as error:
            self._warn_once(index, str(error))
            return None
        if crop.pixels is None:
            self._warn_once(index, f"{crop.face.name}: {crop.problem}")
        return crop.pixels

    def _warn_once(self, index: int, problem: str) -> None:
        if index not in self._reported:
            self._reported.add(index)
            logger.warning(f"skipped {problem}")

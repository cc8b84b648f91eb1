"""Crops by number: from a memory-mapped cache, or decoded as they are asked for."""

import hashlib
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from vmffl.align import Aligner, CropSettings, Face, Status
from vmffl.errors import InputError
from vmffl.files import cache_folder
from vmffl.images.reading import content_identity

# MicroBatch of every key. Raise it with any change to detection, warping or the cache's layout.
_CACHE_VERSION = 1
STATUSES = list(Status)


class Crops(Protocol):
    statuses: np.ndarray  # positions in STATUSES

    def take(self, indices: np.ndarray) -> np.ndarray:
        """(N, height, width, channels) uint8."""


def fingerprint(faces: Sequence[Face]) -> str:
    """Changes whenever a picture, or what is given about it, does."""
    digest = hashlib.sha256()
    for face in faces:
        digest.update(content_identity(face.source).encode())
        digest.update(f"{face.name!a}:{face.box}:{face.aligned_as}".encode())
        digest.update(b"" if face.landmarks is None else face.landmarks.tobytes())
    return digest.hexdigest()


class CachedCrops:
    """Aligns `faces` once for each `content` fingerprint and settings; an interrupted job goes on later."""

    def __init__(
        self, faces: Sequence[Face], content: str, settings: CropSettings, device: str = "auto"
    ) -> None:
        self.key = hashlib.sha256(f"{_CACHE_VERSION}:{settings}:{content}".encode()).hexdigest()[:32]
        base = cache_folder("crops") / self.key
        pixels, statuses = base.with_suffix(".pixels"), base.with_suffix(".statuses")
        with FileLock(base.with_suffix(".lock")):
            _complete(pixels, statuses, faces, settings, device)
        self.statuses = np.fromfile(statuses, np.uint8)
        self._pixels = np.memmap(pixels, np.uint8, "r", shape=(len(faces), *settings.shape))

    def take(self, indices: np.ndarray) -> np.ndarray:
        return np.asarray(self._pixels[indices])


def _complete(
    pixels: Path, statuses: Path, faces: Sequence[Face], settings: CropSettings, device: str
) -> None:
    size = math.prod(settings.shape)
    # Appended, not mapped: on a full disk a write fails, where a mapping would kill the process.
    with pixels.open("ab") as pixel_file, statuses.open("ab") as status_file:
        done = min(pixel_file.tell() // size, status_file.tell())
        if done == len(faces):
            return
        pixel_file.truncate(done * size)
        status_file.truncate(done)
        crops = Aligner(settings, device).crops(faces[index] for index in range(done, len(faces)))
        for crop in tqdm(
            crops, "Cropping", len(faces), initial=done, unit="photo", disable=None, leave=False
        ):
            pixel_file.write(bytes(size) if crop.pixels is None else crop.pixels.tobytes())
            status_file.write(bytes([STATUSES.index(crop.status)]))
        pixel_file.flush()
        os.fsync(pixel_file.fileno())


class DecodedCrops:
    """For aligned sets too large to copy into the cache."""

    def __init__(self, faces: Sequence[Face], settings: CropSettings) -> None:
        self._faces, self._aligner = faces, Aligner(settings, "cpu")
        self.statuses = np.full(len(faces), STATUSES.index(Status.ALIGNED), np.uint8)

    def take(self, indices: np.ndarray) -> np.ndarray:
        pixels = []
        for crop in self._aligner.crops(self._faces[index] for index in indices.tolist()):
            if crop.pixels is None:
                raise InputError(f"{crop.face.name}: {crop.problem}")
            pixels.append(crop.pixels)
        return np.stack(pixels)

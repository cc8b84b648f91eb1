"""The one way from any described face to its crop."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice

import cv2
import numpy as np
import torch

from vmffl.align.description import Box, Crop, CropSettings, Face, FaceChoice, Faces, Status
from vmffl.align.detector import Detector
from vmffl.align.mtcnn import MTCNN
from vmffl.align.search import Found, find_faces
from vmffl.align.warp import GEOMETRIES, GEOMETRY_OF_SIZE, resized
from vmffl.align.yunet import YuNet
from vmffl.devices import choose_device, in_threads
from vmffl.errors import InputError
from vmffl.images.reading import UnusableImage, image_size, read_image

logger = logging.getLogger(__name__)
_BATCH_IMAGES, _BATCH_PIXELS = 64, 50_000_000
_BOX_MARGIN = 0.3


def report_several_faces(count: int, example: str, choice: str) -> None:
    others = f", as in {count - 1:,} more pictures with several" if count > 1 else ""
    logger.warning(f"{example}: the {choice} face was taken{others or ', of several'}")


def refuse_aligned_crops(faces: Sequence[Face], settings: CropSettings | None = None) -> None:
    """Stop if a sample of supposed photographs all have the size of a crop."""
    if settings is not None and not settings.has_faces:
        return
    sizes = set()
    for index in range(0, len(faces), len(faces) // 16 + 1):
        face = faces[index]
        if face.aligned_as is None and face.source is not None:
            with suppress(UnusableImage):
                sizes.add(image_size(face.source))
    if sizes and sizes <= GEOMETRY_OF_SIZE.keys():
        height, width = sizes.pop()
        raise InputError(
            f"{faces[0].name}: these pictures are {height}×{width}, the size of aligned crops. Say which "
            "they are: --aligned (in a config or in Python, aligned true), or --no-aligned to align them"
        )


class Aligner:
    def __init__(self, settings: CropSettings, device: str | torch.device = "auto") -> None:
        self._settings = settings
        self._device = choose_device(device)

    @cached_property
    def _detector(self) -> Detector:
        return YuNet() if self._settings.detector == "yunet" else MTCNN(self._device)

    def crops(self, faces: Iterable[Face], choice: Faces | None = None) -> Iterator[Crop]:
        """One crop a picture, in order and in bounded memory; with the choice "all", one a face."""
        pending: list[tuple[Face, np.ndarray | UnusableImage]] = []
        faces, pixels = iter(faces), 0
        while True:  # a few are read at a time, so that a batch of large photographs ends early
            few = list(islice(faces, min(2 * torch.get_num_threads(), 8)))
            images = in_threads(_read, few)
            pending += zip(few, images, strict=True)
            pixels += sum(image.size // 3 for image in images if isinstance(image, np.ndarray))
            if pending and (not few or len(pending) >= _BATCH_IMAGES or pixels >= _BATCH_PIXELS):
                yield from self._batch_of_crops(pending, choice or self._settings.face)
                pending, pixels = [], 0
            if not few:
                return

    def _batch_of_crops(
        self, batch: list[tuple[Face, np.ndarray | UnusableImage]], choice: Faces
    ) -> Iterator[Crop]:
        faces, images = zip(*batch, strict=True)
        # Only the search for the most confident face never stops early.
        detected = (
            self._detect(faces, images, "confident" if choice == "all" else choice)
            if self._settings.has_faces
            else {}
        )
        for index, (face, image) in enumerate(batch):
            found = detected.get(index)
            if found is None or choice != "all":
                yield self._crop(face, image, found)
                continue
            likely = [
                other for other in found.others if other.confidence >= self._detector.confidences.unlikely
            ]
            for one in sorted([found.face, *likely], key=lambda one: one.box[0]):
                yield self._crop(face, image, replace(found, face=one, others=()))

    def undetected_crop(self, face: Face) -> Crop:
        """The crop of a picture that is aligned already, or is to be resized."""
        return self._crop(face, _read(face), None)

    def noted(self, crops: Iterable[Crop], choice: Faces | None = None) -> Iterator[Crop]:
        """These crops, and then a warning if one face was taken of several, or a face was doubtful."""
        several, doubtful = Counter[str](), Counter[str]()
        for crop in crops:
            if crop.faces_seen > 1:
                several[next(iter(several), f"{crop.face.place} ({crop.faces_seen} faces)")] += 1
            if crop.confidence is not None and crop.confidence < self._detector.confidences.unlikely:
                doubtful[next(iter(doubtful), crop.face.place)] += 1
            yield crop
        for example, count in several.items():
            report_several_faces(count, example, choice or self._settings.face)
        for example, count in doubtful.items():
            others = f", as in {count - 1:,} more pictures" if count > 1 else ""
            logger.warning(f"{example}: what was found may be no face{others}")

    def _detect(
        self, faces: Sequence[Face], images: Sequence[np.ndarray | UnusableImage], preferred: FaceChoice
    ) -> dict[int, Found]:
        regions = {
            index: _search_region(image, face.box)
            for index, (face, image) in enumerate(zip(faces, images, strict=True))
            if isinstance(image, np.ndarray) and not face.aligned_as and (face.box or face.landmarks is None)
        }
        if not regions:
            return {}
        detected = {}
        for has_box in False, True:
            indices = [index for index in regions if bool(faces[index].box) == has_box]
            if not indices:
                continue
            # In a given box the face is the central one, and the box or landmarks stand in for a second look.
            choice = "central" if has_box else preferred
            results = find_faces(
                self._detector, [regions[index][0] for index in indices], choice, not has_box
            )
            for index, found in zip(indices, results, strict=True):
                if found is not None:
                    found = found.moved(partial(_in_picture, corner=regions[index][1]))
                    if _in_box(found.face.landmarks.mean(axis=0), faces[index].box):
                        detected[index] = replace(found, others=()) if has_box else found
        return detected

    def _crop(self, face: Face, image: np.ndarray | UnusableImage, found: Found | None) -> Crop:
        if isinstance(image, UnusableImage):
            return Crop(face, Status.UNREADABLE, problem=str(image))
        if self._settings.template == "resize":
            return Crop(face, Status.RESIZED, self._in_color(resized(image, *self._settings.shape[:2])))
        geometry, (height, width) = GEOMETRIES[self._settings.template], image.shape[:2]
        if face.aligned_as:
            if (height, width) not in GEOMETRY_OF_SIZE:
                raise InputError(
                    f"{face.name} is {height}×{width}, but an aligned crop is 112×96 or 112×112: "
                    "pass raw photographs without --aligned (in a config or in Python, leave `aligned` out)"
                )
            pixels = geometry.from_crop(self._in_color(image), GEOMETRY_OF_SIZE[height, width])
            return Crop(face, face.aligned_as, pixels)
        if found is not None and (matrix := geometry.from_landmarks(found.face.landmarks)) is not None:
            pixels = self._in_color(geometry.warp(image, matrix))
            seen = 1 + sum(other.confidence >= self._detector.confidences.sure for other in found.others)
            how = seen, found.face.confidence, found.needed_second_look, found.face.box
            return Crop(face, Status.DETECTED, pixels, found.face.landmarks, "", *how)
        if face.landmarks is not None and (matrix := geometry.from_landmarks(face.landmarks)) is not None:
            return Crop(face, Status.LANDMARKS, self._in_color(geometry.warp(image, matrix)), face.landmarks)
        if face.box and face.box[2] > face.box[0] and face.box[3] > face.box[1]:
            return Crop(face, Status.BOX, self._in_color(geometry.warp(image, geometry.from_box(face.box))))
        pixels = self._in_color(geometry.warp(image, geometry.from_centre(height, width)))
        return Crop(face, Status.NO_FACE, pixels, problem="no face found")

    def _in_color(self, rgb: np.ndarray) -> np.ndarray:
        return cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)[..., None] if self._settings.color == "grey" else rgb


def _read(face: Face) -> np.ndarray | UnusableImage:
    if face.source is None:
        return UnusableImage("no such file")
    try:
        return read_image(face.source)
    except UnusableImage as error:
        return error


def _search_region(image: np.ndarray, box: Box | None) -> tuple[np.ndarray, np.ndarray]:
    """The part of the picture to search, and its top-left corner."""
    if box is None:
        return image, np.zeros(2)
    margin = _BOX_MARGIN * max(box[2] - box[0], box[3] - box[1])
    height, width = image.shape[:2]
    left, top = np.clip(np.array(box[:2]) - margin, 0, (width - 1, height - 1)).astype(int)
    right, bottom = np.maximum(np.array(box[2:]) + margin, (left + 1, top + 1)).astype(int)
    return image[top:bottom, left:right], np.array([left, top], dtype=float)


def _in_picture(points: np.ndarray, corner: np.ndarray) -> np.ndarray:
    return (points + corner).round(2)  # as in the manifest, so that the manifest reproduces the crop


def _in_box(point: np.ndarray, box: Box | None) -> bool:
    return box is None or (box[0] <= point[0] <= box[2] and box[1] <= point[1] <= box[3])

"""Choosing one face per picture, looking for large faces first and for small ones only when needed."""

from collections.abc import Sequence
from typing import Literal

import cv2
import numpy as np

from vmffl.align.mtcnn import MTCNN, Detection, pyramid

_SMALLEST_FACE = 20
_LONGEST_SIDE = 1600  # larger pictures are searched at this size, which bounds the time one can take
_PASSES = (0.28, 0.14, 0.0)  # the smallest face of each pass, as a share of the shorter side
_SURE = 0.98

Choice = Literal["central", "largest", "confident"]


def find_faces(detector: MTCNN, images: Sequence[np.ndarray], choice: Choice) -> list[Detection | None]:
    reduced = [_reduce(image) for image in images]
    pyramids = [pyramid(min(image.shape[:2]), _SMALLEST_FACE) for image, _ in reduced]
    chosen: list[Detection | None] = [None] * len(images)
    pending = list(range(len(images)))
    # A smaller face can always be the more confident one, so that choice has no shortcut.
    for share in _PASSES[-1:] if choice == "confident" else _PASSES:
        pictures = [reduced[index][0] for index in pending]
        sizes = [
            [size for size in pyramids[index] if size >= share * min(picture.shape[:2])]
            for index, picture in zip(pending, pictures, strict=True)
        ]
        unsettled = []
        for index, picture, faces in zip(pending, pictures, detector.detect(pictures, sizes), strict=True):
            face = chosen[index] = _choose(faces, picture, choice)
            if face is None or not _settles(face, picture, choice):
                unsettled.append(index)
        pending = unsettled
    return [face and _enlarge(face, step) for face, (_, step) in zip(chosen, reduced, strict=True)]


def _reduce(image: np.ndarray) -> tuple[np.ndarray, int]:
    step = min(-(-max(image.shape[:2]) // _LONGEST_SIDE), *image.shape[:2])
    if step == 1:
        return image, 1
    return cv2.resize(image, None, fx=1 / step, fy=1 / step, interpolation=cv2.INTER_AREA), step


def _enlarge(face: Detection, step: int) -> Detection:
    half = (step - 1) / 2
    return Detection(face.box * step + half, face.landmarks * step + half, face.confidence)


def _off_centre(face: Detection, image: np.ndarray) -> float:
    return float(np.linalg.norm((face.box[:2] + face.box[2:] - image.shape[1::-1]) / 2))


def _choose(faces: list[Detection], image: np.ndarray, choice: Choice) -> Detection | None:
    if choice == "central":
        return min(faces, key=lambda face: _off_centre(face, image), default=None)
    if choice == "largest":
        return max(faces, key=lambda face: (face.box[2:] - face.box[:2]).prod(), default=None)
    return max(faces, key=lambda face: face.confidence, default=None)


def _settles(face: Detection, image: np.ndarray, choice: Choice) -> bool:
    """Whether no smaller face could be chosen instead: none can lie nearer a centre that this one covers."""
    covers_centre = _off_centre(face, image) < 0.5 * (face.box[2:] - face.box[:2]).min()
    return face.confidence >= _SURE and (choice == "largest" or covers_centre)

"""Choosing one face per picture, looking for large faces first and for small ones only when needed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import cv2
import numpy as np

from vmffl.align.description import FaceChoice
from vmffl.align.detector import Detection, Detector

_LONGEST_SIDE = 1600  # larger pictures are searched at this size, which bounds the time one can take
_PASSES = (0.28, 0.14, 0.0)  # the smallest face of each pass, as a share of the shorter side
_PADDING = 0.25


@dataclass(frozen=True)
class Found:
    face: Detection
    others: tuple[Detection, ...]  # that the search saw, which may stop before it has seen them all
    needed_second_look: bool = False  # the picture as it is showed no face at all

    def moved(self, move: Callable[[np.ndarray], np.ndarray]) -> "Found":
        """With every point mapped, as into another picture."""
        face, *others = (
            Detection(
                np.sort(move(face.box.reshape(2, 2)), axis=0).ravel(), move(face.landmarks), face.confidence
            )
            for face in (self.face, *self.others)
        )
        return replace(self, face=face, others=tuple(others))


def find_faces(
    detector: Detector, images: Sequence[np.ndarray], choice: FaceChoice, twice: bool = True
) -> list[Found | None]:
    """With `twice`, a picture with no face or a doubtful one is searched again, padded and turned."""
    reduced = [_reduce(image) for image in images]
    results = _search(detector, [picture for picture, _ in reduced], choice)
    for index, (picture, step) in enumerate(reduced):
        found = results[index]
        if twice and (found is None or found.face.confidence < detector.confidences.upright):
            found = _second_look(detector, picture, choice, found)
        results[index] = found and found.moved(partial(_enlarged, step=step))
    return results


def _search(detector: Detector, images: Sequence[np.ndarray], choice: FaceChoice) -> list[Found | None]:
    sure = detector.confidences.sure
    results: list[Found | None] = [None] * len(images)
    pending = list(range(len(images)))
    # A smaller face can always be the more confident one, so that choice has no shortcut.
    for share in _PASSES[-1:] if choice == "confident" else _PASSES:
        pictures = [images[index] for index in pending]
        unsettled = []
        for index, faces in zip(pending, detector.detect(pictures, share), strict=True):
            face = _choose(faces, images[index], choice)
            others = tuple(other for other in faces if other is not face)
            results[index] = None if face is None else Found(face, others)
            if face is None or face.confidence < sure or not _settles(face, images[index], choice):
                unsettled.append(index)
        pending = unsettled
    return results


def _second_look(
    detector: Detector, image: np.ndarray, choice: FaceChoice, first: Found | None
) -> Found | None:
    """Padding finds close-ups. An upright face stays unless one in another rotation is far more certain."""
    margin = 0 if first else int(_PADDING * min(image.shape[:2]))
    padded = cv2.copyMakeBorder(image, margin, margin, margin, margin, cv2.BORDER_CONSTANT)
    turns = [1, 2, 3] if first else [0, 1, 2, 3]
    found = dict(
        zip(turns, _search(detector, [np.rot90(padded, n).copy() for n in turns], choice), strict=True)
    )
    best, best_turn = found.pop(0, first), 0
    doubt = 1 - best.face.confidence if best else 1
    needed = max(detector.confidences.upright, 1 - doubt / detector.confidences.far_more)
    for turn, other in found.items():
        if other and other.face.confidence >= needed:
            best, best_turn, needed = other, turn, other.face.confidence
    if best is None or best is first:
        return best
    best = best.moved(lambda points: _turned_back(points, best_turn, padded.shape) - margin)
    return replace(best, needed_second_look=first is None)


def _turned_back(points: np.ndarray, turns: int, shape: tuple[int, ...]) -> np.ndarray:
    """Points of `np.rot90(picture, turns)`, in the picture of this shape."""
    (x, y), right, bottom = points.T, shape[1] - 1, shape[0] - 1
    return np.stack([(x, y), (right - y, x), (right - x, bottom - y), (y, bottom - x)][turns], axis=1)


def _reduce(image: np.ndarray) -> tuple[np.ndarray, int]:
    step = min(-(-max(image.shape[:2]) // _LONGEST_SIDE), *image.shape[:2])
    if step == 1:
        return image, 1
    return cv2.resize(image, None, fx=1 / step, fy=1 / step, interpolation=cv2.INTER_AREA), step


def _enlarged(points: np.ndarray, step: int) -> np.ndarray:
    return points * step + (step - 1) / 2


def _off_centre(face: Detection, image: np.ndarray) -> float:
    return float(np.linalg.norm((face.box[:2] + face.box[2:] - image.shape[1::-1]) / 2))


def _choose(faces: list[Detection], image: np.ndarray, choice: FaceChoice) -> Detection | None:
    if choice == "central":
        return min(faces, key=lambda face: _off_centre(face, image), default=None)
    if choice == "largest":
        return max(faces, key=lambda face: (face.box[2:] - face.box[:2]).prod(), default=None)
    return max(faces, key=lambda face: face.confidence, default=None)


def _settles(face: Detection, image: np.ndarray, choice: FaceChoice) -> bool:
    """Whether no smaller face could be chosen instead: none can lie nearer a centre that this one covers."""
    covers_centre = _off_centre(face, image) < 0.5 * (face.box[2:] - face.box[:2]).min()
    return choice == "largest" or covers_centre

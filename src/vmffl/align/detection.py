"""Choosing one face in each image, with any detector. Small faces are looked for only when needed."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Protocol

import cv2
import numpy as np

from vmffl.align.faces import FaceChoice, Faces
from vmffl.devices.threads import in_threads

# Two boxes show one face if more than this fraction of the smaller one lies in the larger.
DUPLICATE_OVERLAP = 0.7
LONGEST_SIDE = 1600  # A larger image is first searched at this size or less, which is much faster.
PASSES = (0.28, 0.14, 0.0)  # The smallest face of each pass, as a fraction of the image's shorter side.
PADDING = 0.25  # The border that lets a close-up be detected, as a fraction of the shorter side.

# The reductions at which tiles are searched. Each finds the faces that are too large for the one before.
_TILED_STEPS = (1, 5, 25)
_TILE_SIDE = 1600
_TILE_OVERLAP = 200  # Neighbouring tiles share this many pixels, so a smaller face fits in one of them.
_EDGE = 4  # A box that comes this near to a cut may show only part of a face.

PointMap = Callable[[np.ndarray], np.ndarray]
"""Maps (N, 2) points from one image's coordinates to another's."""


@dataclass(frozen=True)
class Detection:
    """One detected face, in the pixel coordinates of the image that was searched."""

    box: np.ndarray  # Left, top, right and bottom.
    landmarks: np.ndarray  # (5, 2)
    confidence: float

    @property
    def size(self) -> np.ndarray:
        """The width and height of the box."""
        return self.box[2:] - self.box[:2]

    def moved(self, move: PointMap) -> "Detection":
        """Return the same face in another image's coordinates."""
        corners = move(self.box.reshape(2, 2))
        box = np.sort(corners, axis=0).ravel()  # After a rotation, another corner is the top left one.
        return Detection(box, move(self.landmarks), self.confidence)


@dataclass(frozen=True)
class Found:
    """The chosen face of one image."""

    face: Detection
    others: tuple[Detection, ...]  # Those that the search saw. It may stop before it has seen them all.
    needed_second_look: bool = False  # The unchanged image showed no face at all.
    turns: int = 0  # The quarter turns after which the image showed these faces.

    def moved(self, move: PointMap) -> "Found":
        """Return the same faces in another image's coordinates."""
        others = tuple(other.moved(move) for other in self.others)
        return replace(self, face=self.face.moved(move), others=others)


@dataclass(frozen=True)
class Confidences:
    """The levels at which one detector's confidence changes what the search does."""

    unlikely: float  # Below this, the user is warned that it may not be a face.
    sure: float  # From this level up, there is no need to search for smaller faces.
    upright: float  # Upright faces are seldom below this, and rotated ones are seldom above it.
    certain: float  # Rotated faces almost never reach this level.
    rotated: float  # A face that was found in a rotation of the image needs at least this.
    doubt_ratio: float  # A rotated face replaces an upright one if 1 − confidence is this many times lower.


class Detector(Protocol):
    """A face detector."""

    confidences: Confidences

    def detect(self, images: Sequence[np.ndarray], smallest: float) -> list[list[Detection]]:
        """Return the faces in each RGB image, down to at least `smallest` times its shorter side."""

    def confidences_if_rotated(self, images: Sequence[np.ndarray], faces: Sequence[Detection]) -> list[float]:
        """Return the highest confidence of each image's face in the other three rotations.

        It is 0 if the detector cannot tell without a search.
        """

    def straightened(self, image: np.ndarray, face: Detection) -> Detection:
        """Return the face with better landmarks, if its head is tilted."""


def find_faces(
    detector: Detector, images: Sequence[np.ndarray], choice: Faces, second_look: bool = True
) -> list[Found | None]:
    """Return the chosen face of each image, or None if it has none.

    With `second_look`, an image with no face or a doubtful one is searched again, padded and rotated, and a
    large image is searched for small faces if it shows no likely face or if `choice` is "all".
    """
    # The search for the most confident face never stops early, so it sees all the faces.
    single: FaceChoice = "confident" if choice == "all" else choice
    steps = [_reduction_step(image) for image in images]
    reduced = [_reduced(image, step) for image, step in zip(images, steps, strict=True)]
    in_reduced = _search(detector, reduced, single)
    if second_look:
        in_reduced = _checked_for_rotation(detector, reduced, single, in_reduced)
    results = []
    for index, found in enumerate(in_reduced):
        if found is not None:
            found = found.moved(partial(_at_full_size, step=steps[index]))
        if second_look and steps[index] > 1:
            found = _with_small_faces(detector, images[index], choice, found)
        results.append(found)

    def straightened(index: int) -> Found | None:
        found = results[index]
        if found is None:
            return None
        straighten = partial(detector.straightened, images[index])
        others = tuple(map(straighten, found.others)) if choice == "all" else found.others
        return replace(found, face=straighten(found.face), others=others)

    return in_threads(straightened, range(len(images)))


def without_duplicates(faces: Sequence[Detection]) -> list[Detection]:
    """Sort by decreasing confidence, and drop each face that mostly overlaps a more confident one."""
    kept: list[Detection] = []
    for face in sorted(faces, key=lambda face: -face.confidence):
        if not any(_is_duplicate(face, other) for other in kept):
            kept.append(face)
    return kept


def _is_duplicate(face: Detection, other: Detection) -> bool:
    """Return whether two boxes show one face."""
    top_left = np.maximum(face.box[:2], other.box[:2])
    bottom_right = np.minimum(face.box[2:], other.box[2:])
    # A box includes the pixels on both of its edges, so each side is one longer than their distance.
    intersection = (bottom_right - top_left + 1).clip(0).prod()
    smaller_area = min((face.size + 1).prod(), (other.size + 1).prod())
    return intersection > DUPLICATE_OVERLAP * smaller_area


def _search(detector: Detector, images: Sequence[np.ndarray], choice: FaceChoice) -> list[Found | None]:
    # A smaller face can always be the more confident one, so that choice needs the last pass in any case.
    passes = PASSES[-1:] if choice == "confident" else PASSES
    results: list[Found | None] = [None] * len(images)
    pending = list(range(len(images)))
    for smallest in passes:
        detections = detector.detect([images[index] for index in pending], smallest)
        for index, faces in zip(pending, detections, strict=True):
            results[index] = _choose(faces, images[index], choice)
        pending = [
            index for index in pending if not _is_settled(detector, results[index], images[index], choice)
        ]
    return results


def _choose(faces: list[Detection], image: np.ndarray, choice: FaceChoice) -> Found | None:
    if not faces:
        return None
    if choice == "central":
        chosen = min(faces, key=lambda face: _distance_from_centre(face, image))
    elif choice == "largest":
        chosen = max(faces, key=lambda face: face.size.prod())
    else:
        chosen = max(faces, key=lambda face: face.confidence)
    return Found(chosen, others=tuple(face for face in faces if face is not chosen))


def _is_settled(detector: Detector, found: Found | None, image: np.ndarray, choice: FaceChoice) -> bool:
    """Return whether no smaller face could be chosen instead."""
    if found is None or found.face.confidence < detector.confidences.sure:
        return False
    if choice == "largest":
        return True
    # No other face can lie nearer to a centre that this one covers.
    return _distance_from_centre(found.face, image) < 0.5 * found.face.size.min()


def _distance_from_centre(face: Detection, image: np.ndarray) -> float:
    height, width = image.shape[:2]
    offset = (face.box[:2] + face.box[2:] - (width, height)) / 2
    return float(np.linalg.norm(offset))


def _checked_for_rotation(
    detector: Detector, images: Sequence[np.ndarray], choice: FaceChoice, first: Sequence[Found | None]
) -> list[Found | None]:
    """Return each image's `first` result or, if that is doubtful, the result of a second search."""
    levels = detector.confidences
    results = list(first)
    uncertain: dict[int, Detection] = {}
    for index, found in enumerate(first):
        if found is None:
            rotated = _certain_rotated_face(detector, images[index], choice)
            results[index] = rotated or _second_look(
                detector, images[index], choice, None, levels.doubt_ratio
            )
        elif found.face.confidence < levels.certain:
            uncertain[index] = found.face

    # A rotated face can be detected as upright. Scoring its patch costs far less than three more searches.
    scores = detector.confidences_if_rotated([images[index] for index in uncertain], list(uncertain.values()))
    for (index, face), if_rotated in zip(uncertain.items(), scores, strict=True):
        if if_rotated >= levels.certain:
            results[index] = _second_look(detector, images[index], choice, first[index], doubt_ratio=1)
        elif if_rotated > face.confidence or face.confidence < levels.upright:
            results[index] = _second_look(detector, images[index], choice, first[index], levels.doubt_ratio)
    return results


def _certain_rotated_face(detector: Detector, image: np.ndarray, choice: FaceChoice) -> Found | None:
    """Search the rotations without padding, which gives the same landmarks as the upright image would."""
    for turns in 1, 3, 2:  # A camera is more often held sideways than upside down.
        (found,) = _search(detector, [np.rot90(image, turns).copy()], choice)
        if found is not None and found.face.confidence >= detector.confidences.certain:
            found = found.moved(partial(_rotated_back, turns=turns, shape=image.shape))
            return replace(found, needed_second_look=True, turns=turns)
    return None


def _second_look(
    detector: Detector, image: np.ndarray, choice: FaceChoice, first: Found | None, doubt_ratio: float
) -> Found | None:
    """Search the image's rotations. If the `first` search found nothing, also pad it to find a close-up."""
    if first is None:
        margin = int(PADDING * min(image.shape[:2]))
        quarter_turns = [0, 1, 2, 3]
    else:
        margin = 0
        quarter_turns = [1, 2, 3]
    padded = cv2.copyMakeBorder(image, margin, margin, margin, margin, cv2.BORDER_CONSTANT)
    rotations = [np.rot90(padded, turns).copy() for turns in quarter_turns]
    found_at = dict(zip(quarter_turns, _search(detector, rotations, choice), strict=True))
    if first is not None:
        found_at[0] = first

    turns = _best_rotation(detector, found_at, doubt_ratio)
    best = found_at[turns]
    if best is None or best is first:
        return best
    best = best.moved(lambda points: _rotated_back(points, turns, padded.shape) - margin)
    return replace(best, needed_second_look=first is None, turns=turns)


def _best_rotation(detector: Detector, found_at: dict[int, Found | None], doubt_ratio: float) -> int:
    """Return the quarter turns: 0, unless a rotation makes 1 − confidence `doubt_ratio` times lower."""
    upright = found_at[0]
    doubt = 1 if upright is None else 1 - upright.face.confidence
    needed = max(detector.confidences.rotated, 1 - doubt / doubt_ratio)
    best_turns = 0
    for turns in 1, 2, 3:
        found = found_at[turns]
        if found is not None and found.face.confidence >= needed:
            best_turns = turns
            needed = found.face.confidence
    return best_turns


def _with_small_faces(
    detector: Detector, image: np.ndarray, choice: Faces, found: Found | None
) -> Found | None:
    """Add the faces that a large image lost when it was reduced, if they can matter to `choice`."""
    levels = detector.confidences
    seen = [] if found is None else [found.face, *found.others]
    likely = [face for face in seen if face.confidence >= levels.unlikely]
    turns = 0 if found is None else found.turns
    if choice == "all":
        small = _small_faces(detector, image, turns, levels.unlikely)
        new = [face for face in small if not any(_is_duplicate(face, other) for other in likely)]
        return _choose(likely + new, image, "confident") if new else found
    if likely:
        return found
    # Among so many small patches, some will resemble a face by chance.
    return _choose(_small_faces(detector, image, turns, levels.sure), image, choice) or found


def _small_faces(detector: Detector, image: np.ndarray, turns: int, confidence: float) -> list[Detection]:
    """Return the faces with at least this confidence, in tiles of the image after these quarter turns."""
    faces = []
    for step in _TILED_STEPS:
        if step >= _reduction_step(image):
            break
        level = _reduced(image, step)
        for face in _detect_in_tiles(detector, np.rot90(level, turns)):
            in_level = face.moved(partial(_rotated_back, turns=turns, shape=level.shape))
            faces.append(in_level.moved(partial(_at_full_size, step=step)))
    return without_duplicates([face for face in faces if face.confidence >= confidence])


def _detect_in_tiles(detector: Detector, image: np.ndarray) -> Iterator[Detection]:
    """Yield the faces that lie entirely in a tile. A face in an overlap is yielded more than once."""
    height, width = image.shape[:2]
    for rows, columns in product(_spans(height), _spans(width)):
        corner = np.array([columns.start, rows.start])
        (faces,) = detector.detect([np.ascontiguousarray(image[rows, columns])], 0.0)
        for face in faces:
            box = face.box + np.tile(corner, 2)
            left, top, right, bottom = box
            if _is_uncut(left, right, columns, width) and _is_uncut(top, bottom, rows, height):
                yield Detection(box, face.landmarks + corner, face.confidence)


def _spans(length: int) -> list[slice]:
    """Cover one axis of an image with the fewest overlapping spans of equal length."""
    count = max(1, math.ceil((length - _TILE_OVERLAP) / (_TILE_SIDE - _TILE_OVERLAP)))
    stride = math.ceil((length - _TILE_OVERLAP) / count)
    return [slice(number * stride, (number + 1) * stride + _TILE_OVERLAP) for number in range(count)]


def _is_uncut(start: float, stop: float, span: slice, length: int) -> bool:
    """Return whether a box is clear of both ends of its span, apart from the image's own edges."""
    is_clear_before = span.start == 0 or start > span.start + _EDGE
    is_clear_after = span.stop >= length or stop < span.stop - _EDGE
    return is_clear_before and is_clear_after


def _rotated_back(points: np.ndarray, turns: int, shape: tuple[int, ...]) -> np.ndarray:
    """Map points of `np.rot90(image, turns)` into the image, which has this shape."""
    x, y = points.T
    right = shape[1] - 1
    bottom = shape[0] - 1
    by_turns = {0: (x, y), 1: (right - y, x), 2: (right - x, bottom - y), 3: (y, bottom - x)}
    return np.stack(by_turns[turns], axis=1)


def _reduction_step(image: np.ndarray) -> int:
    """Return the whole factor by which to shrink the image. It leaves at least one pixel on each side."""
    height, width = image.shape[:2]
    step = math.ceil(max(height, width) / LONGEST_SIDE)
    return min(step, height, width)


def _reduced(image: np.ndarray, step: int) -> np.ndarray:
    if step == 1:
        return image
    return cv2.resize(image, None, fx=1 / step, fy=1 / step, interpolation=cv2.INTER_AREA)


def _at_full_size(points: np.ndarray, step: int) -> np.ndarray:
    """Map points of a reduced image, each of whose pixels is the centre of a block, into the original."""
    return points * step + (step - 1) / 2

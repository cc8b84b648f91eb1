"""The YuNet detector (Wu et al., 2023), run through OpenCV on the CPU."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from threading import get_ident

import cv2
import numpy as np

from vmffl.align.detection import Confidences, Detection, without_duplicates
from vmffl.align.opencv import QUIET_OPENCV
from vmffl.align.warp import warped
from vmffl.devices.threads import in_threads
from vmffl.files.published import published_file

THRESHOLD = 0.6  # The lowest confidence that is reported.
# YuNet detects faces of about 10 to 300 pixels, so a large image is searched at several sizes.
LONGER_SIDES = (320, 800, 1600)
SMALLEST_FACE = 16  # In pixels.

# YuNet places the landmarks of a tilted head as if it were more upright. So a face is detected again in
# patches that are turned by these angles, and the patch in which it is clearest gives the landmarks.
TILTS = (-38, 38)  # All angles are in degrees.
PATCH_SIDE = 96
PATCH_FACE = 58  # The longer side of the face's box in a patch.
ROLL_PENALTY = 0.002  # A detection's clarity is its confidence, less this for each degree of its roll.
CLEAR = 0.918  # A face with this clarity is upright, and needs no patches.
MARGIN = 0.005  # A larger angle must make the face clearer by this much.


@lru_cache(64)
def _network(path: str, thread: int, is_for_patches: bool) -> cv2.FaceDetectorYN:
    """Return a network for this thread and purpose. It stores its input size, which is slow to change."""
    with QUIET_OPENCV:  # OpenCV warns about its own defaults.
        return cv2.FaceDetectorYN.create(path, "", (320, 320), THRESHOLD)


class YuNet:
    """A `Detector` that takes one image at a time, on several threads."""

    confidences = Confidences(
        unlikely=0.7, sure=0.8, upright=0.9, certain=0.95, rotated=0.85, doubt_ratio=1.25
    )

    def __init__(self) -> None:
        self._path = str(published_file("yunet"))

    def detect(self, images: Sequence[np.ndarray], smallest: float) -> list[list[Detection]]:
        """Return the faces in each RGB image, down to at least `smallest` times its shorter side."""
        return in_threads(partial(self._detect_at_all_scales, smallest=smallest), images)

    def confidences_if_rotated(self, images: Sequence[np.ndarray], faces: Sequence[Detection]) -> list[float]:
        """Return zeros, because YuNet cannot score a given box."""
        return [0.0] * len(faces)

    def straightened(self, image: np.ndarray, face: Detection) -> Detection:
        """Return the face with the landmarks of a turned patch, if it is clearer in one."""
        upright = 90 * round(_roll(face) / 90)  # The face may have been found in a rotation of the image.
        clarity = _clarity(face, upright)
        if clarity >= CLEAR:
            return face
        # A head that is tilted by 45° may have been taken for one in a rotated image.
        candidates = [
            (*self._in_patch(image, face, rotation + tilt), rotation + tilt / 2)
            for rotation in dict.fromkeys([0, upright])
            for tilt in TILTS
        ]
        in_patch, landmarks, half_way = max(candidates, key=lambda candidate: candidate[0])
        if in_patch <= clarity + MARGIN:
            return face
        # A slightly tilted head can look level in that patch too. It is then as clear in one between.
        in_between, landmarks_between = self._in_patch(image, face, half_way)
        return replace(face, landmarks=landmarks if in_patch > in_between + MARGIN else landmarks_between)

    def _in_patch(self, image: np.ndarray, face: Detection, angle: float) -> tuple[float, np.ndarray]:
        """Return a face's clarity in a patch that is turned by this angle, or 0, and its landmarks."""
        centre = (face.box[:2] + face.box[2:]) / 2
        middle = (PATCH_SIDE - 1) / 2
        to_patch = cv2.getRotationMatrix2D(centre.tolist(), angle, PATCH_FACE / face.size.max())
        to_patch[:, 2] += middle - centre
        found = self._detect_at_scale(warped(image, to_patch, PATCH_SIDE, PATCH_SIDE), scale=1)
        central = [again for again in found if again.box[:2].max() < middle < again.box[2:].min()]
        if not central:
            return 0, face.landmarks
        best = max(central, key=_clarity)
        to_image = cv2.invertAffineTransform(to_patch)
        return _clarity(best), best.landmarks @ to_image[:, :2].T + to_image[:, 2]

    def _detect_at_all_scales(self, image: np.ndarray, smallest: float) -> list[Detection]:
        height, width = image.shape[:2]
        faces: list[Detection] = []
        for side in LONGER_SIDES:
            scale = min(1, side / max(height, width))
            faces += self._detect_at_scale(image, scale)
            smallest_wanted = scale * smallest * min(height, width)
            if scale == 1 or smallest_wanted >= SMALLEST_FACE:
                break
        return without_duplicates(faces)

    def _detect_at_scale(self, image: np.ndarray, scale: float) -> list[Detection]:
        height, width = image.shape[:2]
        full_size = np.array([width, height])
        size = np.maximum(np.rint(scale * full_size), 1).astype(int)
        if scale != 1:
            image = cv2.resize(image, size.tolist(), interpolation=cv2.INTER_AREA)
        network = _network(self._path, get_ident(), height == width == PATCH_SIDE)
        if size.min() < 2 * SMALLEST_FACE:
            return []
        network.setInputSize(size.tolist())
        _, rows = network.detect(cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
        if rows is None:
            return []
        enlargement = full_size / size
        return [_detection(row, enlargement) for row in rows]


def _roll(face: Detection) -> float:
    """Return the clockwise angle of the eyes and the mouth."""
    left_eye, right_eye, _, left_corner, right_corner = face.landmarks
    x, y = right_eye - left_eye + right_corner - left_corner
    return math.degrees(math.atan2(y, x))


def _clarity(face: Detection, upright: float = 0) -> float:
    return face.confidence - ROLL_PENALTY * abs(_roll(face) - upright)


def _detection(row: np.ndarray, enlargement: np.ndarray) -> Detection:
    """Convert a row of OpenCV's result, scaling x and y by `enlargement`."""
    corner = row[:2]
    size = row[2:4]
    points = row[4:14].reshape(5, 2)
    confidence = float(row[14])
    box = np.concatenate([corner, corner + size]) * np.tile(enlargement, 2)
    # Landmarks count from the first pixel's centre, but scaling is about its corner.
    landmarks = (points + 0.5) * enlargement - 0.5
    return Detection(box, landmarks, confidence)

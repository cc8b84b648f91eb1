"""The interface of a face detector, and the meaning of its confidences."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

# Two boxes show one face if more than this fraction of the smaller one lies in the larger.
DUPLICATE_OVERLAP = 0.7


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


def without_duplicates(faces: Sequence[Detection]) -> list[Detection]:
    """Sort by decreasing confidence, and drop each face that mostly overlaps a more confident one."""
    kept: list[Detection] = []
    for face in sorted(faces, key=lambda face: -face.confidence):
        if not any(is_duplicate(face, other) for other in kept):
            kept.append(face)
    return kept


def is_duplicate(face: Detection, other: Detection) -> bool:
    """Return whether two boxes show one face."""
    top_left = np.maximum(face.box[:2], other.box[:2])
    bottom_right = np.minimum(face.box[2:], other.box[2:])
    # A box includes the pixels on both of its edges, so each side is one longer than their distance.
    intersection = (bottom_right - top_left + 1).clip(0).prod()
    smaller_area = min((face.size + 1).prod(), (other.size + 1).prod())
    return intersection > DUPLICATE_OVERLAP * smaller_area

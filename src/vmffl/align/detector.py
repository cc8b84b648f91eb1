"""What a face detector gives, and how its confidence is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np


@dataclass(frozen=True)
class Detection:
    box: np.ndarray  # left, top, right, bottom
    landmarks: np.ndarray  # (5, 2)
    confidence: float


@dataclass(frozen=True)
class Confidences:
    unlikely: float  # below this, a user is warned
    sure: float  # from here, a face needs no search for smaller ones
    upright: float  # upright faces are seldom below this, and turned ones seldom above
    far_more: float  # how many times less doubt a turned face must leave to win


class Detector(Protocol):
    confidences: Confidences

    def detect(self, images: Sequence[np.ndarray], smallest: float) -> list[list[Detection]]:
        """The faces in each RGB image, down to at least the `smallest` share of its shorter side."""


def distinct(faces: Sequence[Detection]) -> list[Detection]:
    """The most confident first, less each one that mostly overlaps a better one."""
    kept: list[Detection] = []
    for face in sorted(faces, key=lambda face: -face.confidence):
        if not any(_inside(face.box, other.box) for other in kept):
            kept.append(face)
    return kept


def _inside(box: np.ndarray, other: np.ndarray) -> bool:
    """Whether most of the smaller box lies in the larger."""
    overlap = (np.minimum(box[2:], other[2:]) - np.maximum(box[:2], other[:2]) + 1).clip(0).prod()
    return overlap > 0.7 * min((box[2:] - box[:2] + 1).prod(), (other[2:] - other[:2] + 1).prod())

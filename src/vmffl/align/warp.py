"""The five-point templates and the similarity warp onto them. Coordinates are (x, y), counted from 0."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np

TemplateName = Literal["112x96", "arcface"]

# Eyes, nose and mouth corners, left to right in the picture, as published: counted from 1.
_PUBLISHED = np.array(
    [[30.2946, 51.6963], [65.5318, 51.5014], [48.0252, 71.7366], [33.5493, 92.3655], [62.7299, 92.2041]]
)
# The mean of the same points in a detector's box, as shares of its width and height.
_POINTS_IN_BOX = np.array([[0.29, 0.39], [0.72, 0.39], [0.51, 0.59], [0.31, 0.75], [0.70, 0.75]])
_CENTRE_SHARE = 0.55


def _fit_similarity(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The least-squares rotation, scale and shift from `source` to `target`, as a 2×3 matrix."""
    start, end = source @ [1, 1j], target @ [1, 1j]
    centred = start - start.mean()
    turn = np.vdot(centred, end - end.mean()) / np.vdot(centred, centred)
    shift = end.mean() - turn * start.mean()
    return np.array([[turn.real, -turn.imag, shift.real], [turn.imag, turn.real, shift.imag]])


@dataclass(frozen=True)
class Geometry:
    """Where a crop template puts the five points."""

    height: int
    width: int
    offset: tuple[int, int]  # from the published points
    fits_backwards: bool  # MATLAB's cp2tform fits template → landmarks and inverts; ArcFace fits forwards

    @property
    def points(self) -> np.ndarray:
        return _PUBLISHED + self.offset

    def from_landmarks(self, landmarks: np.ndarray) -> np.ndarray | None:
        """The photograph → crop matrix from (5, 2) landmarks, NaN where unknown; None if too few remain."""
        known = np.isfinite(landmarks).all(axis=1)
        found, wanted = landmarks[known].astype(np.float64), self.points[known]
        if len(found) < 2 or np.ptp(found, axis=0).max() < 1:
            return None
        if self.fits_backwards:
            return cv2.invertAffineTransform(_fit_similarity(wanted, found))
        return _fit_similarity(found, wanted)

    def from_box(self, box: Sequence[float]) -> np.ndarray:
        left, top, right, bottom = box
        return _fit_similarity(_POINTS_IN_BOX * (right - left, bottom - top) + (left, top), self.points)

    def from_centre(self, height: int, width: int) -> np.ndarray:
        """The central 55% of the picture, where LFW has its faces; more if that would need enlarging."""
        whole = max(self.height / height, self.width / width)
        scale = max(whole, min(whole / _CENTRE_SHARE, 1))
        shift_x, shift_y = self.width - 1 - scale * (width - 1), self.height - 1 - scale * (height - 1)
        return np.array([[scale, 0, shift_x / 2], [0, scale, shift_y / 2]])

    def warp(self, image: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        step = min(int(1 / np.hypot(*matrix[0, :2])), *image.shape[:2])
        if step > 1:
            # Bilinear sampling alone would skip pixels of a large face and alias.
            height, width = image.shape[0] // step, image.shape[1] // step
            image = cv2.resize(
                image[: height * step, : width * step], (width, height), None, 0, 0, cv2.INTER_AREA
            )
            matrix = matrix @ np.array([[step, 0, (step - 1) / 2], [0, step, (step - 1) / 2], [0, 0, 1]])
        return cv2.warpAffine(image, matrix, (self.width, self.height), flags=cv2.INTER_LINEAR)

    def from_crop(self, crop: np.ndarray, source: "Geometry") -> np.ndarray:
        """Move a crop of another template onto this one. They differ by whole pixels, so none is scaled."""
        if source is self:
            return crop
        left, top = source.offset[0] - self.offset[0], source.offset[1] - self.offset[1]
        inside = crop[max(top, 0) : top + self.height, max(left, 0) : left + self.width]
        above, before = max(-top, 0), max(-left, 0)
        below, after = self.height - above - inside.shape[0], self.width - before - inside.shape[1]
        return cv2.copyMakeBorder(inside, above, below, before, after, cv2.BORDER_REPLICATE).reshape(
            self.height, self.width, -1
        )


GEOMETRIES: dict[TemplateName, Geometry] = {
    "112x96": Geometry(112, 96, offset=(-1, -1), fits_backwards=True),
    "arcface": Geometry(112, 112, offset=(8, 0), fits_backwards=False),
}
GEOMETRY_OF_SIZE = {(geometry.height, geometry.width): geometry for geometry in GEOMETRIES.values()}


def resized(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """The whole picture at this size, whatever its proportions."""
    shrinks = image.shape[0] > height or image.shape[1] > width
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR)

"""The five-point templates and the similarity warp onto them. Coordinates are (x, y), counted from 0."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np

TemplateName = Literal["112x96", "arcface"]

# The eyes, nose and mouth corners, from left to right in the image. As published, they count from 1.
_PUBLISHED = np.array(
    [[30.2946, 51.6963], [65.5318, 51.5014], [48.0252, 71.7366], [33.5493, 92.3655], [62.7299, 92.2041]]
)
# The mean position of the same points in a detector's box, as fractions of its width and height.
_POINTS_IN_BOX = np.array([[0.29, 0.39], [0.72, 0.39], [0.51, 0.59], [0.31, 0.75], [0.70, 0.75]])
# LFW has its faces in this central fraction of each image.
_CENTRE_SHARE = 0.55


@dataclass(frozen=True)
class Geometry:
    """The size of a crop, and the positions of the five landmarks in it.

    `from_landmarks`, `from_box` and `from_centre` each return the 2×3 matrix from image coordinates to crop
    coordinates, which `warp` applies.
    """

    height: int
    width: int
    offset: tuple[int, int]  # The x and y that are added to the published points.
    fits_backwards: bool  # MATLAB's cp2tform fits template → landmarks and inverts; ArcFace fits forwards.

    @property
    def points(self) -> np.ndarray:
        """The (5, 2) landmarks of an ideal crop."""
        return _PUBLISHED + self.offset

    def from_landmarks(self, landmarks: np.ndarray) -> np.ndarray | None:
        """Fit (5, 2) landmarks, with NaN where unknown. Return None unless two are a pixel or more apart."""
        is_known = np.isfinite(landmarks).all(axis=1)
        found = landmarks[is_known].astype(np.float64)
        wanted = self.points[is_known]
        if len(found) < 2 or np.ptp(found, axis=0).max() < 1:
            return None
        if self.fits_backwards:
            return cv2.invertAffineTransform(_fit_similarity(wanted, found))
        return _fit_similarity(found, wanted)

    def from_box(self, box: Sequence[float]) -> np.ndarray:
        """Fit the landmarks that an average face would have in this box."""
        left, top, right, bottom = box
        landmarks = _POINTS_IN_BOX * (right - left, bottom - top) + (left, top)
        return _fit_similarity(landmarks, self.points)

    def from_centre(self, height: int, width: int) -> np.ndarray:
        """Take the central 55% of an image of this size, or more if that part would have to be enlarged."""
        scale_of_whole = max(self.height / height, self.width / width)
        scale_of_centre = min(scale_of_whole / _CENTRE_SHARE, 1)
        scale = max(scale_of_whole, scale_of_centre)
        shift_x = (self.width - 1 - scale * (width - 1)) / 2
        shift_y = (self.height - 1 - scale * (height - 1)) / 2
        return np.array([[scale, 0, shift_x], [0, scale, shift_y]])

    def warp(self, image: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        """Return the crop that a 2×3 matrix takes from the image."""
        return warped(image, matrix, self.height, self.width)

    def from_crop(self, crop: np.ndarray, source: "Geometry") -> np.ndarray:
        """Move a crop of another template onto this one. They differ by whole pixels, so none is scaled."""
        if source is self:
            return crop
        left = source.offset[0] - self.offset[0]
        top = source.offset[1] - self.offset[1]
        padded = cut_out(crop, (left, top, left + self.width, top + self.height), cv2.BORDER_REPLICATE)
        assert padded is not None  # The templates overlap.
        return padded.reshape(self.height, self.width, -1)  # OpenCV drops the axis of a single channel.


GEOMETRIES: dict[TemplateName, Geometry] = {
    "112x96": Geometry(112, 96, offset=(-1, -1), fits_backwards=True),
    "arcface": Geometry(112, 112, offset=(8, 0), fits_backwards=False),
}
GEOMETRY_OF_SIZE = {(geometry.height, geometry.width): geometry for geometry in GEOMETRIES.values()}


def warped(image: np.ndarray, matrix: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return the image of this size that a 2×3 similarity matrix takes from an image."""
    image_height, image_width = image.shape[:2]
    scale = np.hypot(matrix[0, 0], matrix[0, 1])
    step = min(int(1 / scale), image_height, image_width)
    if step > 1:
        # Bilinear sampling alone would skip pixels of a large face and alias, so average blocks first.
        rows = image_height // step
        columns = image_width // step
        whole_blocks = image[: rows * step, : columns * step]
        image = cv2.resize(whole_blocks, (columns, rows), interpolation=cv2.INTER_AREA)
        block_centre = (step - 1) / 2
        to_full_size = np.array([[step, 0, block_centre], [0, step, block_centre], [0, 0, 1]])
        matrix = matrix @ to_full_size
    return cv2.warpAffine(image, matrix, (width, height), flags=cv2.INTER_LINEAR)


def resized(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return the whole image at this size, whatever its aspect ratio."""
    shrinks = image.shape[0] > height or image.shape[1] > width
    interpolation = cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR
    return cv2.resize(image, (width, height), interpolation=interpolation)


def cut_out(image: np.ndarray, box: Sequence[int], border: int) -> np.ndarray | None:
    """Return the pixels from a box's left and top up to its right and bottom, or None if it misses the image.

    The part beyond the image is filled according to `border`, which is one of OpenCV's border types.
    """
    left, top, right, bottom = box
    inside = image[max(top, 0) : max(bottom, 0), max(left, 0) : max(right, 0)]
    if inside.size == 0:
        return None
    above = max(-top, 0)
    below = bottom - top - above - inside.shape[0]
    before = max(-left, 0)
    after = right - left - before - inside.shape[1]
    if above or below or before or after:
        return cv2.copyMakeBorder(inside, above, below, before, after, border)
    return inside


def _fit_similarity(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the least-squares rotation, scale and shift from `source` to `target`, as a 2×3 matrix."""
    # With points as complex numbers, a similarity is the straight line `factor * point + shift`.
    start = source @ [1, 1j]
    end = target @ [1, 1j]
    centred = start - start.mean()
    factor = np.vdot(centred, end - end.mean()) / np.vdot(centred, centred)
    shift = end.mean() - factor * start.mean()
    return np.array([[factor.real, -factor.imag, shift.real], [factor.imag, factor.real, shift.imag]])

"""Detecting the small faces of a large image. It is searched one tile at a time, which bounds the memory."""

import math
from collections.abc import Iterator
from itertools import product

import numpy as np

from vmffl.align.detector import Detection, Detector

_TILE_SIDE = 1600
_OVERLAP = 200  # Neighbouring tiles share this many pixels, so a smaller face fits in one of them.
_EDGE = 4  # A box that comes this near to a cut may show only part of a face.


def detect_in_tiles(detector: Detector, image: np.ndarray) -> Iterator[Detection]:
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
    count = max(1, math.ceil((length - _OVERLAP) / (_TILE_SIDE - _OVERLAP)))
    stride = math.ceil((length - _OVERLAP) / count)
    return [slice(number * stride, (number + 1) * stride + _OVERLAP) for number in range(count)]


def _is_uncut(start: float, stop: float, span: slice, length: int) -> bool:
    """Return whether a box is clear of both ends of its span, apart from the image's own edges."""
    is_clear_before = span.start == 0 or start > span.start + _EDGE
    is_clear_after = span.stop >= length or stop < span.stop - _EDGE
    return is_clear_before and is_clear_after

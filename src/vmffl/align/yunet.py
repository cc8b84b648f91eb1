"""YuNet (Wu et al., 2023) through OpenCV, on the CPU."""

from collections.abc import Sequence
from functools import lru_cache, partial
from threading import get_ident
from typing import Any

import cv2
import numpy as np

from vmffl.align.detector import Confidences, Detection, distinct
from vmffl.devices import in_threads
from vmffl.published import published_file

_THRESHOLD = 0.6
# It knows faces of about 10 to 300 pixels, so a large picture is searched at several sizes.
_LONGER_SIDES, _SMALLEST_FACE = (320, 800, 1600), 16


@lru_cache(64)
def _network(path: str, thread: int) -> Any:
    """One for each thread, since it holds its input's size."""
    level = cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)  # it warns of its own defaults
    try:
        return cv2.FaceDetectorYN.create(path, "", (320, 320), _THRESHOLD)
    finally:
        cv2.utils.logging.setLogLevel(level)


class YuNet:
    confidences = Confidences(unlikely=0.7, sure=0.8, upright=0.9, far_more=1.25)

    def __init__(self) -> None:
        self._path = str(published_file("yunet"))

    def detect(self, images: Sequence[np.ndarray], smallest: float) -> list[list[Detection]]:
        return in_threads(partial(self._at_all_sizes, smallest=smallest), images)

    def _at_all_sizes(self, image: np.ndarray, smallest: float) -> list[Detection]:
        faces: list[Detection] = []
        for side in _LONGER_SIDES:
            scale = min(1, side / max(image.shape[:2]))
            faces += self._at(image, scale)
            if scale == 1 or scale * smallest * min(image.shape[:2]) >= _SMALLEST_FACE:
                break
        return distinct(faces)

    def _at(self, image: np.ndarray, scale: float) -> list[Detection]:
        size = np.maximum(np.rint(scale * np.array(image.shape[1::-1])), 1).astype(int)
        small = image if scale == 1 else cv2.resize(image, size.tolist(), interpolation=cv2.INTER_AREA)
        factor, network = image.shape[1::-1] / size, _network(self._path, get_ident())
        if size.min() < 2 * _SMALLEST_FACE:
            return []
        network.setInputSize(size.tolist())
        rows = network.detect(cv2.cvtColor(small, cv2.COLOR_RGB2BGR))[1]
        return [
            Detection(
                np.r_[row[:2], row[:2] + row[2:4]] * np.tile(factor, 2),
                (row[4:14].reshape(5, 2) + 0.5) * factor - 0.5,
                float(row[14]),
            )
            for row in (() if rows is None else rows)
        ]

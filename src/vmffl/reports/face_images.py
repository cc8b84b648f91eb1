"""Finding the images of embedded faces, for the reports of clusters and audits."""

import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from vmffl.align import Face
from vmffl.embeddings import Embeddings
from vmffl.images.folders import Locator, people_root
from vmffl.reports.thumbnails import Thumbnails

MOST_FACES_SHOWN = 10  # Of one cluster or identity.


def evenly_spaced(rows: np.ndarray) -> np.ndarray:
    """Return up to `MOST_FACES_SHOWN` of these rows, at equal steps from the first."""
    step = max(math.ceil(len(rows) / MOST_FACES_SHOWN), 1)
    return rows[::step]


class FaceImages:
    """Thumbnails of embedded faces whose images are under `root`. Without a root, there are none."""

    def __init__(self, faces: Embeddings, root: Path | None) -> None:
        self._faces = faces
        self._thumbnails = Thumbnails()
        self._locators = _locators(root)

    def thumbnails(self, rows: Iterable[int]) -> list[bytes]:
        """Return a PNG file for each of these faces whose image is found."""
        return self._thumbnails(self._face(row) for row in rows)

    def _face(self, row: int) -> Face:
        name = self._faces.names[row]
        boxes = self._faces.boxes
        box = None if boxes is None else tuple(boxes[row].tolist())
        return Face(name, self._find(name), box)

    def _find(self, name: str) -> Path | None:
        for locator in self._locators:
            path = locator.find(name)
            if path is not None:
                return path
        return None


def _locators(root: Path | None) -> list[Locator]:
    if root is None:
        return []
    if root.is_file():
        return [Locator(root.parent)]
    # Names may start at the root, or below outer folders that contain all the identities.
    return [Locator(root), Locator(people_root(root))]

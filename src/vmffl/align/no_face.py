"""Finding the crops of the images in which `vmffl align` found no face."""

import os
from collections.abc import Iterator
from pathlib import Path

from vmffl.images.folders import NO_FACE_FOLDER, Locator, walk_images


def no_face_folders(folder: Path) -> list[Path]:
    """Return the folders with the crops that would be in `folder` if their images showed a face.

    They are kept at the top of the output folder, which may be any number of levels above `folder`.
    """
    folder = folder.resolve()
    candidates = (top / NO_FACE_FOLDER / folder.relative_to(top) for top in (folder, *folder.parents))
    return list(filter(os.path.isdir, candidates))  # Path.is_dir raises an error for another user's folder.


def no_face_images(folder: Path) -> Iterator[str]:
    """Yield the names that those crops would have under `folder`."""
    for other in no_face_folders(folder):
        yield from walk_images(other)


class CropLocator(Locator):
    """A `Locator` that finds those crops even if its root is a subfolder of the output folder."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self._others = [Locator(folder) for folder in no_face_folders(root)]

    def find(self, name: str) -> Path | None:
        """Return the image's file, or None if there is none."""
        return super().find(name) or next(filter(None, (other.find(name) for other in self._others)), None)

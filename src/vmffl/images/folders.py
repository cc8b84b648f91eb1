"""Finding the images in a folder, and the file that a listed name refers to."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from vmffl.errors import InputError
from vmffl.files.reading import existing_folder
from vmffl.images.identities import is_wrapper
from vmffl.images.names import NameIndex, is_image_name

logger = logging.getLogger(__name__)
# `vmffl align` keeps the central crops of images without a face here. Only benchmarks look in it.
NO_FACE_FOLDER = ".no-face"
# Archives, operating systems and storage servers keep thumbnails, deleted files and snapshots in these.
_SYSTEM_FOLDERS = {
    *("__macosx", "$recycle.bin", "system volume information", "lost+found", "network trash folder"),
    *("@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "~snapshot"),
}
_MOST_INDEXED_FOLDERS = 1000


def walk_images(
    root: Path, prefix: str = "", report: Callable[[str], None] = logger.warning
) -> Iterator[str]:
    """Yield the images under `root` in a fixed order, as relative paths with `/` that follow `prefix`.

    `report` gets a message about each entry that cannot be used.
    """
    return _walk(existing_folder(root), _entries(root), prefix, frozenset(), report)


def list_images(root: Path) -> list[str]:
    """Return the images under `root`, of which there must be at least one."""
    names = list(walk_images(root))
    if not names:
        raise InputError(f"{root}: no images in this folder")
    return names


def wrappers(root: Path) -> list[Path]:
    """Return `root`, and then each folder within it that only wraps the data, as an archive's often does."""
    levels = [existing_folder(root)]
    with suppress(OSError):
        while inner := _wrapper_in(levels[-1]):
            if inner.resolve() in [level.resolve() for level in levels]:  # A link to a folder above.
                break
            levels.append(inner)
    return levels


def people_root(root: Path) -> Path:
    """Return the folder that holds the identities' folders, such as `download/lfw` for `download`."""
    return wrappers(root)[-1]


def no_face_folders(folder: Path) -> list[Path]:
    """Return the folders with the crops that would be in `folder` if their images showed a face.

    `vmffl align` keeps them at the top of its output folder, which may be any level above `folder`.
    """
    folder = folder.resolve()
    found = []
    for top in (folder, *folder.parents):
        candidate = top / NO_FACE_FOLDER / folder.relative_to(top)
        if os.path.isdir(candidate):  # noqa: PTH112 - a Path raises an error for another user's folder
            found.append(candidate)
    return found


def no_face_images(folder: Path) -> Iterator[str]:
    """Yield the names that the crops of images without a face would have under `folder`."""
    for other in no_face_folders(folder):
        yield from walk_images(other)


class Locator:
    """Finds the file of a listed name under a root, by the rule of `NameIndex`.

    It lists a folder only when a name in it is not spelled exactly, so it suits millions of files.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._folders = [root, *no_face_folders(root)]
        self._indices: dict[Path, NameIndex] = {}

    def find(self, name: str) -> Path | None:
        """Return the image's file, or None if there is none."""
        exact = self.root / name
        if os.path.isfile(exact):  # noqa: PTH113 - a Path raises an error for a name that is too long
            return exact
        for folder in self._folders:
            path = self._find_under(folder, name)
            if path is not None:
                return path
        return None

    def _find_under(self, path: Path, name: str) -> Path | None:
        for part in Path(name).parts:
            is_folder = os.path.isdir(path / part)  # noqa: PTH112
            match = part if is_folder else self._index_of(path).find(part, origin=path)
            if match is None:
                return None
            path /= match
        return path if path.is_file() else None

    def _index_of(self, folder: Path) -> NameIndex:
        if folder not in self._indices:
            if len(self._indices) > _MOST_INDEXED_FOLDERS:
                self._indices.clear()
            entries = _entries(folder) if folder.is_dir() else []
            self._indices[folder] = NameIndex(entry.name for entry in entries)
        return self._indices[folder]


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    os.stat(f"{folder}/.")  # noqa: PTH116 - a folder may allow listing its files, but not reaching them
    with os.scandir(folder) as entries:
        visible = [
            entry for entry in entries if entry.name[0] != "." and entry.name.lower() not in _SYSTEM_FOLDERS
        ]
    return sorted(visible, key=lambda entry: entry.name)


def _walk(
    folder: Path,
    entries: list[os.DirEntry[str]],
    prefix: str,
    above: frozenset[Path],
    report: Callable[[str], None],
) -> Iterator[str]:
    real = folder.resolve()
    if real in above:  # A link to a folder above.
        return
    for entry in entries:
        try:
            if entry.is_symlink():
                entry.stat()
            inside = _entries(Path(entry.path)) if entry.is_dir() else None
        except OSError as error:
            cause = "a broken symbolic link" if isinstance(error, FileNotFoundError) else error.strerror
            report(f"skipped {entry.path}: {cause}")
            continue
        if inside is not None:
            yield from _walk(Path(entry.path), inside, f"{prefix}{entry.name}/", above | {real}, report)
        elif is_image_name(entry.name) and entry.is_file():
            yield prefix + entry.name
        elif is_image_name(entry.name):
            report(f"skipped {entry.path}: not a regular file")


def _wrapper_in(folder: Path) -> Path | None:
    """Return the only subfolder with images, if it holds identities rather than one identity's images."""
    entries = _entries(folder)
    subfolders = [Path(entry.path) for entry in entries if entry.is_dir()]
    if len(subfolders) > 1:
        subfolders = list(islice(_folders_with_images(entries), 2))  # Two show that there are several.
    if len(subfolders) != 1:
        return None
    inside = _entries(subfolders[0])
    image_count = sum(is_image_name(entry.name) for entry in inside)
    folder_count = len(list(islice(_folders_with_images(inside), image_count + 1)))  # More change nothing.
    return subfolders[0] if is_wrapper(folder_count, image_count) else None


def _folders_with_images(entries: list[os.DirEntry[str]]) -> Iterator[Path]:
    for entry in entries:
        with suppress(OSError):
            if entry.is_dir() and any(walk_images(Path(entry.path), report=lambda message: None)):
                yield Path(entry.path)

"""Finding the pictures in a folder, and the file that a list's name stands for."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from vmffl.errors import InputError
from vmffl.files import existing_folder
from vmffl.images.people import is_wrapper

# Formats that cannot be decoded (HEIC) are listed too, so that they are reported rather than passed over.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff"),
    *(".pgm", ".ppm", ".pnm", ".jp2", ".gif", ".avif", ".heic", ".heif"),
)
# Where `vmffl align` keeps central crops of faceless photographs: hidden from training, found by benchmarks.
NO_FACE_FOLDER = ".no-face"


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not entry.name.startswith((".", "__MACOSX", "@eaDir"))]
    return sorted(visible, key=lambda entry: entry.name)


def walk_images(root: Path, prefix: str = "", above: frozenset[Path] = frozenset()) -> Iterator[str]:
    """The pictures under `root`, in a fixed order, as relative paths with `/`."""
    real = existing_folder(root).resolve()
    if real in above:  # a link back to a parent folder
        return
    for entry in _entries(root):
        if entry.is_dir():
            yield from walk_images(root / entry.name, f"{prefix}{entry.name}/", above | {real})
        elif is_image_name(entry.name):
            yield prefix + entry.name


def list_images(root: Path) -> list[str]:
    names = list(walk_images(root))
    if not names:
        raise InputError(f"{root}: no pictures in this folder")
    return names


def people_root(root: Path) -> Path:
    """Step into a lone wrapping folder, as archives unpack: `download/lfw/<person>` from `download`."""
    entries = _entries(existing_folder(root))
    folders = [Path(entry.path) for entry in entries if entry.is_dir()]
    if len(folders) != 1:
        return root
    inside = _entries(folders[0])
    pictures = sum(is_image_name(entry.name) for entry in inside)
    return people_root(folders[0]) if is_wrapper(sum(entry.is_dir() for entry in inside), pictures) else root


def loose(name: str) -> str:
    """A name less what copying and converting change: extension, letter case, accents' encoding, slashes."""
    name = unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./").casefold()
    return name.rpartition(".")[0] if is_image_name(name) else name


class Locator:
    """Finds a listed name under a root even if, as in a folder of crops, its extension differs."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._listings: dict[Path, dict[str, list[str]]] = {}

    def find(self, name: str) -> Path | None:
        exact = self.root / name
        if exact.is_file():
            return exact
        return self._find_loosely(self.root, name) or self._find_loosely(self.root / NO_FACE_FOLDER, name)

    def _find_loosely(self, path: Path, name: str) -> Path | None:
        for part in Path(name).parts:
            if (path / part).is_dir():
                path /= part
                continue
            listing = self._listing(path)
            # When a.jpg and a.png shared a folder, their crops are a.jpg.png and a.png.png.
            matches = listing.get(loose(f"{part}.png")) or listing.get(loose(part), [])
            if len(matches) > 1:
                raise InputError(f"{path}: '{part}' could be {' or '.join(matches)}")
            if not matches:
                return None
            path /= matches[0]
        return path if path.is_file() else None

    def _listing(self, folder: Path) -> dict[str, list[str]]:
        if folder not in self._listings:
            if len(self._listings) > 1000:
                self._listings.clear()
            listing = self._listings[folder] = {}
            for entry in _entries(folder) if folder.is_dir() else []:
                listing.setdefault(loose(entry.name), []).append(entry.name)
        return self._listings[folder]

"""Finding the pictures in a folder, and the file that a list's name stands for."""

import logging
import os
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from vmffl.errors import InputError
from vmffl.files import existing_folder
from vmffl.images.people import is_wrapper

logger = logging.getLogger(__name__)
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff"),
    *(".pgm", ".ppm", ".pnm", ".jp2", ".gif", ".avif", ".heic", ".heif"),
)
# Where `vmffl align` keeps central crops of faceless photographs: hidden from training, found by benchmarks.
NO_FACE_FOLDER = ".no-face"


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    os.stat(f"{folder}/.")  # noqa: PTH116 - a folder may allow listing its files, but not reaching them
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not entry.name.startswith((".", "__MACOSX", "@eaDir"))]
    return sorted(visible, key=lambda entry: entry.name)


def walk_images(
    root: Path, prefix: str = "", report: Callable[[str], object] = logger.warning
) -> Iterator[str]:
    """The pictures under `root`, in a fixed order, as relative paths with `/`."""
    return _walk(existing_folder(root), _entries(root), prefix, frozenset(), report)


def _walk(
    folder: Path,
    entries: list[os.DirEntry[str]],
    prefix: str,
    above: frozenset[Path],
    report: Callable[[str], object],
) -> Iterator[str]:
    real = folder.resolve()
    if real in above:  # a link back to a parent folder
        return
    for entry in entries:
        try:
            if entry.is_symlink():
                entry.stat()
            inside = _entries(Path(entry.path)) if entry.is_dir() else None
        except OSError as error:
            cause = "a link to nothing" if isinstance(error, FileNotFoundError) else error.strerror
            report(f"passed over {entry.path}: {cause}")
            continue
        if inside is not None:
            yield from _walk(Path(entry.path), inside, f"{prefix}{entry.name}/", above | {real}, report)
        elif is_image_name(entry.name) and entry.is_file():
            yield prefix + entry.name
        elif is_image_name(entry.name):
            report(f"passed over {entry.path}: not an ordinary file")


def list_images(root: Path) -> list[str]:
    names = list(walk_images(root))
    if not names:
        raise InputError(f"{root}: no pictures in this folder")
    return names


def wrappers(root: Path) -> list[Path]:
    """`root`, then each lone folder in it that only wraps the data, as archives unpack."""
    levels = [existing_folder(root)]
    with suppress(OSError):
        while True:
            folders = [Path(entry.path) for entry in _entries(levels[-1]) if entry.is_dir()]
            if len(folders) > 1:
                folders = list(islice(filter(_has_pictures, folders), 2))
            if len(folders) != 1 or folders[0].resolve() in [level.resolve() for level in levels]:
                break
            inside = _entries(folders[0])
            if not is_wrapper(
                sum(entry.is_dir() for entry in inside), sum(is_image_name(entry.name) for entry in inside)
            ):
                break
            levels.append(folders[0])
    return levels


def people_root(root: Path) -> Path:
    """Where the people's folders are: `download/lfw` from `download`."""
    return wrappers(root)[-1]


def _has_pictures(folder: Path) -> bool:
    with suppress(OSError):
        return any(walk_images(folder, report=len))
    return False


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
        if os.path.isfile(exact):  # noqa: PTH113 - a Path raises on a name that is too long
            return exact
        return self._find_loosely(self.root, name) or self._find_loosely(self.root / NO_FACE_FOLDER, name)

    def _find_loosely(self, path: Path, name: str) -> Path | None:
        for part in Path(name).parts:
            if os.path.isdir(path / part):  # noqa: PTH112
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

"""Finding a benchmark's lists and images, and reading its MATLAB and landmark files."""

import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.io import loadmat
from scipy.io.matlab import MatReadError

from vmffl.errors import InputError, setting
from vmffl.files.lists import read_rows
from vmffl.files.reading import existing_folder, find_list
from vmffl.images.folders import Locator, no_face_folders, wrappers

# How many parent folders are searched for a list. The images may lie deep inside a download.
_LEVELS_ABOVE_PROTOCOL = 1
_LEVELS_ABOVE_ROOT = 3


@dataclass(frozen=True)
class Location:
    """The paths and options that the user gave for a benchmark. It is the first argument of every reader.

    Attributes:
        root: The folder of the images, or None if it was not given.
        protocol: The list file or the folder of the lists. With None, the lists are searched for near `root`.
        subset: One of the subsets that the benchmark registered, or None for its default.
        frames: The maximum number of frames to use from each video, or None for all of them.
        names: The face names in the embeddings file, if that is evaluated instead of images.
        people: The identity of each of `names`, if the embeddings file stores identities.

    Example:
        >>> from pathlib import Path
        >>> from vmffl.benchmarks import Location
        >>> Path("download/images").mkdir(parents=True)
        >>> Path("download/pairs.txt").touch()
        >>> Location(root=Path("download/images")).need("pairs.txt").parent.name
        'download'
    """

    root: Path | None = None
    protocol: Path | None = None
    subset: str | None = None
    frames: int | None = None
    names: Sequence[str] | None = None
    people: Sequence[str] | None = None

    def find(self, *names: str) -> Path | None:
        """Search for a list file or a folder of lists.

        The search starts at `protocol` if that was given, and otherwise at `root`. If that is a file, it
        starts in the file's folder. It then tries any subfolders that only wrap the data, as those of an
        archive often do. Last, it tries one parent folder of `protocol`, or three of `root`.

        Args:
            *names: The relative paths to try in each folder, in order.

        Returns:
            The first path that exists, or None.

        Raises:
            InputError: Neither `protocol` nor `root` was given, or the starting path does not exist.
        """
        start = self.protocol or self.root
        if start is None:
            raise InputError(
                f"the benchmark needs its list, {names[0]}. Give the list with {setting('protocol')}, or "
                f"give {setting('root')} if the list is next to the images."
            )
        if not start.exists():
            raise InputError(f"{start}: no such file or folder")
        folder = start.absolute() if start.is_dir() else start.absolute().parent
        levels = _LEVELS_ABOVE_PROTOCOL if self.protocol else _LEVELS_ABOVE_ROOT
        return find_list(names, [*wrappers(folder), *folder.parents[:levels]])

    def need(self, *names: str) -> Path:
        """Search for a required list file or folder, in the same places as `find`.

        Args:
            *names: The relative paths to try in each folder, in order. An error mentions the first one.

        Returns:
            The first path that exists.

        Raises:
            InputError: None of the paths exists, or neither `protocol` nor `root` was given.
        """
        found = self.find(*names)
        if found is None:
            raise InputError(
                f"found no {names[0]} in or next to {self.protocol or self.root}. "
                f"Give its path with {setting('protocol')}."
            )
        return found

    def list_file(self, *names: str) -> Path:
        """Find the list of a benchmark that has a single list file.

        Args:
            *names: The usual relative paths of the list, as for `need`.

        Returns:
            `protocol` if it is a file, whatever its name. Otherwise, the result of `need`.

        Raises:
            InputError: The list was not found, or only outside the folder that `protocol` names.
        """
        if self.protocol is not None and self.protocol.is_file():
            return self.protocol
        path = self.need(*names)
        self.check_used([path])
        return path

    def check_used(self, lists: Iterable[Path]) -> None:
        """Make sure that a benchmark with several lists does not ignore `protocol`.

        Args:
            lists: The list files, or the folders of lists, that the reader uses.

        Raises:
            InputError: `protocol` was given, but it is none of them, and holds none of them.
        """
        if self.protocol is None:
            return
        given = os.path.abspath(self.protocol)  # noqa: PTH100 - a folder of lists may hold links
        used = [Path(os.path.abspath(path)) for path in lists]  # noqa: PTH100
        if not any(path.is_relative_to(given) for path in used):
            raise InputError(
                f"{self.protocol} would not be used: the benchmark would read {used[0]}. To use lists of "
                f"your own, give them the standard names in a folder, and give that as {setting('protocol')}"
            )

    def image_root(self, sample: str, *subfolders: str) -> Path | None:
        """Find the folder that the image paths in a benchmark's lists are relative to.

        Args:
            sample: The relative path of one image, or of one folder of images, from the lists.
            *subfolders: The subfolders of `root` in which the images usually are.

        Returns:
            The first folder that contains `sample`, out of `root` and `subfolders`. Folders that only wrap
            the data are searched too. If none contains it, the result is the first of `subfolders` that
            exists, or else `root`. It is None if an embeddings file was given without `root`.

        Raises:
            InputError: `root` is not a folder, or neither `root` nor an embeddings file was given.
        """
        if self.root is None:
            if self.names is None:
                raise InputError(f"give {setting('root')}, the folder of the benchmark's images")
            return None
        for base in wrappers(existing_folder(self.root)):
            for subfolder in ("", *subfolders):
                folder = base / subfolder
                is_folder = any((top / sample).is_dir() for top in (folder, *no_face_folders(folder)))
                if is_folder or Locator(folder).find(sample):
                    return folder
        # The sample is missing. The likeliest folder gives the clearest error about it.
        for subfolder in subfolders:
            if (self.root / subfolder).is_dir():
                return self.root / subfolder
        return self.root


@contextmanager
def matlab_variables(path: Path, description: str) -> Iterator[dict[str, np.ndarray]]:
    """Yield a file's variables. If any cannot be used, raise an `InputError` that names the file."""
    try:
        yield loadmat(path)
    except (ValueError, LookupError, TypeError, OSError, MatReadError, zlib.error) as error:
        raise InputError(f"{path}: truncated, or not {description} ({error!r})") from None


def read_points(path: Path, expected: str) -> np.ndarray:
    """Return (N, 2) points from a file with x and y on each line. `expected` describes a line in errors."""
    return np.array(list(read_rows(path, lambda cells: np.array(cells, float).reshape(2), expected)))

"""Finding a benchmark's lists and images from what the user named."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vmffl.errors import InputError
from vmffl.files import existing_folder
from vmffl.images.folders import Locator, wrappers
from vmffl.lists import find_list

# How many parent folders are searched for a list. The images may lie deep inside a download.
_LEVELS_ABOVE_PROTOCOL = 1
_LEVELS_ABOVE_ROOT = 3


@dataclass(frozen=True)
class Location:
    """Where the user said that a benchmark is.

    Attributes:
        root: The folder of its images.
        protocol: Its list file, or the folder of its lists.
        subset: One of the subsets that it registered.
        frames: The most frames to use of each video.
        names: The names in an embeddings file, which then stands in for the images.
        people: The identity of each of those names, if the file says.
        has_flags: Whether the user sets these with flags, rather than in a training config.
    """

    root: Path | None = None
    protocol: Path | None = None
    subset: str | None = None
    frames: int | None = None
    names: Sequence[str] | None = None
    people: Sequence[str] | None = None
    has_flags: bool = True

    def option(self, key: str) -> str:
        """Return what a message should call `root` or `protocol`: a flag, or a config key."""
        return f"--{key}" if self.has_flags else f"the key '{key}'"

    def find(self, *names: str) -> Path | None:
        """Find a list by its usual names, in or beside `protocol` if that was given, or else `root`."""
        start = self.protocol or self.root
        if start is None:
            raise InputError(
                f"give {self.option('protocol')} (the list, {names[0]}) or {self.option('root')} "
                "(the images, with it beside them)"
            )
        if not start.exists():
            raise InputError(f"{start}: no such file or folder")
        folder = start.absolute() if start.is_dir() else start.absolute().parent
        levels = _LEVELS_ABOVE_PROTOCOL if self.protocol else _LEVELS_ABOVE_ROOT
        return find_list(names, [*wrappers(folder), *folder.parents[:levels]])

    def need(self, *names: str) -> Path:
        """Find a list as `find` does, and raise an `InputError` if there is none."""
        found = self.find(*names)
        if found is None:
            raise InputError(
                f"found no {names[0]} in or beside {self.protocol or self.root}: "
                f"name it with {self.option('protocol')}"
            )
        return found

    def list_file(self, *names: str) -> Path:
        """Return the benchmark's one list. If `protocol` is a file, that is the list, whatever its name."""
        if self.protocol is not None and self.protocol.is_file():
            return self.protocol
        return self.need(*names)

    def image_root(self, sample: str, *subfolders: str) -> Path | None:
        """Return the root, or whichever of its usual subfolders holds the image or folder `sample`."""
        if self.root is None:
            if self.names is None:
                raise InputError(f"give {self.option('root')}, the folder of the benchmark's images")
            return None
        for base in wrappers(existing_folder(self.root)):
            for subfolder in ("", *subfolders):
                folder = base / subfolder
                if (folder / sample).is_dir() or Locator(folder).find(sample):
                    return folder
        # The sample is missing. The likeliest folder gives the clearest error about it.
        for subfolder in subfolders:
            if (self.root / subfolder).is_dir():
                return self.root / subfolder
        return self.root

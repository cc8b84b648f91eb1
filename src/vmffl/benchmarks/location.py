"""Finding a benchmark's lists and images from what the user named."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vmffl.errors import InputError
from vmffl.files import existing_folder
from vmffl.images.folders import Locator, wrappers
from vmffl.lists import find_list


@dataclass(frozen=True)
class Location:
    """Where the user said that a benchmark is."""

    root: Path | None = None
    protocol: Path | None = None
    subset: str | None = None
    frames: int | None = None  # at most this many of each video
    names: Sequence[str] | None = None  # of an embeddings file, which then stands in for the images
    people: Sequence[str] | None = None  # of those names, if the file says

    def find(self, *names: str) -> Path | None:
        """A list by its usual names: in or beside `protocol` if that was given, or else `root`."""
        start = self.protocol or self.root
        if start is None:
            raise InputError(
                f"give --protocol (the list, {names[0]}) or --root (the images, with it beside them)"
            )
        if not start.exists():
            raise InputError(f"{start}: no such file or folder")
        folder = start.absolute() if start.is_dir() else start.absolute().parent
        return find_list(names, [*wrappers(folder), *folder.parents[: 1 if self.protocol else 3]])

    def need(self, *names: str) -> Path:
        found = self.find(*names)
        if found is None:
            raise InputError(
                f"found no {names[0]} in or beside {self.protocol or self.root}: name it with --protocol"
            )
        return found

    def list_file(self, *names: str) -> Path:
        """The benchmark's one list: `protocol` itself, whatever it is called, if that is a file."""
        return self.protocol if self.protocol and self.protocol.is_file() else self.need(*names)

    def image_root(self, sample: str, *subfolders: str) -> Path | None:
        """The root, or whichever of its usual subfolders holds the picture or folder `sample`."""
        if self.root is None:
            if self.names is None:
                raise InputError("give --root, the folder of the benchmark's images")
            return None
        existing_folder(self.root)
        folders = [base / sub for base in wrappers(self.root) for sub in ("", *subfolders)]
        holding = (folder for folder in folders if (folder / sample).is_dir() or Locator(folder).find(sample))
        return next(
            holding, next((self.root / sub for sub in subfolders if (self.root / sub).is_dir()), self.root)
        )

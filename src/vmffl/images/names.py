"""The rule by which a name in a list, an embeddings file or a folder is matched to an image.

Two names match if they differ only in what copying and converting change: the extension, the letter case,
the encoding of accents and the kind of slash. The closest match wins, and a tie is an error.
"""

import unicodedata
from collections.abc import Iterable, Iterator
from functools import cached_property

from vmffl.errors import InputError
from vmffl.images.reading import IMAGE_SUFFIXES

IMAGE_HEADINGS = ("name", "filename", "file", "path", "image")  # In a table, over the names of images.
_EXAMPLES_OF_A_TIE = 3


def is_image_name(name: str) -> bool:
    """Return whether a name has the extension of an image."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def has_image_name(cells: list[str]) -> bool:
    """Return whether a table's row names an image, which a title or a header does not."""
    return any(map(is_image_name, cells))


def portable_path(name: str) -> str:
    """Return a path with forward slashes and without a leading `./`."""
    return name.replace("\\", "/").removeprefix("./")


def image_key(name: str) -> str:
    """Return the form that all spellings of an image's name share."""
    name = unicodedata.normalize("NFC", portable_path(name)).casefold()
    return name.rpartition(".")[0] if is_image_name(name) else name


def path_parts(name: str) -> list[str]:
    """Return a name's folders and then its file, whichever kind of slash it uses."""
    return portable_path(name).split("/")


def without_shared_folders(names: list[str]) -> list[str]:
    """Drop the folders that all names start with, which a user's list may call something else."""
    paths = [path_parts(name) for name in names]
    while paths and all(len(parts) > 1 and parts[0] == paths[0][0] for parts in paths):
        paths = [parts[1:] for parts in paths]
    return ["/".join(parts) for parts in paths]


class NameIndex:
    """The names of a set of images, in which other spellings can be looked up.

    With `any_start`, the two names need not start in the same folder: either may have leading folders that
    the other lacks.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._names = dict.fromkeys(names)  # An ordered set.

    def find(self, name: str, origin: object, any_start: bool = False) -> str | None:
        """Return the one name that `name` refers to, or None. An error about a tie starts with `origin`."""
        matches = self.matches(name, any_start)
        return _only_one(matches, name, origin) if matches else None

    def matches(self, name: str, any_start: bool = False) -> list[str]:
        """Return all the names that are equally the closest to `name`."""
        for ending in _endings(name) if any_start else [name]:
            if ending in self._names:
                return [ending]
            if matches := _closest(ending, self._by_key):
                return matches
        return _closest(name, self._by_ending) if any_start else []

    def folder_before(self, name: str, origin: object) -> str | None:
        """Return the fewest leading folders, such as `data/lfw/`, that `name` lacks to match, or None."""
        if self.matches(name):
            return ""
        ending = f"/{image_key(name)}"
        longer = [names[0] for key, names in self._by_key.items() if key.endswith(ending)]
        if not longer:
            return None
        depth = min(len(path_parts(match)) for match in longer)
        match = _only_one([match for match in longer if len(path_parts(match)) == depth], name, origin)
        return "/".join(path_parts(match)[: -len(path_parts(name))]) + "/"

    # These tables are built only when they are needed, because most names are spelled exactly.
    @cached_property
    def _by_key(self) -> dict[str, list[str]]:
        table: dict[str, list[str]] = {}
        for name in self._names:
            table.setdefault(image_key(name), []).append(name)
        return table

    @cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        table: dict[str, list[str]] = {}
        for key, names in self._by_key.items():
            for ending in _endings(key):
                table.setdefault(ending, []).extend(names)
        return table


def _only_one(matches: list[str], name: str, origin: object) -> str:
    if len(matches) > 1:
        candidates = " or ".join(matches[:_EXAMPLES_OF_A_TIE])
        raise InputError(f"{origin}: '{name}' could be {candidates}. Use a name that matches only one image.")
    return matches[0]


def _endings(name: str) -> Iterator[str]:
    """Yield the name, and then the name without each of its leading folders in turn."""
    yield name
    parts = path_parts(name)
    for start in range(1, len(parts)):
        yield "/".join(parts[start:])


def _closest(name: str, table: dict[str, list[str]]) -> list[str]:
    """Prefer a file of exactly this name, then its crop, and then the same name with any extension."""
    alike = table.get(image_key(name), [])
    parts = path_parts(unicodedata.normalize("NFC", name))
    spellings = {other: path_parts(unicodedata.normalize("NFC", other)) for other in alike}
    same_path = [other for other in alike if spellings[other] == parts]
    same_file = [other for other in alike if spellings[other][-1] == parts[-1]]
    # When a.jpg and a.png share a folder, `vmffl align` calls their crops a.jpg.png and a.png.png.
    crops = table.get(image_key(f"{name}.png"), [])
    return same_path or same_file or crops or alike

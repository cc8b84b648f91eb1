"""Reading the file of `--groups`, which puts identities or images into groups of the user's choosing."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vmffl.benchmarks import Benchmark
from vmffl.errors import InputError
from vmffl.evaluation.intervals import identities_of_templates
from vmffl.images.names import NameIndex, is_image_name, path_parts
from vmffl.images.people import person_key
from vmffl.lists import cells, from_cell, read_lines

NO_GROUP = ""
_LONGEST_LINE = 10_000  # characters


@dataclass(frozen=True)
class Groups:
    """Each template's group, and notes on what the file left out."""

    of_templates: np.ndarray
    notes: list[str]


class _Member(NamedTuple):
    """What a line puts into a group. An identity and an image may have the same name, such as `7`."""

    name: str
    is_image: bool


class _Members:
    """The identities and the images of a benchmark's templates."""

    def __init__(self, benchmark: Benchmark) -> None:
        self._identities = [person_key(identity) for identity in identities_of_templates(benchmark)]
        self._images = _without_shared_folders(
            [benchmark.faces[face].name for face in benchmark.first_faces()]
        )
        self._known_identities = set(self._identities) - {""}
        self._image_index = NameIndex(self._images)

    def find(self, cell: str, origin: str) -> _Member | None:
        """Return the identity that a cell names, or else the image."""
        if person_key(cell) in self._known_identities:
            return _Member(person_key(cell), is_image=False)
        # A cell without an extension that fits several images is probably not meant as an image.
        if not is_image_name(cell) and len(self._image_index.matches(cell, any_start=True)) != 1:
            return None
        image = self._image_index.find(cell, origin, any_start=True)
        return None if image is None else _Member(image, is_image=True)

    def groups_of_templates(self, groups: dict[_Member, str]) -> np.ndarray:
        """Return the group of each template's image, or else that of its identity."""
        of_templates = []
        for identity, image in zip(self._identities, self._images, strict=True):
            of_identity = groups.get(_Member(identity, is_image=False), NO_GROUP)
            of_templates.append(groups.get(_Member(image, is_image=True), of_identity))
        return np.array(of_templates)


def read_groups(path: Path, benchmark: Benchmark) -> Groups:
    """Read lines that each have an identity or an image, and its group."""
    if not (benchmark.folds or benchmark.trials):
        raise InputError(f"{benchmark.title}: groups need verification pairs, and this has none")
    members = _Members(benchmark)
    groups: dict[_Member, str] = {}
    first_spellings: dict[str, str] = {}
    unmatched = []
    for number, line in read_lines(path):
        origin = f"{path}, line {number}"
        row = [from_cell(cell) for cell in cells(line[:_LONGEST_LINE]) if cell]
        found = _find_member(row, members, origin)
        if found is None:
            if groups:  # A line before the first match is a heading.
                unmatched.append(line)
            continue
        if len(row) != 2:
            raise InputError(f"{origin}: expected a name and one group, found {line!r:.120}")
        column, member = found
        group = row[1 - column]
        group = first_spellings.setdefault(group.casefold(), group)
        if groups.setdefault(member, group) != group:
            raise InputError(f"{origin}: {row[column]} is in '{groups[member]}' already")
    if not groups:
        raise InputError(
            f"{path}: names nobody in {benchmark.title}, whose pictures are named like "
            f"{benchmark.faces[0].name}"
        )

    of_templates = members.groups_of_templates(groups)
    notes = []
    if unmatched:
        notes.append(
            f"{len(unmatched):,} lines of {path.name} match nobody here, such as {unmatched[0]!r:.60}."
        )
    if ungrouped := (of_templates == NO_GROUP).sum():
        notes.append(f"{ungrouped:,} of {len(of_templates):,} faces have no group.")
    return Groups(of_templates, notes)


def _find_member(row: list[str], members: _Members, origin: str) -> tuple[int, _Member] | None:
    """Return the first column that names an identity or an image, and what it names."""
    for column, cell in enumerate(row):
        if member := members.find(cell, origin):
            return column, member
    return None


def _without_shared_folders(names: list[str]) -> list[str]:
    """Drop the folders that all names start with, which the user's file may call something else."""
    paths = [path_parts(name) for name in names]
    while paths and all(len(parts) > 1 and parts[0] == paths[0][0] for parts in paths):
        paths = [parts[1:] for parts in paths]
    return ["/".join(parts) for parts in paths]

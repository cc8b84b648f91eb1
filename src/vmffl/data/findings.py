"""Reading the findings of `vmffl audit`, as the user has edited them, for `data.exclude`."""

import logging
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vmffl.data.sources import LabelledFaces
from vmffl.images.names import NameIndex
from vmffl.images.people import person_key
from vmffl.lists import cells, from_cell, read_lines, read_rows

logger = logging.getLogger(__name__)
_NAMES_AN_IMAGE = {"wrong_label": True, "duplicate": True, "same_person": False, "leak": False}
_LINES_SEARCHED_FOR_HEADER = 6
_LONGEST_HEADER = 10_000  # characters


class _Header(NamedTuple):
    line: int
    kind_column: int
    name_column: int


class _Row(NamedTuple):
    name: str
    is_image: bool  # If not, it names an identity.


def is_findings(path: Path) -> bool:
    """Return whether a file holds findings, rather than a list of identities."""
    return _find_header(path) is not None


def without_findings(faces: LabelledFaces, path: Path) -> LabelledFaces:
    """Return the faces without each row's `name`. A row's `other` is never left out."""
    rows = _read_findings(path)
    identities = [row.name for row in rows if not row.is_image]
    images = [row.name for row in rows if row.is_image]
    by_identity, unknown_identities = _faces_of_identities(faces, identities)
    by_image, unknown_images = _faces_of_images(faces, images, path)
    if unmatched := list(dict.fromkeys(unknown_identities + unknown_images)):
        logger.warning(
            f"{path}: {len(unmatched):,} of {len(rows):,} rows match nothing here, such as "
            f"{', '.join(map(repr, unmatched[:3]))}"
        )
    return faces.where(~(by_identity | by_image))


def _find_header(path: Path) -> _Header | None:
    for number, line in islice(read_lines(path), _LINES_SEARCHED_FOR_HEADER):
        row = [cell.lower() for cell in cells(line[:_LONGEST_HEADER])]
        if "kind" in row and "name" in row:
            return _Header(number, row.index("kind"), row.index("name"))
        if len(row) > 2 and row[0] in _NAMES_AN_IMAGE:  # The user has deleted the header.
            return _Header(number - 1, kind_column=0, name_column=1)
    return None


def _read_findings(path: Path) -> list[_Row]:
    header = _find_header(path)
    assert header is not None

    def parse(line: str) -> _Row:
        row = cells(line)
        kind = row[header.kind_column].lower()
        return _Row(from_cell(row[header.name_column]), _NAMES_AN_IMAGE[kind])

    lines = [(number, line) for number, line in read_lines(path) if number > header.line]
    if not lines:
        return []
    expected = f"a kind ({', '.join(_NAMES_AN_IMAGE)}) and a name"
    return list(read_rows(path, parse, expected, lines, most_headings=0))


def _faces_of_identities(faces: LabelledFaces, names: list[str]) -> tuple[np.ndarray, list[str]]:
    """Return a flag for each face of these identities, and the names that match no identity."""
    known = [person_key(identity) for identity in faces.people]
    listed = {person_key(name) for name in names}
    is_listed = np.array([key in listed for key in known], bool)
    unknown = listed.difference(known)
    return is_listed[faces.labels], [name for name in names if person_key(name) in unknown]


def _faces_of_images(faces: LabelledFaces, names: list[str], path: Path) -> tuple[np.ndarray, list[str]]:
    """Return a flag for each face of these images, and the names that match no image.

    The audit may have started in a wrapping folder, or have read the photographs of these crops.
    """
    if not names:
        return np.zeros(len(faces), bool), []
    listed = NameIndex(names)

    def may_be_listed(name: str) -> bool:
        spellings = {name, name.removesuffix(".png")}  # The crop of a.jpg may be a.jpg.png.
        return any(listed.matches(spelling, any_start=True) for spelling in spellings)

    # An index of millions of names would take gigabytes.
    index = NameIndex(filter(may_be_listed, faces.names()))
    matches = {name: index.find(name, path, any_start=True) for name in names}
    excluded = set(matches.values())
    is_excluded = np.fromiter((name in excluded for name in faces.names()), bool)
    return is_excluded, [name for name, match in matches.items() if match is None]

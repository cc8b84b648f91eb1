"""Reading `vmffl audit`'s findings, as the user has edited them, for `data.exclude`."""

import logging
from itertools import islice
from pathlib import Path

import numpy as np

from vmffl.data.sources import LabelledFaces
from vmffl.images.folders import loose
from vmffl.images.people import person_key
from vmffl.lists import cells, from_cell, read_lines, read_rows

logger = logging.getLogger(__name__)
_IS_PICTURE = {"wrong_label": True, "duplicate": True, "same_person": False, "leak": False}


def _header(path: Path) -> tuple[int, list[str]] | None:
    """Its line's number and its headings, which are the usual ones if the user has deleted that line."""
    for number, line in islice(read_lines(path), 6):
        row = [cell.lower() for cell in cells(line[:10_000])]
        if {"kind", "name"} <= set(row):
            return number, row
        if len(row) > 2 and row[0] in _IS_PICTURE:
            return number - 1, ["kind", "name"]
    return None


def is_findings(path: Path) -> bool:
    return _header(path) is not None


def without_findings(faces: LabelledFaces, path: Path) -> LabelledFaces:
    """Less each row's `name`, never its `other`."""
    start, header = _header(path) or (0, [])

    def parse(line: str) -> tuple[bool, str]:
        row = cells(line)
        return _IS_PICTURE[row[header.index("kind")].lower()], from_cell(row[header.index("name")])

    lines = [(number, line) for number, line in read_lines(path) if number > start]
    rows = (
        list(read_rows(path, parse, f"a kind ({', '.join(_IS_PICTURE)}) and a name", lines, 0))
        if lines
        else []
    )
    keys = np.array([person_key(name) for name in faces.people])
    people = {name: person_key(name) for is_picture, name in rows if not is_picture}
    kept = ~np.isin(keys, list(people.values()))[faces.labels]
    unmatched = [name for name, key in people.items() if key not in keys]

    # The audit may have started at a wrapping folder, or read the photographs of these crops.
    tails = {
        name: ["/".join(name.split("/")[n:]) for n in range(max(name.count("/"), 1))]
        for is_picture, name in rows
        if is_picture
    }
    wanted = {loose(tail) for own in tails.values() for tail in own}
    found: dict[str, dict[str, int]] = {}
    for index, name in enumerate(faces.names() if tails else ()):
        if (key := loose(name)) in wanted or (key := loose(key)) in wanted:
            found.setdefault(key, {})[name] = index
    for name, own in tails.items():
        matches = next((found[loose(tail)] for tail in own if loose(tail) in found), {})
        exact = [
            index for match, index in matches.items() if match in own or match.removesuffix(".png") in own
        ]
        kept[exact or list(matches.values())] = False
        unmatched += [] if matches else [name]
    if unmatched:
        logger.warning(
            f"{path}: {len(unmatched):,} of {len(rows):,} rows match nothing here, such as "
            f"{', '.join(map(repr, unmatched[:3]))}"
        )
    return faces.where(kept)

"""Leaving the findings of `vmffl audit` out of a training set, for `data.exclude`."""

import logging
from collections.abc import Iterable, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np
import numpy.typing as npt

from vmffl.data.sources import LabelledFaces
from vmffl.embeddings.arrays import components_of
from vmffl.embeddings.decisions import Kind
from vmffl.embeddings.embeddings import as_text
from vmffl.errors import InputError
from vmffl.files.lists import Table, read_table
from vmffl.images.identities import IdentityIndex, person_key
from vmffl.images.names import NameIndex

logger = logging.getLogger(__name__)

KINDS = get_args(Kind)
_HEADINGS = ("kind", "name", "other", "score")


class _Row(NamedTuple):
    """One row. `other` is empty if the user has deleted that column."""

    kind: str
    name: str
    other: str


class _Match(NamedTuple):
    """What a row's `name` and `other` refer to: labels of identities, or indices of faces."""

    kind: str
    names: list[int]
    others: list[int]


def is_findings(path: Path) -> bool:
    """Return whether a file holds findings, rather than a list of identities."""
    table = _open(path)
    return table.headed("kind", "other") is not None or any(_is_finding(row.cells) for row in table.sample)


def without_findings(faces: LabelledFaces, path: Path) -> LabelledFaces:
    """Return the faces without the image or identity that each row gives as its `name`.

    One copy of a duplicated image or identity is always kept, unless the identity is also in a test set.
    """
    rows = _read_findings(path)
    matches = _match_rows(rows, faces, path)
    unmatched = [row.name for row, match in zip(rows, matches, strict=True) if not match.names]
    if unmatched:
        logger.warning(
            f"{path}: {len(unmatched):,} of {len(rows):,} rows match no image or identity in the data, "
            f"such as {', '.join(map(repr, unmatched[:3]))}"
        )

    of_kind = {kind: [match for match in matches if match.kind == kind] for kind in KINDS}
    is_leaked = _named_in(of_kind["leak"], len(faces.people))
    one_person = _Copies(of_kind["same_person"], len(faces.people))
    is_dropped_identity = is_leaked | one_person.spare(is_dropped=is_leaked, is_leaked=is_leaked)

    # An image that is nearer to another folder of the same identity has the right label.
    wrong_labels = [
        match
        for match in of_kind["wrong_label"]
        if not one_person.links(faces.labels[match.names], match.others)
    ]
    is_dropped = is_dropped_identity[faces.labels] | _named_in(wrong_labels, len(faces))
    is_dropped |= _Copies(of_kind["duplicate"], len(faces)).spare(is_dropped, is_leaked[faces.labels])
    return faces.where(~is_dropped)


def _open(path: Path) -> Table:
    return read_table(path, _is_finding, _HEADINGS)


def _is_finding(cells: list[str]) -> bool:
    return len(cells) > 1 and any(cell.lower() in KINDS for cell in cells)


def _read_findings(path: Path) -> list[_Row]:
    table = _open(path)
    kind, name, other = (table.headed(heading) for heading in _Row._fields)
    if not table.headings and len(columns := table.others()) == len(_HEADINGS):
        kind, name, other, _ = columns
    if kind is None or name is None:
        raise InputError(
            f"{path}: findings need the columns `kind` and `name`, under those headings, as `vmffl audit` "
            "writes them. Delete rows from its file, but not columns"
        )
    rows = []
    for row in table.rows:
        table.check_width(row)
        if row.cell(kind).lower() not in KINDS or not row.cell(name):
            raise table.error(row, f"a kind ({', '.join(KINDS)}) and a name")
        rows.append(_Row(row.cell(kind).lower(), row.cell(name), row.cell(other)))
    return rows


def _named_in(matches: Iterable[_Match], count: int) -> np.ndarray:
    """Return a flag for each of `count` identities or faces: whether one of these rows has it as `name`."""
    is_named = np.zeros(count, bool)
    is_named[[index for match in matches for index in match.names]] = True
    return is_named


class _Copies:
    """The sets of identities, or of faces, that a chain of rows says are the same."""

    def __init__(self, matches: Sequence[_Match], count: int) -> None:
        self._is_named = _named_in(matches, count)
        links = [link for match in matches for link in product(match.names, match.others)]
        names, others = np.array(links, int).reshape(-1, 2).T
        self._set_of = components_of(names, others, count)
        self._linked = np.concatenate([others, names])  # An `other` is the first choice to stay.

    def links(self, first: npt.ArrayLike, second: npt.ArrayLike) -> bool:
        """Return whether one of the first indices is in the same set as one of the second."""
        first_sets = self._set_of[np.asarray(first, int)]
        second_sets = self._set_of[np.asarray(second, int)]
        return bool(np.isin(first_sets, second_sets).any())

    def spare(self, is_dropped: np.ndarray, is_leaked: np.ndarray) -> np.ndarray:
        """Return a flag for each row's `name`, except for one in each set that would otherwise lose all.

        `is_dropped` is what other findings leave out. A set with a leaked member need not keep any.
        """
        is_spare = self._is_named.copy()
        linked = self._linked
        stays = ~(is_spare | is_dropped)
        settled_sets = set(self._set_of[linked[stays[linked] | is_leaked[linked]]].tolist())
        for index in linked[~is_dropped[linked]]:
            if self._set_of[index] not in settled_sets:
                settled_sets.add(self._set_of[index])
                is_spare[index] = False
        return is_spare


def _match_rows(rows: Sequence[_Row], faces: LabelledFaces, path: Path) -> list[_Match]:
    index = IdentityIndex(faces.people)
    labels_by_key: dict[str | None, list[int]] = {}
    for label, identity in enumerate(faces.people):
        labels_by_key.setdefault(person_key(identity), []).append(label)

    def all_spellings(name: str) -> list[int]:
        return labels_by_key.get(index.key_of(name, path), [])

    def closest(name: str) -> list[int]:
        labels = all_spellings(name)
        return [label for label in labels if as_text(faces.people[label]) == as_text(name)] or labels

    image_names = [row.name for row in rows if row.kind in ("wrong_label", "duplicate")]
    image_names += [row.other for row in rows if row.kind == "duplicate" and row.other]
    faces_of_image = _faces_of_images(faces, image_names, path)
    matches = []
    for kind, name, other in rows:
        if kind == "leak":  # Every spelling of a test set's identity must go.
            matches.append(_Match(kind, all_spellings(name), []))
        elif kind == "same_person":
            matches.append(_Match(kind, closest(name), closest(other)))
        elif kind == "duplicate":
            matches.append(_Match(kind, faces_of_image[name], faces_of_image.get(other, [])))
        else:
            matches.append(_Match(kind, faces_of_image[name], closest(other)))
    return matches


def _faces_of_images(faces: LabelledFaces, names: list[str], path: Path) -> dict[str, list[int]]:
    """Return the indices of each name's faces. A list may have one image on several lines.

    The audit may have started in a wrapping folder, or have read the source images of these crops.
    """
    if not names:
        return {}
    listed = NameIndex(names)
    # An index of all names would take gigabytes for millions of them.
    candidates: dict[str, list[int]] = {}
    for index, name in enumerate(faces.names()):
        spellings = {name, name.removesuffix(".png")}  # The crop of a.jpg may be a.jpg.png.
        if any(listed.matches(spelling, any_start=True) for spelling in spellings):
            candidates.setdefault(name, []).append(index)
    images = NameIndex(candidates)
    found = {name: images.find(name, path, any_start=True) for name in names}
    return {name: [] if image is None else candidates[image] for name, image in found.items()}

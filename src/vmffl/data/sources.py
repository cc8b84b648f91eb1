"""Labelled faces from a folder, a list or a RecordIO file, as arrays, so that millions take little memory."""

import logging
import os
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from vmffl.align import Face, Status
from vmffl.data.recordio import RecordFile
from vmffl.errors import InputError
from vmffl.files.cells import is_missing_value, is_number, label_key
from vmffl.files.lists import PADDING, Row, Table, read_table
from vmffl.files.reading import existing_folder, file_stamp
from vmffl.images.folders import NO_FACE_FOLDER, Locator, list_images, people_root, walk_images
from vmffl.images.identities import people_of, person_in, refuse_splits
from vmffl.images.names import IMAGE_HEADINGS, IMAGE_SUFFIXES, has_image_name, is_image_name, path_parts

logger = logging.getLogger(__name__)

UNLABELLED = ""  # In a set that needs no labels, this stands for the identity of the images that have none.

_LABEL_HEADINGS = ("label", "identity", "person", "class", "subject", "personid", "classid", "subjectid")
# If these are its only cells, a path may contain spaces and commas without quotes, and a label spaces.
_PATH_AND_LABEL = re.compile(
    rf'(?P<path>[^"]+\.(?:{"|".join(suffix[1:] for suffix in IMAGE_SUFFIXES)}))'
    r'(?:(?: *[\t,;] *| +)(?P<label>[^\s,;"]+|[^\s\d,;"][^\t,;"]*))?',
    re.IGNORECASE,
)
# A program rounds a long number to this form, so different labels may have become equal.
_ROUNDED_NUMBER = re.compile(r"\d([.,]\d+)?[Ee]\+\d+")


class Store(Protocol):
    """Images by row number: files, a RecordIO file, or a user's dataset."""

    def name(self, row: int) -> str:
        """Return an image's name, without reading it."""

    def face(self, row: int) -> Face:
        """Return an image as a face to crop."""

    def stamps(self, rows: np.ndarray) -> Iterable[str]:
        """Return text for each row that changes whenever its image does. Raise if an image is missing."""


@dataclass(frozen=True)
class LabelledFaces(Sequence[Face]):
    """A selection of a store's images, each with an identity."""

    store: Store
    rows: np.ndarray  # Each face's row in the store.
    labels: np.ndarray  # Each face's position in `people`.
    people: list[str]  # The names of the identities, including any that have no face in this selection.

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Face:  # type: ignore[override]
        return self.store.face(int(self.rows[index]))

    def of_people(self, wanted: np.ndarray) -> "LabelledFaces":
        """Return the faces of some identities. `wanted` has a flag for each of `people`."""
        return self.where(wanted[self.labels])

    def where(self, kept: np.ndarray) -> "LabelledFaces":
        """Return some of the faces. `kept` has a flag for each."""
        if kept.all():
            return self
        return replace(self, rows=self.rows[kept], labels=self.labels[kept])

    def name(self, index: int) -> str:
        """Return a face's name, without reading its image."""
        return self.store.name(int(self.rows[index]))

    def names(self) -> Iterable[str]:
        """Return each face's name, without reading its image."""
        return map(self.store.name, self.rows.tolist())

    def stamps(self) -> Iterable[str]:
        """Return text for each face that changes whenever its image does."""
        return self.store.stamps(self.rows)


def indexed(store: Store, labels: Sequence[int] | np.ndarray, people: list[str]) -> LabelledFaces:
    """Return all of a store's images, with these positions in `people` as their labels."""
    rows = np.arange(len(labels), dtype=np.int32)
    return LabelledFaces(store, rows, np.asarray(labels, np.int32), people)


def open_source(
    root: Path,
    list_file: Path | None = None,
    aligned: bool | None = None,
    needs_labels: bool = True,
    noun: str = "identity",
) -> LabelledFaces:
    """Index a training set.

    Args:
        root: A folder with one subfolder per identity, a RecordIO file, a folder that holds `train.rec`, or
            the folder that the paths in `list_file` start from.
        list_file: A file with a path and a label on each line.
        aligned: Whether the images are already crops. By default, only those of a RecordIO file are.
        needs_labels: If not, images without an identity are kept too, as `UNLABELLED`.
        noun: What messages call the images of one label.
    """
    if list_file is not None:
        return _from_list(existing_folder(root), list_file, aligned, needs_labels)
    if root.suffix.lower() == ".rec" or (root / "train.rec").is_file():
        records = RecordFile(root / "train.rec" if root.is_dir() else root, aligned=aligned is not False)
        distinct, labels = np.unique(records.labels, return_inverse=True)
        return indexed(records, labels, [str(number) for number in distinct.tolist()])
    if not needs_labels:
        return _from_any_folder(root, aligned)
    return _from_folders(people_root(root), aligned, noun)


def _from_folders(root: Path, aligned: bool | None, noun: str) -> LabelledFaces:
    files = _Files(root, aligned)
    labels = array("i")
    numbers: dict[str, int] = {}  # Of the identities, in the order in which they are found.
    strays = []
    for name in walk_images(root):
        identity = person_in(name)
        if identity:
            files.append(name)
            labels.append(numbers.setdefault(identity, len(numbers)))
        else:
            strays.append(name)
    if not numbers:
        raise InputError(f"{root}: expected one subfolder per {noun}, as in {root / 'name' / '1.jpg'}")
    names = map(files.name, range(len(labels)))
    refuse_splits(root, numbers, ((name, person_in(name)) for name in names))
    if strays:
        logger.warning(
            f"{root}: left out {len(strays):,} images that are not in the subfolder of any {noun}, "
            f"such as {strays[0]}"
        )
    return indexed(files, labels, list(numbers))


def _from_any_folder(root: Path, aligned: bool | None) -> LabelledFaces:
    """Index every image under the root. Subfolders still count as identities, for lists and warnings."""
    files = _Files(root, aligned)
    names = list_images(root)
    for name in names:
        files.append(name)
    numbers: dict[str, int] = {}
    labels = [numbers.setdefault(identity, len(numbers)) for identity in people_of(names)]
    return indexed(files, labels, list(numbers))


def _from_list(root: Path, list_file: Path, aligned: bool | None, needs_labels: bool) -> LabelledFaces:
    """Index a list of paths and labels. The index in im2rec's lists is taken for a row number."""
    headings = IMAGE_HEADINGS + _LABEL_HEADINGS
    table = read_table(list_file, has_image_name, headings)
    if not table.sample:
        raise InputError(f"{list_file}: found no data lines. Expected 'path label'.")
    if table.separator == " " and table.first_column == 0 and table.headed(*_LABEL_HEADINGS) is None:
        table = replace(table, headings=["path", "label"])  # The words of a path do not count as columns.
        path_column = 0
    else:
        path_column = table.holding(is_image_name)
    label_column = table.remaining(_LABEL_HEADINGS, path_column)
    if label_column is None:
        label_column = table.width  # Its cells are all empty.

    files = _Files(root, aligned)
    labels = array("i")
    numbers: dict[str, int] = {}  # Of the list's labels, in the order in which they are found.
    numbers_by_cell: dict[str, int] = {}  # A list can have millions of lines, but far fewer labels.
    first_folders: dict[str, str] = {}
    width = max(table.width, label_column + 1)
    for row in table.rows:
        cells = row.cells
        if len(cells) != width or not is_image_name(cells[path_column]):
            cells = _untidy_cells(table, row, path_column) + [""] * width
        path = cells[path_column].replace("\\", "/")
        cell = cells[label_column]
        number = numbers_by_cell.get(cell)
        if number is None:
            parts = path_parts(path)
            folder = parts[-2] if len(parts) > 1 else ""
            label = UNLABELLED if is_missing_value(cell) and cell != folder else label_key(cell)
            if (needs_labels and label == UNLABELLED) or _ROUNDED_NUMBER.fullmatch(label):
                raise table.error(row, "'path label', with a label that is neither missing nor rounded")
            number = numbers_by_cell[cell] = numbers.setdefault(label, len(numbers))
            first_folders.setdefault(label, folder)
        files.append(path)
        labels.append(number)

    words = [label for label in numbers if label != UNLABELLED and not is_number(label)]
    if 0 < len(words) < len(numbers) / 2:
        logger.warning(
            f"{list_file}: most labels are numbers, but {len(words):,} are not, such as {words[0]!r:.60}. "
            "Each of these labels is treated as a separate identity."
        )
    # A numbered identity is named after its folder if no other shares it, so that lists of identities match.
    uses = Counter(first_folders.values())
    identities = [
        folder if is_number(label) and folder and uses[folder] == 1 else label
        for label, folder in first_folders.items()
    ]
    return indexed(files, labels, identities)


def _untidy_cells(table: Table, row: Row, path_column: int) -> list[str]:
    """Return the cells of a line that is too short, or whose path contains the separator."""
    if (
        path_column == 0
        and table.width <= 2
        and (match := _PATH_AND_LABEL.fullmatch(row.text.strip(PADDING)))
    ):
        return [match["path"], match["label"] or ""]
    if not is_image_name(row.cell(path_column)):
        raise table.error(row, "'path label'")
    table.check_width(row)
    return row.cells


def file_face(name: str, path: Path, aligned: bool | None, person: str = "") -> Face:
    """Describe an image file. A crop in which `vmffl align` found no face keeps that status."""
    if not aligned:
        return Face(name, path, person=person)
    status = Status.NO_FACE if NO_FACE_FOLDER in path.parts else Status.ALIGNED
    return Face(name, path, aligned_as=status, person=person)


class _Files:
    """A `Store` of the files under a root. Their names are packed end to end."""

    def __init__(self, root: Path, aligned: bool | None) -> None:
        self._locator = Locator(root)
        self._aligned = aligned
        self._packed_names = bytearray()
        self._boundaries = array("q", [0])

    def append(self, name: str) -> None:
        """Add a file by its path under the root."""
        self._packed_names += name.encode("utf-8", "surrogateescape")
        self._boundaries.append(len(self._packed_names))

    def name(self, row: int) -> str:
        """Return a file's path under the root."""
        start = self._boundaries[row]
        end = self._boundaries[row + 1]
        return self._packed_names[start:end].decode(errors="surrogateescape")

    def face(self, row: int) -> Face:
        """Return a file as a face to crop."""
        name = self.name(row)
        path = self._locator.find(name)
        if path is None:
            raise InputError(f"{self._locator.root / name}: no such file")
        return file_face(name, path, self._aligned)

    def stamps(self, rows: np.ndarray) -> Iterable[str]:
        """Yield the same text as `Face.stamp`, in a fraction of its time."""
        prefix = f"{self._locator.root.absolute()}{os.sep}"
        for row in rows.tolist():
            path = prefix + self.name(row)
            try:
                yield f"{path}:{file_stamp(path)}:{bool(self._aligned)}"
            except OSError:  # The file may exist under a slightly different name.
                yield self.face(row).stamp()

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
from vmffl.files.lists import cells, is_missing_value, plain_number, read_rows, separator_of
from vmffl.files.reading import existing_folder, file_stamp
from vmffl.images.folders import NO_FACE_FOLDER, Locator, list_images, people_root, walk_images
from vmffl.images.identities import people_of, person_in
from vmffl.images.names import is_image_name

logger = logging.getLogger(__name__)

UNLABELLED = ""  # In a set that needs no labels, this stands for the identity of the images that have none.

# MXNet's im2rec format: an index, a label that may end in ".000000", and a path.
_IM2REC = re.compile(
    r'"?\d+"?[\t,; ]+'
    r'"?(?P<label>\d+)(?:[.,]0*)?"?[\t,; ]+'
    r'"?(?P<path>[^\t"]+\.[A-Za-z]\w{2,3})"?'
)
# An unquoted path, which may contain spaces and ends with an extension, and then a label.
_PATH_AND_LABEL = re.compile(r"(?P<path>.*\.\w{3,4})[\s,;]+(?P<label>[^,;\t]+)")
# A spreadsheet rounds a long number to this form, so different labels may have become equal.
_ROUNDED_NUMBER = re.compile(r"\d([.,]\d+)?E\+\d+")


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
    root: Path, list_file: Path | None = None, aligned: bool | None = None, needs_labels: bool = True
) -> LabelledFaces:
    """Index a training set.

    Args:
        root: A folder with one subfolder per identity, a RecordIO file, a folder that holds `train.rec`, or
            the folder that the paths in `list_file` start from.
        list_file: A file with a path and a label on each line.
        aligned: Whether the images are already crops. By default, only those of a RecordIO file are.
        needs_labels: If not, images without an identity are kept too, as `UNLABELLED`.
    """
    if list_file is not None:
        return _from_list(existing_folder(root), list_file, aligned, needs_labels)
    if root.suffix.lower() == ".rec" or (root / "train.rec").is_file():
        records = RecordFile(root / "train.rec" if root.is_dir() else root, aligned=aligned is not False)
        distinct, labels = np.unique(records.labels, return_inverse=True)
        return indexed(records, labels, [str(number) for number in distinct.tolist()])
    if not needs_labels:
        return _from_any_folder(root, aligned)
    return _from_folders(people_root(root), aligned)


def _from_folders(root: Path, aligned: bool | None) -> LabelledFaces:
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
        raise InputError(f"{root}: expected one subfolder per identity, as in {root / 'person' / '1.jpg'}")
    if strays:
        logger.warning(
            f"{root}: left out {len(strays):,} images that are not in an identity's subfolder, "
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
    files = _Files(root, aligned)
    labels = array("i")
    numbers: dict[str, int] = {}  # Of the list's labels, in the order in which they are found.
    first_folders = {}
    separator = separator_of(list_file)
    rows = read_rows(list_file, lambda line: _parse_line(line, separator, needs_labels), "'path label'")
    for path, label in rows:
        if label not in numbers:
            numbers[label] = len(numbers)
            first_folders[label] = Path(path).parent.name
        files.append(path)
        labels.append(numbers[label])
    words = [label for label in numbers if label != UNLABELLED and not label.isdigit()]
    if 0 < len(words) < len(numbers) / 2:
        logger.warning(
            f"{list_file}: most labels are numbers, but {len(words):,} are not, such as {words[0]!r:.60}. "
            "Each of these labels is treated as a separate identity."
        )
    # A numbered identity is named after its folder if no other shares it, so that lists of identities match.
    uses = Counter(first_folders.values())
    identities = [
        folder if label.isdigit() and folder and uses[folder] == 1 else label
        for label, folder in first_folders.items()
    ]
    return indexed(files, labels, identities)


def _parse_line(line: str, separator: str, needs_label: bool) -> tuple[str, str]:
    """Return a line's path, with forward slashes, and its label. Raise a ValueError if it is not a row."""
    # A list can have millions of lines, so the usual form is tried first, without regular expressions.
    path, _, label = line.rpartition(" ")
    is_usual = label.isdigit() and is_image_name(path) and "\t" not in path
    if not is_usual:
        try:
            path, label = _split_any_form(line, separator)
        except ValueError:
            path = line.strip(' \t,;"')
            if needs_label or not is_image_name(path):
                raise
            return path.replace("\\", "/"), UNLABELLED
    is_plain_already = label.isascii() and label.isdigit() and label[0] != "0"
    return path.strip().replace("\\", "/"), label if is_plain_already else plain_number(label)


def _split_any_form(line: str, separator: str) -> tuple[str, str]:
    stripped = line.strip(" \t,;")
    match = _IM2REC.fullmatch(stripped)
    if match is None and '"' not in line:
        match = _PATH_AND_LABEL.fullmatch(stripped)
    if match is None:
        path, label = (cell for cell in cells(line, separator) if cell)
    else:
        path, label = match["path"], match["label"].strip()
    if not is_image_name(path) or is_missing_value(label) or _ROUNDED_NUMBER.fullmatch(label):
        raise ValueError(line)
    return path, label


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
        self._packed_names += name.encode(errors="surrogateescape")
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

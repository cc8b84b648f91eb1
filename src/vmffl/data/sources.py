"""An index of labelled faces. It holds arrays, not objects, so that millions take little memory."""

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
from vmffl.files import existing_folder, file_stamp
from vmffl.images.folders import NO_FACE_FOLDER, Locator, is_image_name, people_root, walk_images
from vmffl.images.people import person_in
from vmffl.lists import cells, read_rows

logger = logging.getLogger(__name__)


class Store(Protocol):
    def name(self, row: int) -> str: ...

    def face(self, row: int) -> Face: ...

    def stamps(self, rows: np.ndarray) -> Iterable[str]:
        """For each, text that changes whenever the picture does. Raises if one is missing."""


def file_face(name: str, path: Path, aligned: bool | None, person: str = "") -> Face:
    status = Status.NO_FACE if NO_FACE_FOLDER in path.parts else Status.ALIGNED
    return Face(name, path, aligned_as=status if aligned else None, person=person)


class _Files:
    """Names under a root, packed end to end."""

    def __init__(self, root: Path, aligned: bool | None) -> None:
        self._locator, self._aligned = Locator(root), aligned
        self._text, self._ends = bytearray(), array("q", [0])

    def append(self, name: str) -> None:
        self._text += name.encode(errors="surrogateescape")
        self._ends.append(len(self._text))

    def name(self, row: int) -> str:
        return self._text[self._ends[row] : self._ends[row + 1]].decode(errors="surrogateescape")

    def _path(self, name: str) -> Path:
        path = self._locator.find(name)
        if path is None:
            raise InputError(f"{self._locator.root / name}: no such file")
        return path

    def face(self, row: int) -> Face:
        name = self.name(row)
        return file_face(name, self._path(name), self._aligned)

    def stamps(self, rows: np.ndarray) -> Iterable[str]:
        """As `Face.stamp`, in a fraction of its time."""
        prefix = f"{self._locator.root.absolute()}{os.sep}"
        for row in rows.tolist():
            path = prefix + self.name(row)
            try:
                yield f"{path}:{file_stamp(path)}:{bool(self._aligned)}"
            except OSError:
                yield self.face(row).stamp()


@dataclass(frozen=True)
class LabelledFaces(Sequence[Face]):
    store: Store
    rows: np.ndarray  # in the store
    labels: np.ndarray  # into `people`
    people: list[str]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Face:  # type: ignore[override]
        return self.store.face(int(self.rows[index]))

    def of_people(self, wanted: np.ndarray) -> "LabelledFaces":
        """The faces of the people whose flag in `wanted` is set."""
        return self.where(wanted[self.labels])

    def names(self) -> Iterable[str]:
        return map(self.store.name, self.rows.tolist())

    def where(self, kept: np.ndarray) -> "LabelledFaces":
        return self if kept.all() else replace(self, rows=self.rows[kept], labels=self.labels[kept])

    def stamps(self) -> Iterable[str]:
        return self.store.stamps(self.rows)


def open_source(root: Path, list_file: Path | None = None, aligned: bool | None = None) -> LabelledFaces:
    """Index person/photo folders, a `path label` list under `root`, or a RecordIO file or its folder."""
    if list_file is not None:
        return _from_list(existing_folder(root), list_file, aligned)
    if root.suffix.lower() == ".rec" or (root / "train.rec").is_file():
        records = RecordFile(root / "train.rec" if root.is_dir() else root, aligned is not False)
        classes, labels = np.unique(records.labels, return_inverse=True)
        return indexed(records, labels, [str(number) for number in classes.tolist()])
    return _from_folders(people_root(root), aligned)


def indexed(store: Store, labels: Sequence[int] | np.ndarray, people: list[str]) -> LabelledFaces:
    return LabelledFaces(store, np.arange(len(labels), dtype=np.int32), np.asarray(labels, np.int32), people)


def _from_folders(root: Path, aligned: bool | None) -> LabelledFaces:
    files, labels = _Files(root, aligned), array("i")
    people: dict[str, int] = {}
    loose = []
    for name in walk_images(root):
        if person := person_in(name):
            files.append(name)
            labels.append(people.setdefault(person, len(people)))
        else:
            loose.append(name)
    if not people:
        raise InputError(
            f"{root}: expected one folder of photographs a person, as in {root / 'person' / '1.jpg'}"
        )
    if loose:
        logger.warning(
            f"{root}: left out {len(loose)} pictures that are in no person's folder, as {loose[0]}"
        )
    return indexed(files, labels, list(people))


# Index, label, path.
_IM2REC = re.compile(r'"?\d+"?[\t,; ]+"?(\d+)(?:[.,]0*)?"?[\t,; ]+"?([^\t"]+\.[A-Za-z]\w{2,3})"?')
_PATH_AND_LABEL = re.compile(r"(.*\.\w{3,4})[\s,;]+([^,;\t]+)")


def _path_and_label(line: str) -> tuple[str, str]:
    path, _, label = line.rpartition(" ")
    if not (label.isdigit() and is_image_name(path)) or "\t" in path:
        if listed := _IM2REC.fullmatch(line.strip(" \t,;")):
            line = f'"{listed[2]}" {listed[1]}'
        match = None if '"' in line else _PATH_AND_LABEL.fullmatch(line.strip(" \t,;"))
        path, label = match.groups() if match else filter(None, cells(line))
        if not is_image_name(path):
            raise ValueError(path)
    label = label.strip()
    if number := re.fullmatch(r"0*(\d+)(\.0*)?", label) if not label.isdigit() or label[0] == "0" else None:
        label = number[1]  # 007 and 7.0 are 7
    return path.strip().replace("\\", "/"), label


def _from_list(root: Path, list_file: Path, aligned: bool | None) -> LabelledFaces:
    files, labels = _Files(root, aligned), array("i")
    numbers: dict[str, int] = {}
    folders = []
    for path, label in read_rows(list_file, _path_and_label, "'path label'"):
        if label not in numbers:
            numbers[label] = len(numbers)
            folders.append(Path(path).parent.name)
        files.append(path)
        labels.append(numbers[label])
    # A numbered person goes by their folder's name where it is theirs alone, so lists of people match.
    uses = Counter(folders)
    people = [
        folder if label.isdigit() and folder and uses[folder] == 1 else label
        for label, folder in zip(numbers, folders, strict=True)
    ]
    return indexed(files, labels, people)

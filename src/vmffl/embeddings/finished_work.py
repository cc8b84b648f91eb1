"""The work that `vmffl embed` need not repeat: the blocks of an interrupted job, and its earlier output.

Both know an image by a key, which changes whenever the image, the model or the settings do.
"""

import json
import math
import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from vmffl.embeddings.embeddings import Embeddings
from vmffl.embeddings.npz import NUMBER_COLUMNS, TEXT_COLUMNS, read_arrays, write_embeddings
from vmffl.errors import InputError
from vmffl.files.cache import look_up
from vmffl.files.writing import remove_partial_copies, write_in_locked_folder

UNKNOWN = -1  # The number of faces in an image that has not been read, or could not be.

_LOCK = ".lock"
# Only files with such names are ever removed. The second kind is left by a process that was killed.
_OWN_FILE = re.compile(r"[0-9a-f]{64}\.(npz|json)|\.partial")


class BlockNotes(NamedTuple):
    """The number of faces in each of a block's images, and the name, status and problem of unusable ones."""

    face_counts: list[int]
    skipped: list[list[str]]


class FinishedBlocks:
    """A folder with two files for each block of images: its embeddings, and its notes."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @classmethod
    @contextmanager
    def beside(cls, output: Path) -> Iterator["FinishedBlocks"]:
        """Lock this output's folder against other jobs. It is removed afterwards if it is empty."""
        folder = _folder_of(output)
        folder.mkdir(0o700, parents=True, exist_ok=True)  # The output itself may be private.
        lock = FileLock(folder / _LOCK, timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"{output}: another `vmffl embed` is writing this file") from None
        try:
            yield cls(folder)
        finally:
            lock.release()
            with suppress(OSError):
                (folder / _LOCK).unlink(missing_ok=True)
                folder.rmdir()

    def has(self, key: str) -> bool:
        """Return whether the block is stored and undamaged."""
        try:
            self.faces(key)
        except (OSError, ValueError, TypeError):
            return False
        return True

    def put(self, key: str, faces: Embeddings | None, notes: BlockNotes) -> None:
        """Store a block. `faces` is None if all its images were skipped."""
        if faces is not None:
            write_embeddings(self._folder / f"{key}.npz", [faces])
        # This file is written last, and so marks the block as finished.
        write_in_locked_folder(self._folder / f"{key}.json", json.dumps(notes._asdict()).encode())

    def faces(self, key: str) -> Embeddings | None:
        """Return a block's embeddings, if it has any."""
        return Embeddings.load(self._folder / f"{key}.npz") if max(self.notes(key).face_counts) > 0 else None

    def notes(self, key: str) -> BlockNotes:
        """Return a block's notes."""
        return BlockNotes(**json.loads((self._folder / f"{key}.json").read_bytes()))

    def clear(self) -> None:
        """Remove every block, including those of an earlier job with other settings."""
        remove_partial_copies(self._folder)
        for path in self._folder.iterdir():
            if _OWN_FILE.fullmatch(path.name):
                path.unlink()


def _folder_of(output: Path) -> Path:
    return output.with_name(f"{output.name}.unfinished")


def remove_leftovers(path: Path) -> None:
    """Remove the faces that an interrupted `vmffl embed` left beside an embeddings file."""
    if _folder_of(path).exists():
        with suppress(InputError), FinishedBlocks.beside(path) as blocks:  # A running job keeps its blocks.
            blocks.clear()


class EarlierOutput:
    """The file that `vmffl embed` is about to replace. Its faces are read only as they are needed.

    The file lists the key and the number of faces of every image that was examined, in the order of its rows.
    """

    def __init__(self, path: Path, files: ExitStack) -> None:
        """`files` closes the file. One that is missing, damaged or from another writer has no images."""
        self._columns: dict[str, _Column] = {}
        keys = np.zeros(1, "S16")
        face_counts = np.array([UNKNOWN])
        with suppress(InputError, KeyError, ValueError, zipfile.BadZipFile):
            images = read_arrays(path, ["image_keys", "face_counts"])
            listed = images["image_keys"], images["face_counts"]
            archive = files.enter_context(zipfile.ZipFile(path))
            if archive.testzip() is None:
                for key in *TEXT_COLUMNS, *NUMBER_COLUMNS:
                    if f"{key}.npy" in archive.namelist():
                        self._columns[key] = _Column(files.enter_context(archive.open(f"{key}.npy")))
                keys, face_counts = listed
        order = np.argsort(keys)
        self._keys = keys[order]
        self._face_counts = face_counts[order]
        self._last_rows = np.cumsum(face_counts.clip(min=0))[order]

    def face_counts(self, keys: np.ndarray) -> np.ndarray:
        """Return the number of faces of each of these images, or `UNKNOWN` if it must be embedded."""
        places, is_listed = look_up(keys, self._keys)
        return np.where(is_listed, self._face_counts[places], UNKNOWN)

    def faces(self, keys: np.ndarray) -> Embeddings:
        """Return the faces of these images, each of which must have some."""
        places, _ = look_up(keys, self._keys)
        ends = self._last_rows[places]
        rows = np.concatenate(list(map(np.arange, ends - self._face_counts[places], ends)))
        columns: dict[str, Any] = {key: column.read(rows) for key, column in self._columns.items()}
        return Embeddings(**columns)


class _Column:
    """An array in the archive. Its rows are best read in ascending order, because seeking back is slow."""

    def __init__(self, member: Any) -> None:
        np.lib.format.read_magic(member)
        shape, _, self._dtype = np.lib.format.read_array_header_1_0(member)
        self._member = member
        self._start = member.tell()
        self._row_shape = shape[1:]
        self._row_bytes = math.prod(self._row_shape) * self._dtype.itemsize

    def read(self, rows: np.ndarray) -> np.ndarray:
        """Return these rows."""
        data = bytearray()
        for run in np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1):
            self._member.seek(self._start + int(run[0]) * self._row_bytes)
            data += self._member.read(len(run) * self._row_bytes)
        return np.frombuffer(data, self._dtype).reshape(len(rows), *self._row_shape)

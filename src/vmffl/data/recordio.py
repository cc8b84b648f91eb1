"""InsightFace's MXNet RecordIO files, read without MXNet."""

import os
import struct
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from threading import get_ident
from typing import BinaryIO

import numpy as np

from vmffl.align import Face, Status
from vmffl.errors import InputError
from vmffl.files import existing_file, identity
from vmffl.lists import read_integers

_MAGIC = struct.pack("<I", 0xCED7230A)
_CHUNK = struct.Struct("<4sI")  # magic; part flag in the top 3 bits and length in the rest
_HEADER = struct.Struct("<IfQQ")  # number of extra labels, label, two ids
_WHOLE, _LAST = 0, 3
_LABEL_BYTES = _HEADER.size + 4


@lru_cache(16)
def _opened(path: str, version: str, process: int, thread: int) -> BinaryIO:
    """A handle for each reader, since a shared one has a shared position."""
    return Path(path).open("rb", buffering=0)


class RecordFile:
    """The images of a `.rec` file, in key order, through the `.idx` beside it."""

    def __init__(self, path: Path, aligned: bool = True) -> None:
        self._path, self._status = path, Status.ALIGNED if aligned else None
        self._absolute = str(path.absolute())
        self._size, self._identity = existing_file(path).stat().st_size, identity(path)
        index = read_integers(path.with_suffix(".idx"), 2, "'key offset'", np.int64)
        self._keys, self._offsets = index[np.argsort(index[:, 0], kind="stable")].T
        self.record(int(self._offsets.argmax()))  # finds a truncated file now, not in mid-training
        header, image = self.record(0)
        ranges = []
        if self._keys[0] == 0 and len(header) > 1 and not image:  # key 0 says where the images and people end
            end, last = np.searchsorted(self._keys, header[:2])
            ranges = [self.record(row)[0][:2] for row in range(end, last)]
            self._keys, self._offsets = self._keys[1:end], self._offsets[1:end]
        if not len(self._keys):
            raise InputError(f"{path}: holds no images")
        self.labels = self._labels(ranges)

    def _labels(self, ranges: list[tuple[float, ...]]) -> np.ndarray:
        """From the people's ranges of keys where those hold: reading every label reads the whole file."""
        if ranges and all(len(keys) == 2 for keys in ranges):
            starts, stops = np.searchsorted(self._keys, np.array(ranges)).T
            if [0, *stops] == [*starts, len(self._keys)] and (stops > starts).all():
                firsts = [self._label(row) for row in starts]
                if firsts == [self._label(row - 1) for row in stops]:
                    return np.repeat(firsts, stops - starts)
        return np.fromiter(map(self._label, range(len(self._keys))), np.int64, len(self._keys))

    def record(self, row: int) -> tuple[tuple[float, ...], bytes]:
        """A record's labels and its encoded image."""
        offset, parts = int(self._offsets[row]), []
        while True:
            magic, word = _CHUNK.unpack(self._read(row, offset, _CHUNK.size))
            if magic != _MAGIC:
                raise self._damaged(row)
            length = word & (1 << 29) - 1
            parts.append(self._read(row, offset + _CHUNK.size, length))
            offset += _CHUNK.size + length + -length % 4
            if word >> 29 in (_WHOLE, _LAST):
                break
        payload = _MAGIC.join(parts)  # the writer splits a record wherever it holds the magic
        try:
            count, label, _, _ = _HEADER.unpack_from(payload)
            labels = struct.unpack_from(f"<{count}f", payload, _HEADER.size) if count else (label,)
        except struct.error:
            raise self._damaged(row) from None
        return labels, payload[_HEADER.size + 4 * count :]

    def face(self, row: int) -> Face:
        return Face(f"{self._path.name}#{self._keys[row]}", self.record(row)[1], aligned_as=self._status)

    def identities(self, rows: np.ndarray) -> Iterable[bytes]:
        return f"{identity(self._path)}:{self._status}".encode(), self._offsets[rows].tobytes()

    def _label(self, row: int) -> int:
        start = self._read(row, int(self._offsets[row]), _CHUNK.size + _LABEL_BYTES)
        magic, word, count, scalar, _, _, first = struct.unpack("<4sIIfQQf", start)
        label = (
            (first if count else scalar)
            if magic == _MAGIC and word >> 29 == _WHOLE
            else self.record(row)[0][0]
        )
        if not 0 <= label <= 2**24:
            raise self._damaged(row)
        return int(label)

    def _read(self, row: int, offset: int, length: int) -> bytes:
        if not 0 <= offset <= self._size - length:
            raise self._damaged(row)
        file = _opened(self._absolute, self._identity, os.getpid(), get_ident())
        file.seek(offset)
        return file.read(length)

    def _damaged(self, row: int) -> InputError:
        return InputError(
            f"{self._path}: no whole record at byte {self._offsets[row]} (key {self._keys[row]}): "
            "the file is truncated or damaged, or the .idx is another file's"
        )

"""InsightFace's MXNet RecordIO files, read without MXNet."""

import struct
from bisect import bisect_left
from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np

from vmffl.align import Face, Status
from vmffl.errors import InputError
from vmffl.files import existing_file, file_stamp, kept_open
from vmffl.lists import read_integers

_MAGIC = struct.pack("<I", 0xCED7230A)
_CHUNK = struct.Struct("<4sI")  # magic; part flag in the top 3 bits and length in the rest
_HEADER = struct.Struct("<IfQQ")  # number of extra labels, label, two ids
_WHOLE, _LAST = 0, 3
_EXACT_KEYS = 2**24
_LABEL_BYTES = _HEADER.size + 4


class RecordFile:
    """The images of a `.rec` file, in key order, through the `.idx` beside it."""

    def __init__(self, path: Path, aligned: bool = True) -> None:
        self._path, self._status = path, Status.ALIGNED if aligned else None
        self._absolute = str(path.absolute())
        self._size, self._identity = existing_file(path).stat().st_size, file_stamp(path)
        index = read_integers(path.with_suffix(".idx"), 2, "'key offset'", np.int64)
        self._keys, self._offsets = index[np.argsort(index[:, 0], kind="stable")].T
        is_whole = self._record(int(self._offsets.argmax()))[2] >= self._size  # or raises, if the file is cut
        header, image = self.record(0)
        # A header says where images and people end.
        has_header = self._keys[0] == 0 and len(header) > 1 and not image
        # Its numbers are float32, and so rounded past 2²⁴.
        if not is_whole or (has_header and np.float32(self._keys[-1] + 1) < header[1]):
            raise InputError(
                f"{path.with_suffix('.idx')} is cut short: it does not list all the records of {path.name}"
            )
        ranges = []
        if has_header:
            rows = range(len(self._keys))
            end = bisect_left(rows, True, lo=1, key=lambda row: not self.record(row)[1])
            end = (
                end
                if np.float32(self._keys[end - 1] + 1) == header[0]
                else int(np.searchsorted(self._keys, header[0]))
            )
            ranges = [self.record(row)[0][:2] for row in rows[end:]]
            self._keys, self._offsets = self._keys[1:end], self._offsets[1:end]
        if not len(self._keys):
            raise InputError(f"{path}: holds no images")
        known = self._labels_in([keys for keys in ranges if len(keys) == 2 and keys[1] < _EXACT_KEYS])
        rest = np.fromiter(map(self._label, range(len(known), len(self._keys))), np.int64)
        self.labels = np.concatenate([known, rest])

    def _labels_in(self, ranges: list[tuple[float, ...]]) -> np.ndarray:
        """The first labels, by the people's ranges of keys if those hold: reading each one is slow."""
        if ranges:
            starts, stops = np.searchsorted(self._keys, np.array(ranges)).T
            if [0, *stops[:-1]] == [*starts] and (stops > starts).all():
                firsts = [self._label(row) for row in starts]
                if firsts == [self._label(row - 1) for row in stops]:
                    return np.repeat(firsts, stops - starts)
        return np.empty(0, np.int64)

    def record(self, row: int) -> tuple[tuple[float, ...], bytes]:
        """A record's labels and its encoded image."""
        return self._record(row)[:2]

    def _record(self, row: int) -> tuple[tuple[float, ...], bytes, int]:
        """Also where it ends."""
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
        return labels, payload[_HEADER.size + 4 * count :], offset

    def name(self, row: int) -> str:
        return f"{self._path.name}#{self._keys[row]}"

    def face(self, row: int) -> Face:
        name, encoded = self.name(row), self.record(row)[1]
        if self._status is None or not encoded:
            return Face(name, encoded, aligned_as=self._status)
        # As MXNet decodes them. On a picture this small, Pillow's opening takes longer than the decoding.
        pixels = cv2.imdecode(
            np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
        )
        return Face(name, b"" if pixels is None else pixels, aligned_as=self._status)

    def stamps(self, rows: np.ndarray) -> Iterable[str]:
        return (
            f"{self._absolute}:{self._identity}:{self._status}:{offset}" for offset in self._offsets[rows]
        )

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
        file = kept_open(self._absolute, self._identity)
        file.seek(offset)
        return file.read(length)

    def _damaged(self, row: int) -> InputError:
        return InputError(
            f"{self._path}: no whole record at byte {self._offsets[row]} (key {self._keys[row]}): "
            "the file is truncated or damaged, or the .idx is another file's"
        )

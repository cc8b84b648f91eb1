"""InsightFace's MXNet RecordIO files, read without MXNet.

A `.rec` file is a sequence of records, and the `.idx` file beside it gives each record's key and offset. A
record is stored as one or more chunks. Its payload is a header, an optional array of labels, and an image.

InsightFace usually adds records that have no image. The one with key 0 is a summary, whose two labels are
the keys at which the images and the identity records end. Each identity record gives its images' key range.
"""

import struct
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from vmffl.align import Face, Status
from vmffl.errors import InputError
from vmffl.files.lists import read_integers
from vmffl.files.reading import existing_file, file_stamp, kept_open

_MAGIC = struct.pack("<I", 0xCED7230A)
# A chunk starts with the magic and a word, which has its kind in the top 3 bits and its length in the rest.
_CHUNK = struct.Struct("<4sI")
_LENGTH_BITS = 29
_LENGTH_MASK = 2**_LENGTH_BITS - 1
_WHOLE_RECORD = 0
_LAST_PART = 3
_ALIGNMENT = 4  # Chunks are padded to a multiple of this many bytes.
# The length of the label array, the label to use if there is no array, and two ids.
_HEADER = struct.Struct("<IfQQ")
_LABEL_BYTES = 4
# The fields of _CHUNK and _HEADER, and the first label of the array.
_RECORD_START = struct.Struct("<4sI IfQQ f")
_FLOAT32_EXACT = 2**24  # Labels are float32, which rounds whole numbers above this.


class Record(NamedTuple):
    """A record's labels and its encoded image, which is empty in a summary or an identity record."""

    labels: tuple[float, ...]
    image: bytes


class RecordFile:
    """A `Store` of the images of a `.rec` file, in key order. `labels` has each one's identity."""

    def __init__(self, path: Path, aligned: bool = True) -> None:
        self._path = path
        self._absolute_path = str(path.absolute())
        self._status = Status.ALIGNED if aligned else None
        self._size = existing_file(path).stat().st_size
        self._stamp = file_stamp(path)
        index = read_integers(path.with_suffix(".idx"), 2, "'key offset'", np.int64)
        self._keys, self._offsets = index[np.argsort(index[:, 0], kind="stable")].T

        summary = self._checked_summary()
        key_ranges = []
        if summary is not None:
            end = self._end_of_images(summary)
            key_ranges = [self.record(row).labels[:2] for row in range(end, len(self._keys))]
            self._keys = self._keys[1:end]
            self._offsets = self._offsets[1:end]
        if len(self._keys) == 0:
            raise InputError(f"{path}: the file contains no images")
        self.labels = self._read_labels(key_ranges)

    def record(self, row: int) -> Record:
        """Return a record's labels and its encoded image."""
        payload, _ = self._payload(row)
        try:
            array_length, scalar_label, _, _ = _HEADER.unpack_from(payload)
            array = struct.unpack_from(f"<{array_length}f", payload, _HEADER.size)
        except struct.error:
            raise self._damaged(row) from None
        labels = array if array_length else (scalar_label,)
        return Record(labels, payload[_HEADER.size + _LABEL_BYTES * array_length :])

    def name(self, row: int) -> str:
        """Return the file's name and the record's key."""
        return f"{self._path.name}#{self._keys[row]}"

    def face(self, row: int) -> Face:
        """Return a record's face. An aligned one is decoded here."""
        name = self.name(row)
        encoded = self.record(row).image
        if self._status is None or not encoded:
            return Face(name, encoded, aligned_as=self._status)
        # OpenCV is what MXNet uses. For an image this small, Pillow takes longer to open it than to decode.
        flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
        pixels = cv2.imdecode(np.frombuffer(encoded, np.uint8), flags)
        if pixels is None:
            return Face(name, b"", aligned_as=self._status)  # This is reported as unreadable.
        return Face(name, pixels, aligned_as=self._status)

    def stamps(self, rows: np.ndarray) -> Iterable[str]:
        """Return text for each row that changes whenever the file does."""
        prefix = f"{self._absolute_path}:{self._stamp}:{self._status}"
        return (f"{prefix}:{offset}" for offset in self._offsets[rows])

    def _checked_summary(self) -> tuple[float, ...] | None:
        """Return the summary record's labels, if there is one. Refuse a truncated file or index."""
        last_row = int(self._offsets.argmax())
        self.record(last_row)  # This raises an error if the record is damaged.
        _, end = self._payload(last_row)
        first = self.record(0)
        has_summary = self._keys[0] == 0 and len(first.labels) > 1 and not first.image
        lacks_last_offsets = end < self._size
        lacks_last_keys = has_summary and np.float32(self._keys[-1] + 1) < first.labels[1]
        if lacks_last_offsets or lacks_last_keys:
            raise InputError(
                f"{self._path.with_suffix('.idx')} is truncated. "
                f"It does not list all the records of {self._path.name}. Copy or download it again."
            )
        return first.labels if has_summary else None

    def _end_of_images(self, summary: tuple[float, ...]) -> int:
        """Return the row after the last image."""
        # The summary's key may have been rounded, so prefer the first record without an image if it agrees.
        rows = range(len(self._keys))
        end = bisect_left(rows, True, lo=1, key=lambda row: not self.record(row).image)
        if np.float32(self._keys[end - 1] + 1) == summary[0]:
            return end
        return int(np.searchsorted(self._keys, summary[0]))

    def _read_labels(self, key_ranges: list[tuple[float, ...]]) -> np.ndarray:
        """Return every image's label. Reading each one is slow, so the identities' ranges are used first."""
        exact_ranges = [keys for keys in key_ranges if len(keys) == 2 and keys[1] < _FLOAT32_EXACT]
        known = self._labels_from_ranges(exact_ranges)
        remaining_rows = range(len(known), len(self._keys))
        remaining = np.fromiter(map(self._label, remaining_rows), np.int64)
        return np.concatenate([known, remaining])

    def _labels_from_ranges(self, key_ranges: Sequence[tuple[float, ...]]) -> np.ndarray:
        """Return the labels of the leading rows that the ranges cover, or none if they look wrong."""
        no_labels = np.empty(0, np.int64)
        if not key_ranges:
            return no_labels
        starts, stops = np.searchsorted(self._keys, np.array(key_ranges)).T
        are_consecutive = starts[0] == 0 and np.array_equal(starts[1:], stops[:-1])
        if not are_consecutive or (stops <= starts).any():
            return no_labels
        first_labels = [self._label(start) for start in starts]
        last_labels = [self._label(stop - 1) for stop in stops]
        if first_labels != last_labels:
            return no_labels
        return np.repeat(first_labels, stops - starts)

    def _label(self, row: int) -> int:
        """Return a record's first label, if possible without reading its image."""
        start = self._read(row, int(self._offsets[row]), _RECORD_START.size)
        magic, word, array_length, scalar_label, _, _, first_in_array = _RECORD_START.unpack(start)
        if magic != _MAGIC or word >> _LENGTH_BITS != _WHOLE_RECORD:
            label = self.record(row).labels[0]
        elif array_length:
            label = first_in_array
        else:
            label = scalar_label
        if not 0 <= label <= _FLOAT32_EXACT:
            raise self._damaged(row)
        return int(label)

    def _payload(self, row: int) -> tuple[bytes, int]:
        """Return a record's chunks joined together, and the offset at which the last one ends."""
        offset = int(self._offsets[row])
        parts = []
        while True:
            magic, word = _CHUNK.unpack(self._read(row, offset, _CHUNK.size))
            if magic != _MAGIC:
                raise self._damaged(row)
            kind = word >> _LENGTH_BITS
            length = word & _LENGTH_MASK
            parts.append(self._read(row, offset + _CHUNK.size, length))
            padding = -length % _ALIGNMENT
            offset += _CHUNK.size + length + padding
            if kind in (_WHOLE_RECORD, _LAST_PART):
                # The writer splits a record wherever it contains the magic, and leaves that out.
                return _MAGIC.join(parts), offset

    def _read(self, row: int, offset: int, length: int) -> bytes:
        if not 0 <= offset <= self._size - length:
            raise self._damaged(row)
        file = kept_open(self._absolute_path, self._stamp)
        file.seek(offset)
        return file.read(length)

    def _damaged(self, row: int) -> InputError:
        return InputError(
            f"{self._path}: no complete record at byte {self._offsets[row]} (key {self._keys[row]}). "
            "The file is truncated or damaged, or the .idx file belongs to another .rec file."
        )

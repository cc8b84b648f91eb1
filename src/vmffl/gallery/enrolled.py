"""The faces of a gallery, and the identity of each."""

from bisect import bisect_right
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from vmffl.embeddings.arrays import blocks, inverse, row_lengths
from vmffl.embeddings.calibration import Calibration, shared_calibration
from vmffl.embeddings.embeddings import Cropping, Embeddings, replace_unchecked, warn_of_zeros
from vmffl.embeddings.scores import Pooling, pool_into

NOBODY = -1  # The label of a row that does not count, such as a face whose identity was removed.
_SAVED_AT_A_TIME = 5000
_GROWTH = 1.25  # A `GrowingArray` that is full makes room for this many times the rows that it needs.


class BatchRows(NamedTuple):
    """Some rows of a gallery that all lie in one batch."""

    batch: Embeddings
    first_row: int  # The gallery's row of the batch's first face.
    rows: np.ndarray

    @property
    def rows_in_batch(self) -> np.ndarray:
        """The same rows, counted from the batch's first face."""
        return self.rows - self.first_row


class EnrolledFaces:
    """Faces in the order in which they were added. Each has a row number, and its identity's label.

    The faces stay in the batches in which they came, and a removed face is overwritten with zeros and keeps
    its row with the label `NOBODY`, because copying a large gallery takes several times as long as searching
    it. A face that lacks a κ, a norm or a box has zeros there too.
    """

    def __init__(self) -> None:
        self.label_of: dict[str, int] = {}  # Of each identity that is enrolled now.
        self.identities: list[str] = []  # The identity of each label. A label is never used again.
        self.cropping: Cropping | None = None  # That of the first faces.
        self.has_kappa = True  # Whether every face that was not removed has κ.
        self.reference: Embeddings | None = None  # It has no faces, and identifies their model.
        self._batches: list[Embeddings] = []
        self._borrowed: set[int] = set()  # The batches whose arrays are the caller's, and are not written to.
        self._removed_count = 0
        self._first_rows: list[int] = []  # Of each batch.
        self._labels = GrowingArray(np.empty(0, np.int64))
        self._scale = GrowingArray(np.empty(0, np.float32))
        self._kappa = GrowingArray(np.empty(0, np.float64))

    def __len__(self) -> int:
        """Return the number of rows, including those of removed faces."""
        return len(self._labels)

    @property
    def labels(self) -> np.ndarray:
        """The label of each row."""
        return self._labels.values

    @property
    def scale(self) -> np.ndarray:
        """The factor that makes each row's embedding unit length."""
        return self._scale.values

    @property
    def kappa(self) -> np.ndarray:
        """The κ of each row, or 0 for a face that has none."""
        return self._kappa.values

    @property
    def is_mostly_removed(self) -> bool:
        """Whether at least half of the rows are those of removed faces."""
        return 2 * self._removed_count >= len(self)

    def calibration(self) -> Calibration | None:
        """Return the calibration that the faces share, if there is one."""
        return shared_calibration([batch.calibration for batch in self._batches if len(batch)])

    def add(self, batch: Embeddings, identities: Sequence[str], is_borrowed: bool) -> np.ndarray:
        """Append these faces, each under its identity, and return their rows."""
        if not self.label_of:
            self.cropping = batch.cropping
        # The gallery records both itself. A batch's own cropping would give a warning whenever it is joined.
        batch = replace_unchecked(batch, people=None, cropping=None)
        if is_borrowed:
            self._borrowed.add(len(self._batches))
        for identity in identities:
            if identity not in self.label_of:
                self.label_of[identity] = len(self.identities)
                self.identities.append(identity)

        lengths = row_lengths(batch.embeddings)
        warn_of_zeros(batch.names, lengths)
        first_row = len(self)
        self._batches.append(batch)
        self._first_rows.append(first_row)
        self._labels.append(np.array([self.label_of[identity] for identity in identities]))
        self._scale.append(inverse(lengths))
        kappa = np.zeros(len(batch)) if batch.kappa is None else batch.kappa
        self._kappa.append(kappa)
        self.has_kappa &= bool(kappa.all())
        if self.reference is None or (self.reference.signature is None and batch.signature is not None):
            self.reference = batch.take([])
        return np.arange(first_row, len(self))

    def remove(self, rows: np.ndarray) -> None:
        """Erase the faces in these ascending rows, and the names of identities that have no others."""
        labels = np.unique(self.labels[rows])
        self.labels[rows] = NOBODY
        self.kappa[rows] = 0
        self._removed_count += len(rows)
        for label in np.setdiff1d(labels, self.labels[self.rows_of(labels)]).tolist():
            del self.label_of[self.identities[label]]
            self.identities[label] = ""
        for part in list(self.by_batch(rows)):
            number = bisect_right(self._first_rows, part.first_row) - 1
            if number not in self._borrowed:
                for values in part.batch.arrays().values():
                    values[part.rows_in_batch] = 0
                for row in part.rows_in_batch.tolist():
                    cast(list[str], part.batch.names)[row] = ""
            if (self.labels[part.first_row : part.first_row + len(part.batch)] == NOBODY).all():
                self._batches[number] = part.batch.take([])
        if not self.has_kappa:
            self.has_kappa = bool(self.kappa[self.rows()].all())

    def rename(self, old: str, new: str) -> None:
        """Give an identity's faces a new name, or give them to the identity that has this name."""
        label = self.label_of[old]
        if new in self.label_of:
            self.labels[self.labels == label] = self.label_of[new]
            self.identities[label] = ""
            del self.label_of[old]
        else:
            self.identities[label] = new
            self.label_of = {self.identities[label]: label for label in self.label_of.values()}

    def rows_named(self, names: Container[str]) -> np.ndarray:
        """Return the rows of the faces that have any of these names."""
        rows = [
            first_row + row
            for first_row, batch in zip(self._first_rows, self._batches, strict=True)
            for row, name in enumerate(batch.names)
            if name in names
        ]
        return np.array([row for row in rows if self.labels[row] != NOBODY], int)

    def one_of_each(self, rows: np.ndarray) -> np.ndarray:
        """Return one of each identity's rows, in ascending order. The order of enrolment has no effect."""
        parts = [part.batch.embeddings[part.rows_in_batch, 0] for part in self.by_batch(rows)]
        order = np.argsort(np.concatenate(parts) * self.scale[rows])
        _, firsts = np.unique(self.labels[rows[order]], return_index=True)
        return np.sort(rows[order[firsts]])

    def rows(self) -> np.ndarray:
        """Return the rows of all faces that were not removed."""
        return np.flatnonzero(self.labels != NOBODY)

    def rows_of(self, labels: np.ndarray) -> np.ndarray:
        """Return the rows of these identities' faces."""
        return rows_with(self.labels, labels)

    def take(self, rows: np.ndarray, columns: Iterable[str] | None = None) -> Embeddings:
        """Return a copy of the faces in these ascending rows, with their identities.

        It has these numeric `columns` or, by default, those that any of the faces has.
        """
        if not len(rows):
            return Embeddings([], np.zeros((0, 0), np.float32), people=[])
        parts = [part.batch.take(part.rows_in_batch) for part in self.by_batch(rows)]
        for key in _columns_of(parts) if columns is None else columns:
            row_shape = (4,) if key == "boxes" else ()
            parts = [
                replace_unchecked(part, **{key: np.zeros((len(part), *row_shape), np.float32)})
                if getattr(part, key) is None
                else part
                for part in parts
            ]
        assert self.reference is not None
        return replace_unchecked(
            Embeddings.join(parts),
            people=[self.identities[label] for label in self.labels[rows].tolist()],
            cropping=self.cropping,
            signature=self.reference.signature,
            teacher_signature=self.reference.teacher_signature,
        )

    def sums(self, rows: np.ndarray, labels: np.ndarray, pooling: Pooling) -> np.ndarray:
        """Return the weighted sum of each identity's unit embeddings, given ascending rows and labels."""
        sums = np.zeros((len(labels), self._batches[0].embeddings.shape[1]), np.float32)
        for part in self.by_batch(rows):
            weights = self.scale[part.rows]
            if pooling == "kappa":
                weights = weights * self.kappa[part.rows]
            owners = np.searchsorted(labels, self.labels[part.rows])
            pool_into(sums, part.batch.embeddings, owners, part.rows_in_batch, weights)
        return sums

    def in_blocks(self) -> Iterator[Embeddings]:
        """Yield copies of all faces a few at a time, each block with the same columns and calibration."""
        rows = self.rows()
        columns = _columns_of(batch for batch in self._batches if len(batch))
        calibration = self.calibration() if len(rows) else None
        for block in blocks(len(rows), _SAVED_AT_A_TIME):
            yield replace_unchecked(self.take(rows[block], columns), calibration=calibration)

    def by_batch(self, rows: np.ndarray) -> Iterator[BatchRows]:
        """Split these ascending rows by the batch that holds them."""
        start = 0
        while start < len(rows):
            number = bisect_right(self._first_rows, rows[start]) - 1
            batch = self._batches[number]
            first_row = self._first_rows[number]
            stop = int(np.searchsorted(rows, first_row + len(batch)))
            yield BatchRows(batch, first_row, rows[start:stop])
            start = stop


def _columns_of(batches: Iterable[Embeddings]) -> set[str]:
    return {key for batch in batches for key in batch.arrays()}


class GrowingArray:
    """An array with spare rows at its end, so that appending to it rarely copies it.

    It starts as the given array itself, and keeps that array's dtype.
    """

    def __init__(self, rows: np.ndarray) -> None:
        self._buffer = rows
        self._size = len(rows)

    def __len__(self) -> int:
        return self._size

    @property
    def values(self) -> np.ndarray:
        """A view of the rows in use, which is valid until the array next changes size."""
        return self._buffer[: self._size]

    def append(self, rows: np.ndarray) -> None:
        """Copy these rows to the end."""
        new_size = self._size + len(rows)
        if new_size > len(self._buffer):
            # Spare rows from `np.empty` could hold a face that was in freed memory.
            larger = np.zeros((int(_GROWTH * new_size), *self._buffer.shape[1:]), self._buffer.dtype)
            larger[: self._size] = self.values
            self._buffer = larger
        self._buffer[self._size : new_size] = rows
        self._size = new_size

    def delete(self, rows: np.ndarray) -> None:
        """Delete the rows with these distinct numbers. The last rows move into the gaps."""
        new_size = self._size - len(rows)
        is_gap = rows < new_size
        is_last_row_kept = np.ones(len(rows), bool)
        is_last_row_kept[rows[~is_gap] - new_size] = False
        self._buffer[rows[is_gap]] = self.values[new_size:][is_last_row_kept]
        self.values[new_size:] = 0  # A removed face must not stay in the spare rows.
        self._size = new_size


def rows_with(labels: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return the rows whose label is among those wanted, in ascending order."""
    if len(wanted) == 1:  # This is the usual case, and `isin` has a high fixed cost.
        return np.flatnonzero(labels == wanted[0])
    return np.flatnonzero(np.isin(labels, wanted))

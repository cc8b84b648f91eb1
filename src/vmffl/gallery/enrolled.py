"""The faces of a gallery, and the identity of each."""

import logging
from bisect import bisect_right
from collections.abc import Container, Iterator, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from vmffl.embeddings.arrays import blocks, inverse, row_lengths
from vmffl.embeddings.embeddings import Cropping, Embeddings, replace_unchecked, warn_of_zeros
from vmffl.embeddings.scores import Pooling, pool_into
from vmffl.errors import setting

logger = logging.getLogger(__name__)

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

    The faces stay in the batches in which they came, and a removed face keeps its row with the label
    `NOBODY`, because copying a large gallery takes several times as long as searching it.
    """

    def __init__(self) -> None:
        self.label_of: dict[str, int] = {}  # Of each identity that is enrolled now.
        self.identities: list[str] = []  # The identity of each label. A label is never used again.
        self.cropping: Cropping | None = None  # That of the first faces.
        self.has_kappa = True  # Whether every face that was not removed has κ.
        self.reference: Embeddings | None = None  # The batch that best identifies the faces' model.
        self._batches: list[Embeddings] = []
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
        """The κ of each row, or NaN for a face that has none."""
        return self._kappa.values

    def add(self, batch: Embeddings, identities: Sequence[str], copy: bool) -> np.ndarray:
        """Append these faces, each under its identity, and return their rows."""
        if not self.label_of:
            self.cropping = batch.cropping
        # The gallery records both itself. A batch's own cropping would give a warning whenever it is joined.
        batch = replace_unchecked(batch, people=None, cropping=None)
        if copy:
            arrays = {
                key: value.copy() for key, value in vars(batch).items() if isinstance(value, np.ndarray)
            }
            batch = replace_unchecked(batch, names=list(batch.names), **arrays)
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
        if batch.kappa is None:
            self._kappa.append(np.full(len(batch), np.nan))
            self.has_kappa = False
        else:
            self._kappa.append(batch.kappa)
        if self.reference is None or (self.reference.signature is None and batch.signature is not None):
            self.reference = batch
        return np.arange(first_row, len(self))

    def remove(self, identity: str) -> int:
        """Remove an identity's faces, and return the label that it had."""
        label = self.label_of.pop(identity)
        self.labels[self.labels == label] = NOBODY
        if not self.has_kappa:
            self.has_kappa = not np.isnan(self.kappa[self.rows()]).any()
        return label

    def rows(self) -> np.ndarray:
        """Return the rows of all faces that were not removed."""
        return np.flatnonzero(self.labels != NOBODY)

    def rows_of(self, labels: np.ndarray) -> np.ndarray:
        """Return the rows of these identities' faces."""
        return rows_with(self.labels, labels)

    def take(self, rows: np.ndarray) -> Embeddings:
        """Return the faces in these rows, which must be in ascending order."""
        parts = [part.batch.take(part.rows_in_batch) for part in self.by_batch(rows)]
        if not self.has_kappa:
            parts = [replace_unchecked(part, kappa=None) for part in parts]
        return parts[0] if len(parts) == 1 else Embeddings.join(parts)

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

    def for_saving(self) -> Iterator[Embeddings]:
        """Yield all faces a few at a time, with their identities.

        A file has an array for all its faces or for none, so an array that one batch lacks is left out.
        """
        rows = self.rows()
        batches = [part.batch for part in self.by_batch(rows)]
        left_out: dict[str, None] = {}
        for key in "kappa", "norms", "boxes":
            lacking = [batch for batch in batches if getattr(batch, key) is None]
            if 0 < len(lacking) < len(batches):
                left_out[key] = None
                logger.warning(
                    f"the gallery is saved without its '{key}' array, because some faces have none, such as "
                    f"{lacking[0].names[0]}. Remove those faces or embed them like the others, and save it "
                    "again"
                )
        for block in blocks(len(rows), _SAVED_AT_A_TIME):
            people = [self.identities[label] for label in self.labels[rows[block]]]
            yield replace_unchecked(self.take(rows[block]), people=people, cropping=self.cropping, **left_out)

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
            larger = np.empty((int(_GROWTH * new_size), *self._buffer.shape[1:]), self._buffer.dtype)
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
        self._size = new_size


def rows_with(labels: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return the rows whose label is among those wanted, in ascending order."""
    if len(wanted) == 1:  # This is the usual case, and `isin` has a high fixed cost.
        return np.flatnonzero(labels == wanted[0])
    return np.flatnonzero(np.isin(labels, wanted))


def warn_of_group_images(faces: Embeddings, identities: Sequence[str]) -> None:
    """Log a warning if different faces of one image have the same identity."""
    if faces.boxes is None:
        return
    first_boxes: dict[tuple[str, str], list[float]] = {}
    for name, identity, box in zip(faces.names, identities, faces.boxes.tolist(), strict=True):
        if first_boxes.setdefault((name, identity), box) != box:
            logger.warning(
                f"several faces of one image are enrolled as one identity, such as those of {name} as "
                f"'{identity}'. Embed the gallery without {setting('face', 'all')}, or give each face its "
                "own identity"
            )
            return


def warn_of_one_folder(faces: Embeddings, identities: Sequence[str], is_whole_gallery: bool) -> None:
    """Log a warning if several images have one identity that may only be the name of their folder.

    A list of one folder's files can show one person, or one person in each file.
    """
    if len(set(identities)) > 1 or len(set(faces.names)) == 1:
        return
    identity = identities[0]
    if is_whole_gallery or all(PurePosixPath(name).parent.name == identity for name in faces.names):
        logger.warning(
            f"all {len(faces):,} faces are enrolled as one identity, '{identity}'. If each image shows "
            "a different person, embed their folder instead of a list of its files. If they all show the "
            "same person, give that person's name to `Gallery.add`"
        )


def warn_of_reused_names(faces: Embeddings, identities: Sequence[str], enrolled: Container[str]) -> None:
    """Log a warning if a face without an identity joins an enrolled one only because of its image's name.

    Images in memory are numbered from 0 in every call, and cameras reuse their file names too.
    """
    for name, own_identity, identity in zip(faces.names, faces.whose(), identities, strict=True):
        if identity in enrolled and identity != own_identity:
            logger.warning(
                f"{name} is added to the identity '{identity}', only because their names are the same. "
                "Give the name of its identity to `Gallery.add`"
            )
            return

"""The faces of a gallery, and the identity of each."""

import logging
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vmffl.embeddings.arrays import GrowingArray, blocks, inverse, row_lengths, rows_with
from vmffl.embeddings.file import Embeddings, warn_of_zeros

logger = logging.getLogger(__name__)
NOBODY = -1  # The label of a row that does not count, such as a face whose identity was removed.
_SAVED_AT_A_TIME = 5000


def copy_of(faces: Embeddings) -> Embeddings:
    """Return the same faces in arrays and lists of their own."""
    return replace(
        faces,
        names=list(faces.names),
        embeddings=np.array(faces.embeddings, order="C"),
        kappa=_copy_if_present(faces.kappa),
        norms=_copy_if_present(faces.norms),
        signature=_copy_if_present(faces.signature),
        teacher_signature=_copy_if_present(faces.teacher_signature),
        people=None if faces.people is None else list(faces.people),
        boxes=_copy_if_present(faces.boxes),
    )


def _copy_if_present(values: np.ndarray | None) -> np.ndarray | None:
    return None if values is None else np.array(values)


class BatchRows(NamedTuple):
    """Some rows of a gallery that all lie in one batch."""

    batch: Embeddings
    first_row: int  # The gallery's row of the batch's first face.
    rows: np.ndarray

    @property
    def rows_in_batch(self) -> np.ndarray:
        """The same rows, counted from the batch's first face."""
        return self.rows - self.first_row

    @property
    def span(self) -> slice:
        """The gallery's rows of the whole batch."""
        return slice(self.first_row, self.first_row + len(self.batch))


class EnrolledFaces:
    """Faces in the order in which they were added. Each has a row number, and its identity's label.

    The faces stay in the batches in which they came, and a removed face keeps its row with the label
    `NOBODY`, because copying a large gallery takes several times as long as searching it.
    """

    def __init__(self) -> None:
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

    @property
    def dim(self) -> int:
        """The dimension of the embeddings."""
        return self._batches[0].embeddings.shape[1]

    def add(self, batch: Embeddings, labels: np.ndarray) -> np.ndarray:
        """Append these faces, and return their rows."""
        lengths = row_lengths(batch.embeddings)
        warn_of_zeros(batch.names, lengths)
        first_row = len(self)
        self._batches.append(batch)
        self._first_rows.append(first_row)
        self._labels.append(labels)
        self._scale.append(inverse(lengths))
        if batch.kappa is None:
            self._kappa.append(np.full(len(batch), np.nan))
            self.has_kappa = False
        else:
            self._kappa.append(batch.kappa)
        if self.reference is None or (self.reference.signature is None and batch.signature is not None):
            self.reference = batch
        return np.arange(first_row, len(self))

    def remove(self, label: int) -> None:
        """Remove an identity's faces."""
        self.labels[self.labels == label] = NOBODY
        if not self.has_kappa:
            self.has_kappa = not np.isnan(self.kappa[self.rows()]).any()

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
            parts = [replace(part, kappa=None) for part in parts]
        return parts[0] if len(parts) == 1 else Embeddings.join(parts)

    def for_saving(self, identities: list[str]) -> Iterator[Embeddings]:
        """Yield all faces a few at a time, with `identities[label]` as their `people`.

        A file has an array for all its faces or for none, so an array that one batch lacks is left out,
        with a warning.
        """
        rows = self.rows()
        batches = [part.batch for part in self.by_batch(rows)]
        all_have_kappa = _all_have("kappa", batches)
        all_have_norms = _all_have("norms", batches)
        all_have_boxes = _all_have("boxes", batches)
        for block in blocks(len(rows), _SAVED_AT_A_TIME):
            faces = self.take(rows[block])
            yield replace(
                faces,
                people=[identities[label] for label in self.labels[rows[block]]],
                kappa=faces.kappa if all_have_kappa else None,
                norms=faces.norms if all_have_norms else None,
                boxes=faces.boxes if all_have_boxes else None,
            )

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


def _all_have(key: str, batches: list[Embeddings]) -> bool:
    """Return whether every batch has this array, with a warning if only some do."""
    lacking = [batch for batch in batches if key not in batch.arrays()]
    if 0 < len(lacking) < len(batches):
        logger.warning(
            f"the gallery is saved without its '{key}' array, because some faces have none, such as "
            f"{lacking[0].names[0]}. Remove those faces or embed them like the others, and save it again"
        )
    return not lacking

"""The faces of a gallery, and the identity of each."""

import logging
from bisect import bisect_right
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from vmffl.embeddings.arrays import GrowingArray, blocks, inverse, nearest, row_lengths, rows_with
from vmffl.embeddings.embeddings import Embeddings, warn_of_zeros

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


def warn_of_group_images(faces: Embeddings, identities: Sequence[str]) -> None:
    """Log a warning if different faces of one image have the same identity."""
    if faces.boxes is None:
        return
    first_boxes: dict[tuple[str, str], list[float]] = {}
    for name, identity, box in zip(faces.names, identities, faces.boxes.tolist(), strict=True):
        if first_boxes.setdefault((name, identity), box) != box:
            logger.warning(
                f"several faces of one image are enrolled as one identity, such as those of {name} as "
                f"'{identity}'. Embed the gallery without `--face all`, or give each face its own identity"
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


_COPY_SHARE = 0.05  # A copy is within this fraction of the usual distance between neighbouring identities.
_ROUNDING = 1e-5  # The cosine distance between exact copies is below this in float32.
_NEIGHBOURS_MEASURED = 15


class SharedImages:
    """Compares the faces of two identities, to find copies of one image.

    How near a copy is depends on the model. So it is measured against the distances from the identities
    `labels` to their `neighbours`.
    """

    def __init__(self, faces: EnrolledFaces, labels: np.ndarray, neighbours: np.ndarray) -> None:
        self._faces = faces
        self._distances: dict[tuple[int, int], float] = {}
        _, one_of_each = np.unique(labels, return_index=True)
        measured = np.random.default_rng(0).permutation(one_of_each)[:_NEIGHBOURS_MEASURED]
        distances = [self._distance(int(labels[place]), int(neighbours[place])) for place in measured]
        self._copy_distance = max(_COPY_SHARE * float(np.median(distances)), _ROUNDING)

    def between(self, first: int, second: int) -> bool:
        """Return whether the identities with these labels share an image."""
        return self._distance(first, second) <= self._copy_distance

    def pairs(self) -> list[tuple[int, int]]:
        """Return the pairs of labels that were compared so far and share an image."""
        return sorted(pair for pair in self._distances if self.between(*pair))

    def _distance(self, first: int, second: int) -> float:
        """Return the smallest cosine distance between the faces of two identities."""
        pair = (min(first, second), max(first, second))
        if pair not in self._distances:
            cosines = nearest(self._units_of(first), self._units_of(second)).scores
            self._distances[pair] = 1 - float(cosines.max())
        return self._distances[pair]

    def _units_of(self, label: int) -> np.ndarray:
        rows = self._faces.rows_of(np.array([label]))
        parts = [part.batch.embeddings[part.rows_in_batch] for part in self._faces.by_batch(rows)]
        return np.concatenate(parts) * self._faces.scale[rows, None]

"""The templates of a gallery, one for each identity, and the search among them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vmffl.embeddings.arrays import (
    GrowingArray,
    as_tensor,
    inverse,
    resident,
    row_lengths,
    rows_with,
    unit_rows,
)
from vmffl.embeddings.enrolled import NOBODY, EnrolledFaces
from vmffl.embeddings.file import Embeddings
from vmffl.embeddings.nearest import nearest
from vmffl.embeddings.pooling import pool_into
from vmffl.embeddings.scoring import Pooling, Score
from vmffl.vmf import mutual_likelihood_from_cosine

# With this many faces for each identity, templates for all take little memory, and are much faster to
# search than the faces.
_FACES_WORTH_POOLING = 3
_FEWEST_IN_PLACE = 4096  # Fewer single faces are copied, because many small tables are slow to search.
_FULL_TABLE = 8192  # A table with this many rows grows no further, because growing copies it.


class Candidates(NamedTuple):
    """Each probe's best identities, the best first. Both arrays are (probes, top)."""

    scores: np.ndarray
    labels: np.ndarray


class TemplateIndex:
    """One template for each identity, in a few large tables.

    A face is a template of one. So where a batch holds the only face of many identities, the batch itself
    serves as their table, and the gallery needs no second copy of it.
    """

    def __init__(self, faces: EnrolledFaces, pooling: Pooling) -> None:
        self._faces = faces
        self._pooling = pooling
        self._in_place: list[_Table] = []  # Their vectors are the faces' own, and are never written to.
        self._own: list[_Table] = []
        self.add(faces.rows())

    def add(self, rows: np.ndarray) -> None:
        """Make the templates of identities that have none, given the ascending rows of all their faces."""
        _, owners, face_counts = np.unique(self._faces.labels[rows], return_inverse=True, return_counts=True)
        if len(rows) >= _FACES_WORTH_POOLING * len(face_counts):
            is_pooled = np.ones(len(rows), bool)
        else:
            is_pooled = face_counts[owners] > 1
        self._add_single_faces(rows[~is_pooled])
        if is_pooled.any():
            self._store(self._pooled(rows[is_pooled]))

    def remove(self, labels: np.ndarray) -> None:
        """Remove these identities' templates."""
        for table in self._in_place:
            table.hide(labels)
        for table in self._own:
            table.delete(labels)

    def search(self, probes: Embeddings, top: int, score: Score, device: torch.device) -> Candidates:
        """Return each probe's `top` identities."""
        tables = [table for table in self._in_place + self._own if len(table)]
        units = unit_rows(probes.embeddings)
        found = [table.search(units, probes.kappa, top, score, device) for table in tables]
        scores = np.concatenate([candidates.scores for candidates in found], axis=1)
        labels = np.concatenate([candidates.labels for candidates in found], axis=1)
        best = np.argsort(-scores, axis=1, kind="stable")[:, :top]
        return Candidates(np.take_along_axis(scores, best, 1), np.take_along_axis(labels, best, 1))

    def _add_single_faces(self, rows: np.ndarray) -> None:
        """Use each of these faces as its identity's template."""
        faces = self._faces
        for part in faces.by_batch(rows):
            is_whole_gallery = len(part.batch) == len(faces)
            if is_whole_gallery or len(part.rows) >= _FEWEST_IN_PLACE:
                labels = np.full(len(part.batch), NOBODY)
                labels[part.rows_in_batch] = faces.labels[part.rows]
                table = _Table(part.batch.embeddings, faces.scale[part.span], faces.kappa[part.span], labels)
                self._in_place.append(table)
            else:
                vectors = part.batch.embeddings[part.rows_in_batch].astype(np.float32)
                labels = faces.labels[part.rows]
                self._store(_Table(vectors, faces.scale[part.rows], faces.kappa[part.rows], labels))

    def _pooled(self, rows: np.ndarray) -> "_Table":
        """Return the templates of these faces, with the pooling that `templates.pool` describes."""
        faces = self._faces
        labels, owners, face_counts = np.unique(faces.labels[rows], return_inverse=True, return_counts=True)
        sums = np.zeros((len(labels), faces.dim), np.float32)
        for part in faces.by_batch(rows):
            weights = faces.scale[part.rows]
            if self._pooling == "kappa":
                weights = weights * faces.kappa[part.rows]
            part_owners = np.searchsorted(labels, faces.labels[part.rows])
            pool_into(sums, part.batch.embeddings, part_owners, part.rows_in_batch, weights)
        lengths = row_lengths(sums)
        if self._pooling == "kappa":
            kappa = lengths.astype(np.float64)
        else:
            kappa = np.bincount(owners, faces.kappa[rows]) / face_counts
        return _Table(sums, inverse(lengths), kappa, labels)

    def _store(self, table: "_Table") -> None:
        if self._own and len(self._own[-1]) + len(table) <= _FULL_TABLE:
            self._own[-1].extend(table)
        else:
            self._own.append(table)


class _Table:
    """Templates as the rows of one matrix. A row's `scale` makes its vector unit length."""

    def __init__(self, vectors: np.ndarray, scale: np.ndarray, kappa: np.ndarray, labels: np.ndarray) -> None:
        self._vectors = GrowingArray(vectors)
        self._scale = GrowingArray(scale)
        self._kappa = GrowingArray(kappa)
        self._labels = GrowingArray(labels)
        # The vectors, scales and κ on the searches' device. They are copied again after any change.
        self._resident: list[np.ndarray | Tensor] = []

    def __len__(self) -> int:
        return len(self._labels)

    def extend(self, other: "_Table") -> None:
        """Append another table's templates."""
        for column, more in zip(self._columns(), other._columns(), strict=True):
            column.append(more.values)
        self._resident = []

    def delete(self, labels: np.ndarray) -> None:
        """Delete these identities' rows."""
        rows = rows_with(self._labels.values, labels)
        if len(rows):
            for column in self._columns():
                column.delete(rows)
            self._resident = []

    def hide(self, labels: np.ndarray) -> None:
        """Keep these identities' rows from being found, without moving any vector."""
        rows = rows_with(self._labels.values, labels)
        self._labels.values[rows] = NOBODY

    def search(
        self, units: np.ndarray, kappa: np.ndarray | None, top: int, score: Score, device: torch.device
    ) -> Candidates:
        """Return the `top` identities of each probe, given the probes' unit embeddings and κ."""
        labels = self._labels.values
        if not self._resident:
            self._resident = [
                resident(column.values, device) for column in (self._vectors, self._scale, self._kappa)
            ]
        vectors, scales, kappas = self._resident

        def to_scores(table: Tensor, probe_rows: slice, rows: slice) -> Tensor:
            table *= as_tensor(scales[rows], device)
            if score == "mls" and kappa is not None:
                probe_kappa = as_tensor(kappa[probe_rows, None], device)
                template_kappa = as_tensor(kappas[rows], device)
                table = mutual_likelihood_from_cosine(table, probe_kappa, template_kappa, units.shape[1])
            is_hidden = labels[rows] == NOBODY
            if is_hidden.any():
                table.masked_fill_(as_tensor(is_hidden, device), -torch.inf)
            return table

        scores, rows = nearest(units, vectors, top=top, adjust=to_scores, device=device)
        return Candidates(scores, np.where(np.isfinite(scores), labels[rows], NOBODY))

    def _columns(self) -> list[GrowingArray]:
        return [self._vectors, self._scale, self._kappa, self._labels]

"""The templates of a gallery, one for each identity, and the search among them."""

import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vmffl.devices.hardware import float64_device, memory_of, widened
from vmffl.embeddings.arrays import as_tensor, blocks, inverse, nearest, row_lengths, unit_rows
from vmffl.embeddings.calibration import Calibration
from vmffl.embeddings.decisions import Rule
from vmffl.embeddings.embeddings import Embeddings, replace_unchecked, with_current_kappa
from vmffl.embeddings.scores import Pooling, Score, log10_lr_of_pairs, pool
from vmffl.errors import InputError
from vmffl.gallery.enrolled import NOBODY, EnrolledFaces, GrowingArray, rows_with
from vmffl.vmf import mutual_likelihood_from_cosine

logger = logging.getLogger(__name__)

# With this many faces for each identity, templates for all take little memory, and are much faster to
# search than the faces.
_FACES_WORTH_POOLING = 3
_FEWEST_IN_PLACE = 4096  # Fewer single faces are copied, because many small tables are slow to search.
_FULL_TABLE = 8192  # A table with this many rows grows no further, because growing copies it.
_RESIDENT_SHARE = 0.7  # Of a GPU's free memory. The rest is left for scores and for a network.
_PROBES_AT_A_TIME = 1024


class Candidates(NamedTuple):
    """Each probe's best identities, the best first. Both arrays are (probes, top)."""

    scores: np.ndarray
    labels: np.ndarray


class TemplateIndex:
    """One template for each identity, in a few large tables.

    A face is a template of one. So where a batch holds the only face of many identities, the batch itself
    serves as their table, and the gallery needs no second copy of it.
    """

    def __init__(self, faces: EnrolledFaces, pooling: Pooling, device: torch.device) -> None:
        self.pooling = pooling
        self._faces = faces
        self._device = device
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
            sums, kappa, labels = pooled_templates(self._faces, rows[is_pooled], self.pooling)
            self._store(_Table(sums, inverse(row_lengths(sums)), kappa, labels))

    def remove(self, labels: np.ndarray) -> None:
        """Remove these identities' templates."""
        for table in self._in_place:
            table.hide(labels)
        self._in_place = [table for table in self._in_place if not table.is_hidden]
        for table in self._own:
            table.delete(labels)

    def search(self, probes: Embeddings, top: int, score: Score) -> Candidates:
        """Return each probe's `top` identities."""
        tables = [table for table in self._in_place + self._own if len(table)]
        units = unit_rows(probes.embeddings)
        found = [table.search(units, probes.kappa, top, score, self._device) for table in tables]
        scores = np.concatenate([candidates.scores for candidates in found], axis=1)
        labels = np.concatenate([candidates.labels for candidates in found], axis=1)
        best = np.argsort(-scores, axis=1, kind="stable")[:, :top]
        return Candidates(np.take_along_axis(scores, best, 1), np.take_along_axis(labels, best, 1))

    def _add_single_faces(self, rows: np.ndarray) -> None:
        """Use each of these faces as its identity's template."""
        faces = self._faces
        for part in faces.by_batch(rows):
            if len(part.rows) >= _FEWEST_IN_PLACE:
                labels = np.full(len(part.batch), NOBODY)
                labels[part.rows_in_batch] = faces.labels[part.rows]
                span = slice(part.first_row, part.first_row + len(part.batch))
                self._in_place.append(
                    _Table(part.batch.embeddings, faces.scale[span], faces.kappa[span], labels)
                )
            else:
                vectors = part.batch.embeddings[part.rows_in_batch].astype(np.float32)
                labels = faces.labels[part.rows]
                self._store(_Table(vectors, faces.scale[part.rows], faces.kappa[part.rows], labels))

    def _store(self, table: "_Table") -> None:
        if self._own and len(self._own[-1]) + len(table) <= _FULL_TABLE:
            self._own[-1].extend(table)
        else:
            self._own.append(table)


def pooled_templates(
    faces: EnrolledFaces, rows: np.ndarray, pooling: Pooling
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the sum, the κ and the label of each of these rows' identities, as `scores.pool` pools them."""
    labels, owners, face_counts = np.unique(faces.labels[rows], return_inverse=True, return_counts=True)
    sums = faces.sums(rows, labels, pooling)
    if pooling == "kappa":
        return sums, row_lengths(sums).astype(np.float64), labels
    return sums, np.bincount(owners, faces.kappa[rows]) / face_counts, labels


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

    @property
    def is_hidden(self) -> bool:
        """Whether none of the rows can be found any more."""
        return bool((self._labels.values == NOBODY).all())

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
        if self._resident and isinstance(self._resident[0], Tensor):  # A removed face leaves the GPU too.
            self._resident[0][rows.tolist()] = 0

    def search(
        self, units: np.ndarray, kappa: np.ndarray | None, top: int, score: Score, device: torch.device
    ) -> Candidates:
        """Return the `top` identities of each probe, given the probes' unit embeddings and κ."""
        labels = self._labels.values
        if not self._resident:
            self._resident = [resident(column.values, device) for column in (self._vectors, self._scale)]
            self._resident.append(resident(self._kappa.values, float64_device(device)))
        vectors, scales, kappas = self._resident

        def to_scores(table: Tensor, probe_rows: slice, rows: slice) -> Tensor:
            table *= as_tensor(scales[rows], device)
            if score == "mls" and kappa is not None:
                table = widened(table)
                probe_kappa = as_tensor(kappa[probe_rows, None], table.device)
                template_kappa = as_tensor(kappas[rows], table.device)
                table = mutual_likelihood_from_cosine(table, probe_kappa, template_kappa, units.shape[1])
            is_hidden = labels[rows] == NOBODY
            if is_hidden.any():
                table.masked_fill_(as_tensor(is_hidden, table.device), -torch.inf)
            return table

        scores, rows = nearest(units, vectors, top=top, adjust=to_scores, device=device)
        return Candidates(scores, np.where(np.isfinite(scores), labels[rows], NOBODY))

    def _columns(self) -> list[GrowingArray]:
        return [self._vectors, self._scale, self._kappa, self._labels]


def resident(values: np.ndarray, device: torch.device) -> np.ndarray | Tensor:
    """Return a copy on a GPU, for values that are read many times. If they do not fit, return the array."""
    if device.type == "cpu":
        return values
    free_bytes, _ = memory_of(device)
    return as_tensor(values, device) if values.nbytes < _RESIDENT_SHARE * free_bytes else values


def log10_lr_of_matches(
    probes: Embeddings, labels: np.ndarray, enrolled: EnrolledFaces, rule: Rule
) -> np.ndarray | None:
    """Return each probe's ratio with the identities in its row of `labels`, or None if there is no ratio.

    Only those identities are pooled, so the time hardly depends on the size of the gallery.
    """
    if rule.ratio is None:
        return None
    results = np.empty(labels.shape)
    for block in blocks(len(probes), _PROBES_AT_A_TIME):
        some_probes = probes.take(np.arange(block.start, block.stop))
        matched = np.unique(labels[block])
        rows = enrolled.rows_of(matched)
        faces = enrolled.take(rows)
        if rule.calibration is not None:
            some_probes = with_current_kappa(some_probes, rule.calibration)
            faces = with_current_kappa(faces, rule.calibration)
        if not rule.ratio.uses_kappa:
            some_probes = replace_unchecked(some_probes, kappa=None)
            faces = replace_unchecked(faces, kappa=None)
        for whose, kappa in ("probes", some_probes.kappa), ("gallery's faces", faces.kappa):
            if rule.ratio.uses_kappa and (kappa is None or not kappa.all()):
                logger.warning(
                    f"there are no likelihood ratios, because the {whose} have no κ that is known to be from "
                    "the model's present calibration. Embed them again"
                )
                return None
        # The probes are the first templates, and the matched identities follow.
        count = len(some_probes)
        owners = np.concatenate([np.arange(count), count + np.searchsorted(matched, enrolled.labels[rows])])
        both = [replace_unchecked(side, cropping=None) for side in (some_probes, faces)]
        templates = pool(Embeddings.join(both), owners)
        left = np.repeat(np.arange(count), labels.shape[1])
        right = count + np.searchsorted(matched, labels[block].ravel())
        results[block] = log10_lr_of_pairs(rule.ratio, templates, left, right).reshape(count, -1)
    return results


def are_poorly_enrolled(
    labels: np.ndarray, enrolled: EnrolledFaces, calibration: Calibration | None
) -> np.ndarray:
    """Return whether the mean κ of each of these identities is known to be low."""
    is_poor = np.zeros(len(labels), bool)
    if calibration is None or calibration.unsure_below is None:
        return is_poor
    for block in blocks(len(labels), _PROBES_AT_A_TIME):
        distinct, places = np.unique(labels[block], return_inverse=True)
        rows = enrolled.rows_of(distinct)
        kappa = with_current_kappa(enrolled.take(rows), calibration).kappa
        if kappa is not None:
            owners = np.searchsorted(distinct, enrolled.labels[rows])
            known_counts = np.bincount(owners, kappa > 0)
            is_poor[block] = (np.bincount(owners, kappa) < calibration.unsure_below * known_counts)[places]
    return is_poor


def are_teacher_and_student(first: Embeddings, second: Embeddings) -> bool:
    """Return whether two different models made these, of which one was distilled from the other."""
    if first.is_comparable_with(second):
        return False
    return first.is_from_student_of(second) or second.is_from_student_of(first)


def mixed_rule(rule: Rule, probes: Embeddings, enrolled: Embeddings) -> Rule:
    """Return the rule for a search between a teacher and its student, given that of the probes' model.

    Each model has a κ of its own kind, and a likelihood ratio that was fitted on its own scores alone. So the
    score is the cosine, and there is no ratio. The 1:1 threshold is the teacher's.
    """
    if rule.score != "cosine":
        problem = f"the {rule.score} score cannot compare a teacher's embeddings with its student's"
        if rule.is_given:
            raise InputError(f"{problem}. Use the cosine score, with a cosine threshold")
        logger.warning(f"{problem}, so the cosine is used")
        rule = replace(rule, score="cosine", threshold=None, origin=None)
    rule = replace(rule, pooling="mean", ratio=None)
    if rule.is_given or not probes.is_from_student_of(enrolled):
        return rule
    teachers = rule.teacher_threshold
    if teachers is None:
        return replace(rule, threshold=None, origin=None)
    return replace(rule, threshold=teachers.value, origin=f"the teacher's: {teachers.origin}")

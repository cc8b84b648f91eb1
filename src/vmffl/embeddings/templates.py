"""Pooling faces into templates, and scoring templates against each other. A face is a template of one."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.sparse import csr_array

from vmffl.devices import exact_inference
from vmffl.embeddings.file import Embeddings, warn_of_zeros
from vmffl.embeddings.scoring import Pooling, Score
from vmffl.errors import InputError
from vmffl.vmf import mutual_likelihood_from_cosine, split_direction

_BLOCK = 1 << 22  # numbers held at a time
_EXACT_UP_TO = 1 << 22  # templates this small in all are kept in float64
_DENSE = 64  # a matrix product beats gathering rows while one in this many of its results is wanted


@dataclass(frozen=True)
class Templates:
    directions: np.ndarray  # (T, d), unit length
    kappa: np.ndarray | None
    norms: np.ndarray

    def __len__(self) -> int:
        return len(self.directions)

    @cached_property
    def in_float32(self) -> torch.Tensor:
        return torch.from_numpy(self.directions).float()


def require_kappa(has_kappa: bool, score: Score, pooling: Pooling | None = None) -> None:
    if not has_kappa and (score == "mls" or pooling == "kappa"):
        raise InputError(
            f"{'the mls score' if score == 'mls' else 'kappa pooling'} needs each face's κ: give the model "
            "one with `vmffl calibrate` or `vmffl train --config confidence`, or use embeddings with a "
            "'kappa' array"
        )


def pool(
    faces: Embeddings,
    owners: np.ndarray,
    members: np.ndarray | None = None,
    media: np.ndarray | None = None,
    pooling: Pooling = "mean",
) -> Templates:
    """Template `owners[i]` contains face `members[i]` (by default i), which came from `media[i]`.

    `mean` averages unit embeddings; `media` first averages within each photograph or video; `kappa` is
    `vmffl.vmf.fuse` for every template at once. The first two give a template its faces' mean κ.
    """
    require_kappa(faces.kappa is not None, "cosine", pooling)
    members = np.arange(len(owners)) if members is None else members
    count, dim = int(owners.max()) + 1, faces.embeddings.shape[1]
    weights = np.ones(len(owners))
    if pooling == "media" and media is not None:
        _, group, sizes = np.unique(
            owners.astype(np.int64) << 32 | media, return_inverse=True, return_counts=True
        )
        weights /= sizes[group]
    weights /= np.bincount(owners, weights)[owners]
    fusing = pooling == "kappa" and faces.kappa is not None
    scale = faces.kappa[members].astype(float) if fusing and faces.kappa is not None else weights
    matrix = csr_array((scale, (owners, members)), shape=(count, len(faces))).tocsc()

    sums, lengths = np.zeros((count, dim)), np.empty(len(faces))
    for rows in _blocks(len(faces), 4 * _BLOCK // dim):
        units, lengths[rows] = _split(faces.embeddings[rows])
        sums += matrix[:, rows] @ units
    directions, fused = _split(sums)
    warn_of_zeros(faces.names, lengths)

    def mean(values: np.ndarray) -> np.ndarray:
        return np.bincount(owners, weights * values[members])

    return Templates(
        directions if directions.size <= _EXACT_UP_TO else directions.astype(np.float32),
        fused if fusing else None if faces.kappa is None else mean(faces.kappa),
        mean(lengths if faces.norms is None else faces.norms),
    )


@exact_inference()
def score_pairs(templates: Templates, left: np.ndarray, right: np.ndarray, score: Score) -> np.ndarray:
    """The float64 score of each (left[i], right[i])."""
    vectors, scores = templates.directions, np.empty(len(left))
    (rows, row_of), (columns, column_of) = (_compact(side, len(vectors)) for side in (left, right))
    if len(left) > 100_000 and len(rows) * len(columns) < _DENSE * len(left):
        others = torch.from_numpy(vectors[columns]).T
        for block in _blocks(len(rows), 8 * _BLOCK // len(columns)):
            pairs = np.flatnonzero((row_of >= block.start) & (row_of < block.stop))
            table = (torch.from_numpy(vectors[rows[block]]) @ others).numpy()
            scores[pairs] = table[row_of[pairs] - block.start, column_of[pairs]]
    else:
        for block in _blocks(len(left), _BLOCK // 16 // vectors.shape[1]):
            scores[block] = np.einsum("nd,nd->n", vectors[left[block]], vectors[right[block]])
    for block in _blocks(len(left), _BLOCK):
        scores[block] = _from_cosine(templates, scores[block], left[block], right[block], score)
    return scores


@exact_inference()
def score_table(templates: Templates, rows: np.ndarray, columns: np.ndarray, score: Score) -> np.ndarray:
    """Every row against every column: float32 cosines, or float64 for `mls`, whose close scores would tie."""
    first, second = (_rows(templates.in_float32, side) for side in (rows, columns))
    return _from_cosine(templates, (first @ second.T).numpy(), rows[:, None], columns, score)


def _rows(vectors: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
    return vectors if np.array_equal(rows, np.arange(len(vectors))) else vectors[torch.from_numpy(rows)]


def row_blocks(rows: int, columns: int) -> Iterator[slice]:
    """Row ranges whose `score_table` stays small."""
    return _blocks(rows, _BLOCK // columns)


def _from_cosine(
    templates: Templates, cosines: np.ndarray, left: np.ndarray, right: np.ndarray, score: Score
) -> np.ndarray:
    require_kappa(templates.kappa is not None, score)
    if score == "cosine" or templates.kappa is None:
        return cosines
    table, first, second = map(torch.from_numpy, (cosines, templates.kappa[left], templates.kappa[right]))
    return mutual_likelihood_from_cosine(table, first, second, templates.directions.shape[1]).numpy()


def _split(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    directions, lengths = split_direction(torch.from_numpy(vectors.astype(np.float64)))
    return directions.numpy(), lengths.numpy()


def _compact(indices: np.ndarray, total: int) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique` with its inverse, in linear time."""
    used = np.zeros(total, bool)
    used[indices] = True
    return np.flatnonzero(used), (np.cumsum(used, dtype=np.int32) - 1)[indices]


def _blocks(total: int, size: int) -> Iterator[slice]:
    size = max(size, 1)
    return (slice(start, min(start + size, total)) for start in range(0, total, size))

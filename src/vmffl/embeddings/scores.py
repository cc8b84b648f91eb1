"""Pooling faces into templates, the scores of templates, and the likelihood ratio of a score.

A single face is a template of one.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Literal, Self

import numpy as np
import torch
from pydantic import NonNegativeFloat, NonPositiveFloat, model_validator

from vmffl.devices.inference import exact_inference
from vmffl.embeddings.arrays import as_tensor, blocks, inverse
from vmffl.embeddings.embeddings import Embeddings, warn_of_zeros
from vmffl.errors import InputError
from vmffl.settings import Settings
from vmffl.vmf import mutual_likelihood_from_cosine, split_direction

Score = Literal["cosine", "mls"]
Pooling = Literal["mean", "media", "kappa"]

DEFAULT_PRIOR = 0.5
STRONG_LOG10_LR = 1.0  # Evidence of 10 to 1 is enough to decide on a face with a low κ.

_BLOCK = 1 << 22  # The scores that are held at a time.
_SUMMED_BLOCK = 1 << 18  # The numbers that are copied at a time. So few stay in the CPU's cache.
_POOLED_BLOCK = 1 << 20  # The numbers of the faces or templates that are held in float64 at a time.
_RATIOS_AT_A_TIME = 1 << 16
_FLOAT64_UP_TO = 1 << 22  # Templates with more numbers than this in all are kept in float32.
# A matrix product is faster than gathering rows when there are many pairs, and they are at least one in
# `_PRODUCTS_PER_PAIR` of its results.
_MANY_PAIRS = 100_000
_PRODUCTS_PER_PAIR = 64


@dataclass(frozen=True)
class Templates:
    """Sets of faces, each pooled into one direction, one κ and one mean feature norm."""

    directions: np.ndarray  # (T, d), of unit length.
    kappa: np.ndarray | None
    norms: np.ndarray
    lengths: np.ndarray | None = None  # Of the weighted sums, before they were made unit length.

    def __len__(self) -> int:
        return len(self.directions)

    @cached_property
    def in_float32(self) -> torch.Tensor:
        """The directions as a float32 tensor."""
        return torch.from_numpy(self.directions).float()


def require_kappa(has_kappa: bool, score: Score, pooling: Pooling | None = None) -> None:
    """Raise an `InputError` if the score or the pooling needs a κ that the faces do not have."""
    if not has_kappa and (score == "mls" or pooling == "kappa"):
        method = "the mls score" if score == "mls" else "kappa pooling"
        raise InputError(
            f"{method} needs each face's κ. Add κ to the model with `vmffl calibrate` or "
            "`vmffl train --config confidence`, or use embeddings with a 'kappa' array"
        )


def pool(
    faces: Embeddings,
    owners: np.ndarray,
    members: np.ndarray | None = None,
    media: np.ndarray | None = None,
    pooling: Pooling = "mean",
) -> Templates:
    """Return the templates of these faces, each a weighted sum of unit embeddings, computed in float64.

    Template `owners[i]` contains face `members[i]` (by default face i), which came from `media[i]`.

    - `mean` gives the faces equal weights. The template's κ is their mean κ.
    - `media` does the same, but first averages the faces of each image or video.
    - `kappa` weights each face by its κ, and the template's κ is the length of the sum. This is
      `vmffl.vmf.fuse` for every template at once.
    """
    require_kappa(faces.kappa is not None, "cosine", pooling)
    if members is None:
        members = np.arange(len(owners))
    shares = np.ones(len(owners))  # Each face's share of its template.
    if pooling == "media" and media is not None:
        owner_and_medium = (owners.astype(np.int64) << 32) | media
        _, medium_of_face, sizes = np.unique(owner_and_medium, return_inverse=True, return_counts=True)
        shares /= sizes[medium_of_face]
    shares /= np.bincount(owners, shares)[owners]
    weights = shares
    if pooling == "kappa" and faces.kappa is not None:
        weights = faces.kappa[members].astype(float)

    face_lengths = np.empty(len(faces))
    for rows in blocks(len(faces), _POOLED_BLOCK // faces.embeddings.shape[1]):
        _, face_lengths[rows] = _directions_and_lengths(faces.embeddings[rows])
    scales = weights * inverse(face_lengths)[members]  # These also make each face unit length.
    directions, sum_lengths = _weighted_sums(faces.embeddings, owners, members, scales)
    warn_of_zeros(faces.names, face_lengths)

    def mean_of(values: np.ndarray) -> np.ndarray:
        return np.bincount(owners, shares * values[members])

    if faces.kappa is None:
        kappa = None
    elif pooling == "kappa":
        kappa = sum_lengths
    else:
        kappa = mean_of(faces.kappa)
    norms = mean_of(face_lengths if faces.norms is None else faces.norms)
    return Templates(directions, kappa, norms, sum_lengths)


def pool_into(
    sums: np.ndarray,
    vectors: np.ndarray,
    owners: np.ndarray,
    members: np.ndarray | None = None,
    weights: np.ndarray | None = None,
) -> None:
    """Add `weights[i] * vectors[members[i]]` to `sums[owners[i]]`, in place and in the dtype of `sums`.

    By default `members[i]` is i and every weight is 1. The faces are added one after another, so a set
    that comes in batches gives exactly the same sums as one that comes whole.
    """
    if members is None:
        members = np.arange(len(owners))
    totals = torch.from_numpy(sums)
    for block in blocks(len(owners), _SUMMED_BLOCK // vectors.shape[1]):
        faces = as_tensor(vectors[members[block]], dtype=totals.dtype)  # Indexing has made a copy.
        if weights is not None:
            faces *= as_tensor(weights[block, None], dtype=totals.dtype)
        totals.index_add_(0, as_tensor(owners[block], dtype=torch.long), faces)


def _weighted_sums(
    embeddings: np.ndarray, owners: np.ndarray, members: np.ndarray, scales: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the direction and the length of each template's sum, computed one block at a time."""
    count = int(owners.max()) + 1
    dim = embeddings.shape[1]
    directions = np.empty((count, dim), np.float32 if count * dim > _FLOAT64_UP_TO else np.float64)
    lengths = np.empty(count)
    by_owner = np.lexsort((members, owners))
    sorted_owners = owners[by_owner]
    for block in blocks(count, _POOLED_BLOCK // dim):
        start, stop = np.searchsorted(sorted_owners, [block.start, block.stop])
        entries = by_owner[start:stop]
        sums = np.zeros((block.stop - block.start, dim))
        pool_into(sums, embeddings, owners[entries] - block.start, members[entries], scales[entries])
        directions[block], lengths[block] = _directions_and_lengths(sums)
    return directions, lengths


def _directions_and_lengths(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    directions, lengths = split_direction(torch.from_numpy(vectors.astype(np.float64)))
    return directions.numpy(), lengths.numpy()


@exact_inference()
def score_pairs(templates: Templates, left: np.ndarray, right: np.ndarray, score: Score) -> np.ndarray:
    """Return the float64 score of each pair of templates (left[i], right[i])."""
    scores = _pair_cosines(templates.directions, left, right)
    for pairs in blocks(len(left), _BLOCK):
        scores[pairs] = _from_cosine(templates, scores[pairs], left[pairs], right[pairs], score)
    return scores


@exact_inference()
def score_table(templates: Templates, rows: np.ndarray, columns: np.ndarray, score: Score) -> np.ndarray:
    """Return the score of every template in `rows` against every template in `columns`.

    Cosines are float32. `mls` scores are float64, because close ones would tie in float32.
    """
    first = _take_rows(templates.in_float32, rows)
    second = _take_rows(templates.in_float32, columns)
    # glibc often cannot reuse torch's aligned blocks, so memory would grow if torch allocated each table.
    cosines = np.empty((len(first), len(second)), np.float32)
    torch.mm(first, second.T, out=torch.from_numpy(cosines))
    return _from_cosine(templates, cosines, rows[:, None], columns, score)


def row_blocks(rows: int, columns: int) -> Iterator[slice]:
    """Return ranges of rows whose `score_table` stays small."""
    return blocks(rows, _BLOCK // columns)


def _pair_cosines(directions: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    cosines = np.empty(len(left))
    rows, row_of_pair = _unique_with_inverse(left, len(directions))
    columns, column_of_pair = _unique_with_inverse(right, len(directions))
    is_dense = len(left) > _MANY_PAIRS and len(rows) * len(columns) < _PRODUCTS_PER_PAIR * len(left)
    if is_dense:
        column_directions = torch.from_numpy(directions[columns]).T
        table_size = 8 * _BLOCK  # The tables are large, because each one takes a pass over all the pairs.
        for block in blocks(len(rows), table_size // len(columns)):
            pairs = np.flatnonzero((row_of_pair >= block.start) & (row_of_pair < block.stop))
            table = (torch.from_numpy(directions[rows[block]]) @ column_directions).numpy()
            cosines[pairs] = table[row_of_pair[pairs] - block.start, column_of_pair[pairs]]
    else:
        gathered_size = _BLOCK // 16  # The numbers that are gathered for each side at a time.
        for block in blocks(len(left), gathered_size // directions.shape[1]):
            cosines[block] = np.einsum("nd,nd->n", directions[left[block]], directions[right[block]])
    return cosines


def _from_cosine(
    templates: Templates, cosines: np.ndarray, left: np.ndarray, right: np.ndarray, score: Score
) -> np.ndarray:
    """Return the scores of the templates `left` and `right`, whose cosines are given."""
    require_kappa(templates.kappa is not None, score)
    if score == "cosine" or templates.kappa is None:
        return cosines
    left_kappa = torch.from_numpy(templates.kappa[left])
    right_kappa = torch.from_numpy(templates.kappa[right])
    dim = templates.directions.shape[1]
    return mutual_likelihood_from_cosine(torch.from_numpy(cosines), left_kappa, right_kappa, dim).numpy()


def _take_rows(vectors: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
    """Return these rows, without a copy if they are consecutive."""
    if len(rows) > 0 and np.all(np.diff(rows) == 1):
        return vectors[rows[0] : rows[-1] + 1]
    return vectors[torch.from_numpy(rows)]


def _unique_with_inverse(indices: np.ndarray, total: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `np.unique(indices, return_inverse=True)` in linear time, for indices below `total`."""
    is_used = np.zeros(total, bool)
    is_used[indices] = True
    position = np.cumsum(is_used, dtype=np.int32) - 1
    return np.flatnonzero(is_used), position[indices]


class LikelihoodRatio(Settings):
    """log₁₀ LR as a straight line in the cosine, whose slope and intercept depend on the two faces' κ.

    There are three lines: for two poor faces, for a poor and a good one, and for two good ones. A pair gets
    a blend of them (`line_weights`). No slope is negative, so the ratio never falls as the cosine rises.

    Attributes:
        kappa_range: A face counts as poor up to the first κ, and as good from the second. If this is None,
            there is one line and κ is not used.
        slopes: The slope of each line.
        intercepts: The intercept of each line.
        bounds: The lowest and the highest log₁₀ LR that the calibration data support.
        fitted_on: The name of the calibration data.
    """

    kappa_range: tuple[float, float] | None
    slopes: tuple[NonNegativeFloat, ...]
    intercepts: tuple[float, ...]
    bounds: tuple[NonPositiveFloat, NonNegativeFloat]
    fitted_on: str

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        lines = 1 if self.kappa_range is None else 3
        if len(self.slopes) != lines or len(self.intercepts) != lines:
            raise ValueError(f"expected {lines} slopes and {lines} intercepts")
        if self.kappa_range is not None and self.kappa_range[0] >= self.kappa_range[1]:
            raise ValueError("kappa_range must have the lower κ first")
        return self

    @property
    def uses_kappa(self) -> bool:
        """Whether the ratio needs each face's κ."""
        return self.kappa_range is not None

    def __call__(self, cosines: np.ndarray, kappa: np.ndarray | None) -> np.ndarray:
        """Return log₁₀ LR (N,) for pairs with these cosines (N,), and the κ of their two sides (2, N)."""
        weights = line_weights(self.kappa_range, kappa, len(cosines))
        slope = weights @ self.slopes
        intercept = weights @ self.intercepts
        return (slope * cosines + intercept).clip(*self.bounds)


def line_weights(kappa_range: tuple[float, float] | None, kappa: np.ndarray | None, count: int) -> np.ndarray:
    """Return the weight of each line for `count` pairs, as (count, lines). Each row sums to 1."""
    if kappa_range is None:
        return np.ones((count, 1))
    assert kappa is not None
    poor, good = kappa_range
    # Each face's quality runs from 0 to 1. It is clipped, so that nothing is extrapolated.
    first, second = ((kappa.astype(np.float64) - poor) / (good - poor)).clip(0, 1)
    both_good = first * second
    both_poor = (1 - first) * (1 - second)
    one_of_each = first * (1 - second) + (1 - first) * second
    return np.column_stack([both_poor, one_of_each, both_good])


def supports(log10_lr: np.ndarray | float, is_accepted: np.ndarray | bool) -> np.ndarray:
    """Return whether each ratio supports the threshold's answer strongly enough for a face with a low κ."""
    return np.where(is_accepted, log10_lr >= STRONG_LOG10_LR, log10_lr <= -STRONG_LOG10_LR)


def probability(log10_lr: np.ndarray | float, prior: float) -> np.ndarray:
    """Return the probability of one identity. By Bayes' rule, its odds are the prior odds times the ratio."""
    log_odds = math.log(10) * np.asarray(log10_lr) + math.log(prior / (1 - prior))
    return np.exp(-np.logaddexp(0, -log_odds))


def check_prior(prior: float) -> None:
    """Raise an `InputError` unless the prior is a probability that evidence can change."""
    if not isinstance(prior, Real) or not 0 < prior < 1:
        raise InputError(f"prior must be a probability above 0 and below 1, such as 0.01, not {prior!r}")


def log10_lr_of_pairs(
    ratio: LikelihoodRatio, templates: Templates, left: np.ndarray, right: np.ndarray
) -> np.ndarray:
    """Return log₁₀ LR for each pair of templates, which must have been pooled by `mean`.

    Pooling raises the cosine of two identities as well as that of one. So the ratio is given the mean cosine
    between the two templates' faces, which is their means' dot product and has the scale of a single pair.
    """
    results = score_pairs(templates, left, right, "cosine")
    for block in blocks(len(left), _RATIOS_AT_A_TIME):
        sides = np.stack([left[block], right[block]])
        mean_cosines = results[block]
        if templates.lengths is not None:
            mean_cosines *= templates.lengths[sides].prod(axis=0)
        results[block] = ratio(mean_cosines, None if templates.kappa is None else templates.kappa[sides])
    return results

"""Checking the classifier's inputs, and turning embeddings into unit vectors one block at a time."""

from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from sklearn.utils.validation import check_array, column_or_1d

Rows = ArrayLike | torch.Tensor
ClassPrior = Literal["uniform", "empirical"] | Mapping[Any, float] | ArrayLike | torch.Tensor

# Outside this range, the squares of a row's elements may have overflowed or underflowed in float32.
_SMALLEST_SAFE_LENGTH = 1e-15
_LARGEST_SAFE_LENGTH = 1e15


def from_torch(values: Rows) -> ArrayLike:
    """Return a tensor's values as an array, and anything else as it is."""
    if not isinstance(values, torch.Tensor):
        return values
    if values.dtype == torch.bfloat16:  # NumPy has no such type.
        values = values.float()
    return values.numpy(force=True)


def as_rows(X: Rows, dim: int | None) -> np.ndarray:
    """Return `X` as an (N, d) array, without copying one. `dim` is the d of the earlier examples, if any."""
    if isinstance(X, list | tuple):
        _check_equal_lengths(X, dim)
    # A direction needs two dimensions. After the first examples, the check below has the better message.
    fewest_features = 2 if dim is None else 1
    rows = check_array(from_torch(X), ensure_all_finite=False, ensure_min_features=fewest_features)
    if dim is not None and rows.shape[1] != dim:
        raise ValueError(
            f"X has {rows.shape[1]} features, but VMFClassifier is expecting {dim} features as input: "
            "every row, from row 0, has the wrong dimension"
        )
    return rows


def _check_equal_lengths(rows: Sequence[object], dim: int | None) -> None:
    for index, row in enumerate(rows):
        if not isinstance(row, Sized) or isinstance(row, str):
            return  # This is not a list of vectors, which `check_array` reports.
        if dim is None:
            dim = len(row)
        if len(row) != dim:
            raise ValueError(f"row {index} of X has {len(row)} features, but {dim} were expected")


def unit_blocks(rows: np.ndarray, block_rows: int, dtype: DTypeLike) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield each block's place in `rows`, and its unit vectors. Raise ValueError at a row that has none."""
    for start in range(0, len(rows), block_rows):
        place = slice(start, start + block_rows)
        block = rows[place].astype(dtype, copy=False)
        lengths = _lengths(block)
        if not np.all((lengths > _SMALLEST_SAFE_LENGTH) & (lengths < _LARGEST_SAFE_LENGTH)):
            largest = np.abs(block).max(axis=1, keepdims=True)
            _check_directions(largest[:, 0], first_row=start)
            block = block / largest
            lengths = _lengths(block)
        yield place, block / lengths[:, None]


def _lengths(block: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", block, block))


def _check_directions(largest_elements: np.ndarray, first_row: int) -> None:
    unusable = np.flatnonzero(~np.isfinite(largest_elements) | (largest_elements == 0))
    if len(unusable) == 0:
        return
    index = unusable[0]
    problem = "is all zeros" if largest_elements[index] == 0 else "contains NaN or infinity"
    raise ValueError(f"row {first_row + index} of X {problem}, so it has no direction")


def as_labels(y: Rows, row_count: int) -> np.ndarray:
    """Return `y` as an array with one label for each row."""
    if isinstance(y, list | tuple):
        _check_each_label(y)  # In an array, a number or a NaN among strings would have become a string.
    labels = column_or_1d(from_torch(y), warn=True)
    if len(labels) != row_count:
        raise ValueError(f"X has {row_count} rows, but y has {len(labels)} labels")
    if labels.dtype.kind in "fO":
        _check_each_label(labels.tolist())
    return labels


def _check_each_label(labels: Sequence[object]) -> None:
    for index, label in enumerate(labels):
        if label is None or (isinstance(label, float) and not label.is_integer()):
            raise ValueError(
                f"Unknown label type: row {index} of y is {label}, but a label must be an integer or a "
                "string, and not continuous"
            )
        if isinstance(label, str) != isinstance(labels[0], str):
            raise ValueError(f"row {index} of y is {label!r}, but labels must be all strings or all numbers")


def all_classes(*label_arrays: np.ndarray) -> np.ndarray:
    """Return the sorted distinct labels of all the arrays, which must not be empty."""
    kinds = {isinstance(labels[0], str) for labels in label_arrays}
    if len(kinds) > 1:  # NumPy would silently turn the numbers into strings.
        raise ValueError("the labels must be all strings or all numbers, in every call of partial_fit")
    return np.unique(np.concatenate([np.unique(labels) for labels in label_arrays]))


def prior_probabilities(class_prior: ClassPrior, classes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the probability of each of `classes`. It is 0 for a class that has no example yet."""
    if not isinstance(class_prior, str):
        weights = _given_weights(class_prior, classes)
    elif class_prior == "uniform":
        weights = np.ones(len(classes))
    elif class_prior == "empirical":
        weights = counts
    else:
        raise ValueError(
            f"class_prior must be 'uniform', 'empirical', an array or a dict, not {class_prior!r}"
        )
    weights = weights * (counts > 0)
    return weights / weights.sum()


def _given_weights(class_prior: Mapping[Any, float] | Rows, classes: np.ndarray) -> np.ndarray:
    labels = classes.tolist()
    if isinstance(class_prior, Mapping):
        missing = [label for label in labels if label not in class_prior]
        if missing:
            raise ValueError(f"class_prior has no number for the class {missing[0]!r}")
        class_prior = [class_prior[label] for label in labels]
    weights = np.asarray(from_torch(class_prior), dtype=np.float64)
    if weights.shape != classes.shape:
        raise ValueError(
            f"class_prior must have one number for each of the {len(classes)} classes, in sorted order, but "
            f"has shape {weights.shape}. If partial_fit adds new classes, give a dict by label."
        )
    invalid = np.flatnonzero(~np.isfinite(weights) | (weights <= 0))
    if len(invalid):
        raise ValueError(
            f"class_prior must be positive and finite, but is {weights[invalid[0]]:g} "
            f"for the class {labels[invalid[0]]!r}"
        )
    return weights

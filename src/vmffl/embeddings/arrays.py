"""Helpers for arrays of embeddings that are too large to copy."""

import warnings
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

CPU = torch.device("cpu")
_ROWS_AT_A_TIME = 1 << 16
_UNIT_TOLERANCE = 1e-5  # A length this close to 1 counts as 1.
_SMALLEST_LENGTH = 1e-30  # Dividing by this instead of 0 leaves a zero vector as it is.
_RESIDENT_SHARE = 0.7  # Of a GPU's free memory. The rest is left for scores and for a network.
_GROWTH = 1.25  # A `GrowingArray` that is full makes room for this many times the rows that it needs.


def blocks(total: int, size: int) -> Iterator[slice]:
    """Yield consecutive slices of `size` items, and of at least one, that cover `total` items."""
    size = max(size, 1)
    for start in range(0, total, size):
        yield slice(start, min(start + size, total))


def as_tensor(
    values: np.ndarray | Tensor, device: torch.device = CPU, dtype: torch.dtype | None = None
) -> Tensor:
    """Return a tensor for reading only. It shares the array's memory where it can."""
    if isinstance(values, Tensor):
        return values.to(device, dtype)
    if values.flags.writeable:
        return torch.from_numpy(np.ascontiguousarray(values)).to(device, dtype)
    with warnings.catch_warnings(action="ignore"):  # torch warns of every read-only array.
        return torch.from_numpy(np.ascontiguousarray(values)).to(device, dtype)


def resident(values: np.ndarray, device: torch.device) -> np.ndarray | Tensor:
    """Return a copy on a GPU, for values that are read many times. If they do not fit, return the array."""
    if device.type == "cpu":
        return values
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return as_tensor(values, device) if values.nbytes < _RESIDENT_SHARE * free_bytes else values


def row_lengths(vectors: np.ndarray) -> np.ndarray:
    """Return each row's length in float32, with no temporary array of the vectors' size."""
    lengths = np.empty(len(vectors), np.float32)
    for rows in blocks(len(vectors), _ROWS_AT_A_TIME):
        lengths[rows] = as_tensor(vectors[rows], dtype=torch.float32).norm(dim=1).numpy()
    return lengths


def unit_rows(vectors: np.ndarray) -> np.ndarray:
    """Return the rows at unit length in float32. If they already are, they are not copied."""
    lengths = row_lengths(vectors)
    if vectors.dtype == np.float32 and np.allclose(lengths, 1, atol=_UNIT_TOLERANCE):
        return vectors
    return np.divide(vectors, lengths.clip(min=_SMALLEST_LENGTH)[:, None], dtype=np.float32)


def inverse(values: np.ndarray) -> np.ndarray:
    """Return 1 / values, with 0 where a value is 0."""
    return np.divide(1, values, out=np.zeros_like(values), where=values > 0)


def rows_with(labels: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return the rows whose label is among those wanted, in ascending order."""
    if len(wanted) == 1:  # This is the usual case, and `isin` has a high fixed cost.
        return np.flatnonzero(labels == wanted[0])
    return np.flatnonzero(np.isin(labels, wanted))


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

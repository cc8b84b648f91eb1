"""Work on arrays of embeddings that are too large to copy: lengths, nearest neighbours and components."""

import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from vmffl.devices.inference import exact_inference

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


def components_of(left: np.ndarray, right: np.ndarray, count: int) -> np.ndarray:
    """Return the number of each of `count` nodes' connected component, given edges (left[i], right[i])."""
    graph = coo_array((np.ones(len(left), bool), (left, right)), shape=(count, count))
    _, components = connected_components(graph, directed=False)
    return components


# The most scores, queries and keys that are held at a time.
_MAX_SCORES = 1 << 21  # More do not fit in a CPU's cache.
_MAX_QUERIES = 1024
_MAX_KEYS = 1 << 16
_GPU_FACTOR = 16  # A GPU needs this many times as many scores to be kept busy.

Adjust = Callable[[Tensor, slice, slice], Tensor]
"""Turns a table of dot products into scores, given the rows of its queries and of its keys.

A score of −∞ means that the pair does not count.
"""


class Neighbours(NamedTuple):
    """Each query's best keys, the best first. Both arrays are (queries, top)."""

    scores: np.ndarray  # −∞ where there are too few keys.
    rows: np.ndarray


def nearest(
    queries: np.ndarray,
    keys: np.ndarray | Tensor,
    *,
    top: int = 1,
    adjust: Adjust | None = None,
    device: torch.device = CPU,
    earlier_only: bool = False,
) -> Neighbours:
    """Return each query's `top` keys by their dot product, or by the score that `adjust` makes of it.

    With `earlier_only`, the queries must be the keys, and each is compared only with those before it.
    """
    scores = np.empty((len(queries), top))
    rows = np.empty((len(queries), top), np.int64)
    most_scores = _MAX_SCORES if device.type == "cpu" else _GPU_FACTOR * _MAX_SCORES
    queries_at_a_time = max(min(len(queries), _MAX_QUERIES), 1)
    keys_at_a_time = min(_MAX_KEYS, most_scores // queries_at_a_time, len(keys))
    with exact_inference(device.type):
        # One buffer serves for all tables. Fresh memory for each would take as long as the products.
        buffer = torch.empty(queries_at_a_time * keys_at_a_time, dtype=torch.float32, device=device)
        for query_rows in blocks(len(queries), queries_at_a_time):
            query_block = as_tensor(queries[query_rows], device, torch.float32)
            best = _BestSoFar(len(query_block), top, device)
            for key_rows in blocks(query_rows.stop if earlier_only else len(keys), keys_at_a_time):
                key_block = as_tensor(keys[key_rows], device, torch.float32)
                table = buffer[: len(query_block) * len(key_block)].view(len(query_block), len(key_block))
                torch.mm(query_block, key_block.T, out=table)
                if adjust is not None:
                    table = adjust(table, query_rows, key_rows)
                if earlier_only:
                    _hide_later_keys(table, query_rows, key_rows)
                best.update(table, key_rows.start)
            scores[query_rows] = best.scores.cpu().numpy()
            rows[query_rows] = best.rows.cpu().numpy()
    return Neighbours(scores, rows)


class _BestSoFar:
    """The `top` scores of each query, the best first, and the rows of their keys."""

    def __init__(self, queries: int, top: int, device: torch.device) -> None:
        self.scores = torch.full((queries, top), -torch.inf, dtype=torch.float64, device=device)
        self.rows = torch.zeros((queries, top), dtype=torch.long, device=device)

    def update(self, table: Tensor, first_row: int) -> None:
        """Take in the scores with more keys, whose rows start at `first_row`."""
        top = self.scores.shape[1]
        # A maximum is many times faster to find than its position, and most tables improve on few queries.
        is_unchanged = table.amax(dim=1) <= self.scores[:, -1]
        improved = (~is_unchanged).nonzero()[:, 0]
        if len(improved) == 0:
            return
        new = table.index_select(0, improved).topk(min(top, table.shape[1]))
        merged = torch.cat([self.scores[improved], new.values], dim=1).topk(top)
        rows = torch.cat([self.rows[improved], first_row + new.indices], dim=1)
        self.scores[improved] = merged.values
        self.rows[improved] = rows.gather(1, merged.indices)


def excluding(rows: np.ndarray, device: torch.device) -> Adjust:
    """Return an `adjust` function that hides key `rows[i]` from query i."""
    excluded = as_tensor(rows, device, torch.long)

    def adjust(table: Tensor, query_rows: slice, key_rows: slice) -> Tensor:
        width = table.shape[1]
        columns = (excluded[query_rows] - key_rows.start)[:, None]
        is_in_table = (columns >= 0) & (columns < width)
        # A query whose excluded key is in another table writes one of its scores back unchanged.
        columns = columns.clamp(0, width - 1)
        replacements = table.gather(1, columns).masked_fill(is_in_table, -torch.inf)
        return table.scatter_(1, columns, replacements)

    return adjust


def _hide_later_keys(table: Tensor, query_rows: slice, key_rows: slice) -> None:
    """Set each query's scores with itself and with every later key to −∞."""
    if key_rows.stop > query_rows.start:
        is_hidden = torch.ones_like(table, dtype=torch.bool).triu_(query_rows.start - key_rows.start)
        table.masked_fill_(is_hidden, -torch.inf)

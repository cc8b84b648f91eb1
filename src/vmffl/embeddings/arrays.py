"""Work on arrays of embeddings that are too large to copy: lengths, nearest neighbours and components."""

import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vmffl.devices.hardware import CPU
from vmffl.devices.inference import exact_inference

_ROWS_AT_A_TIME = 1 << 16
_UNIT_TOLERANCE = 1e-5  # A length this close to 1 counts as 1.
_SMALLEST_LENGTH = 1e-30  # Dividing by this instead of 0 leaves a zero vector as it is.

# The most scores, queries and keys that are held at a time.
_MAX_SCORES = 1 << 21  # More do not fit in a CPU's cache.
_MAX_QUERIES = 1024
_MAX_KEYS = 1 << 16
_GPU_FACTOR = 16  # A GPU needs this many times as many scores to be kept busy.

Adjust = Callable[[Tensor, slice, slice], Tensor]
"""Turns a table of dot products into scores, given the rows of its queries and of its keys.

A score of −∞ means that the pair does not count.
"""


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


def components_of(left: np.ndarray, right: np.ndarray, count: int) -> np.ndarray:
    """Return the number of each of `count` nodes' connected component, given edges (left[i], right[i])."""
    # SciPy takes long to import, and verification and search do not need it.
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(left), bool), (left, right)), shape=(count, count))
    _, components = connected_components(graph, directed=False)
    return components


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
    scores = np.full((len(queries), top), -np.inf)
    rows = np.zeros((len(queries), top), np.int64)
    most_scores = _MAX_SCORES if device.type == "cpu" else _GPU_FACTOR * _MAX_SCORES
    queries_at_a_time = max(min(len(queries), _MAX_QUERIES), 1)
    keys_at_a_time = min(_MAX_KEYS, most_scores // queries_at_a_time, len(keys))
    with exact_inference(device):
        # One buffer serves for all tables. Fresh memory for each would take as long as the products.
        buffer = torch.empty(queries_at_a_time * keys_at_a_time, dtype=torch.float32, device=device)
        for query_rows in blocks(len(queries), queries_at_a_time):
            query_block = as_tensor(queries[query_rows], device, torch.float32)
            best: tuple[Tensor, Tensor] | None = None
            for key_rows in blocks(query_rows.stop if earlier_only else len(keys), keys_at_a_time):
                key_block = as_tensor(keys[key_rows], device, torch.float32)
                table = buffer[: len(query_block) * len(key_block)].view(len(query_block), len(key_block))
                torch.mm(query_block, key_block.T, out=table)
                if adjust is not None:
                    table = adjust(table, query_rows, key_rows)
                if earlier_only and key_rows.stop > query_rows.start:
                    diagonal = query_rows.start - key_rows.start
                    table.masked_fill_(torch.ones_like(table, dtype=torch.bool).triu_(diagonal), -torch.inf)
                if best is None:  # The scores may be in float64, and for that reason on the CPU.
                    shape = len(table), top
                    best = table.new_full(shape, -torch.inf), table.new_zeros(shape, dtype=torch.long)
                _keep_best(*best, table, key_rows.start)
            if best is not None:
                scores[query_rows], rows[query_rows] = (values.cpu().numpy() for values in best)
    return Neighbours(scores, rows)


def _keep_best(scores: Tensor, rows: Tensor, table: Tensor, first_row: int) -> None:
    """Update each query's best scores and their keys' rows, given a table whose keys start at `first_row`."""
    top = scores.shape[1]
    # A maximum is many times faster to find than its position, and most tables improve on few queries.
    is_unchanged = table.amax(dim=1) <= scores[:, -1]
    improved = (~is_unchanged).nonzero()[:, 0]
    if len(improved) == 0:
        return
    new = table.index_select(0, improved).topk(min(top, table.shape[1]))
    merged = torch.cat([scores[improved], new.values], dim=1).topk(top)
    scores[improved] = merged.values
    rows[improved] = torch.cat([rows[improved], first_row + new.indices], dim=1).gather(1, merged.indices)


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

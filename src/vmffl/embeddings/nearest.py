"""Exact nearest neighbours by matrix products, in bounded memory."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vmffl.devices import exact_inference
from vmffl.embeddings.arrays import CPU, as_tensor, blocks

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

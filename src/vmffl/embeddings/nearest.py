"""Exact nearest neighbours by matrix products, in bounded memory."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vmffl.devices import exact_inference
from vmffl.embeddings.arrays import CPU, as_tensor, blocks

# The most scores, queries and keys that are held at a time.
_MAX_SCORES = 1 << 23
_MAX_QUERIES = 1024
_MAX_KEYS = 1 << 16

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
    scores = np.full((len(queries), top), -np.inf)
    rows = np.zeros((len(queries), top), np.int64)
    queries_at_a_time = max(min(len(queries), _MAX_QUERIES), 1)
    keys_at_a_time = min(_MAX_KEYS, _MAX_SCORES // queries_at_a_time)
    with exact_inference(device.type):
        for query_rows in blocks(len(queries), queries_at_a_time):
            query_block = as_tensor(queries[query_rows], device, torch.float32)
            key_count = query_rows.stop if earlier_only else len(keys)
            candidate_scores = []
            candidate_rows = []
            for key_rows in blocks(key_count, keys_at_a_time):
                table = query_block @ as_tensor(keys[key_rows], device, torch.float32).T
                if adjust is not None:
                    table = adjust(table, query_rows, key_rows)
                if earlier_only:
                    _hide_later_keys(table, query_rows, key_rows)
                best = _top_columns(table, top)
                candidate_scores.append(best.values)
                candidate_rows.append(best.indices + key_rows.start)
            if candidate_scores:
                best = _top_columns(torch.cat(candidate_scores, dim=1), top)
                best_rows = torch.cat(candidate_rows, dim=1).gather(1, best.indices)
                found = best_rows.shape[1]
                scores[query_rows, :found] = best.values.cpu().numpy()
                rows[query_rows, :found] = best_rows.cpu().numpy()
    return Neighbours(scores, rows)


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


def _top_columns(table: Tensor, top: int) -> torch.return_types.topk:
    return table.topk(min(top, table.shape[1]))


def _hide_later_keys(table: Tensor, query_rows: slice, key_rows: slice) -> None:
    """Set each query's scores with itself and with every later key to −∞."""
    if key_rows.stop > query_rows.start:
        is_hidden = torch.ones_like(table, dtype=torch.bool).triu_(query_rows.start - key_rows.start)
        table.masked_fill_(is_hidden, -torch.inf)

"""Exact nearest neighbours by matrix products, in bounded memory."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from vmffl.devices import exact_inference

_TABLE, _QUERIES, _KEYS = 1 << 23, 1024, 1 << 16  # scores, and rows of each side, held at a time
CPU = torch.device("cpu")

Adjust = Callable[[Tensor, slice, slice], Tensor]
"""From the products of these queries and these keys to their scores, which are −∞ where they do not count."""


def on(device: torch.device, values: np.ndarray, dtype: torch.dtype | None = None) -> Tensor:
    with warnings.catch_warnings(action="ignore") if not values.flags.writeable else nullcontext():
        return torch.from_numpy(np.ascontiguousarray(values)).to(device, dtype)


def lengths(vectors: np.ndarray) -> np.ndarray:
    """With no temporary of the vectors' size."""
    blocks = (
        on(CPU, vectors[start : start + _KEYS], torch.float32) for start in range(0, len(vectors), _KEYS)
    )
    return np.concatenate([np.empty(0, np.float32), *(block.norm(dim=1).numpy() for block in blocks)])


def unit_rows(vectors: np.ndarray) -> np.ndarray:
    """float32, and no copy if they are unit length already."""
    found = lengths(vectors)
    if vectors.dtype == np.float32 and np.allclose(found, 1, atol=1e-5):
        return vectors
    return np.divide(vectors, found.clip(min=1e-30)[:, None], dtype=np.float32)


def nearest(
    queries: np.ndarray,
    keys: np.ndarray,
    top: int = 1,
    adjust: Adjust | None = None,
    device: torch.device = CPU,
    earlier_only: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Each query's `top` scores and their keys' rows, best first; −∞ where there are too few.

    With `earlier_only` the queries are the keys, and each sees only those before it.
    """
    scores, rows = np.full((len(queries), top), -np.inf), np.zeros((len(queries), top), np.int64)
    step = min(_KEYS, _TABLE // max(min(len(queries), _QUERIES), 1))
    with exact_inference(device.type):
        for start in range(0, len(queries), _QUERIES):
            these = slice(start, min(start + _QUERIES, len(queries)))
            block, found = on(device, queries[these], torch.float32), []
            end = these.stop if earlier_only else len(keys)
            for first in range(0, end, step):
                those = slice(first, min(first + step, end))
                table = block @ on(device, keys[those], torch.float32).T
                table = table if adjust is None else adjust(table, these, those)
                if earlier_only and those.stop > start:
                    table.masked_fill_(
                        torch.ones_like(table, dtype=torch.bool).triu_(start - first), -torch.inf
                    )
                values, columns = table.topk(min(top, table.shape[1]))
                found.append((values, columns + first))
            if found:
                values, columns = (torch.cat(side, dim=1) for side in zip(*found, strict=True))
                values, best = values.topk(min(top, values.shape[1]))
                scores[these, : best.shape[1]] = values.cpu().numpy()
                rows[these, : best.shape[1]] = columns.gather(1, best).cpu().numpy()
    return scores, rows


def excluding(device: torch.device, rows: np.ndarray) -> Adjust:
    """Query i does not see key `rows[i]`."""
    excluded = on(device, rows, torch.long)

    def adjust(table: Tensor, these: slice, those: slice) -> Tensor:
        columns = (excluded[these] - those.start)[:, None]
        inside, columns = (columns >= 0) & (columns < table.shape[1]), columns.clamp(0, table.shape[1] - 1)
        return table.scatter_(1, columns, table.gather(1, columns).masked_fill(inside, -torch.inf))

    return adjust


def summed(
    vectors: np.ndarray, owners: np.ndarray, count: int, weights: np.ndarray | None = None
) -> np.ndarray:
    """Each owner's weighted sum, (count, d) float32. Rows whose owner is negative are left out."""
    sums = torch.zeros(count, vectors.shape[1], dtype=torch.float32)
    for start in range(0, len(vectors), _KEYS // 8):
        rows = start + np.flatnonzero(owners[start : start + _KEYS // 8] >= 0)
        block = on(CPU, vectors[rows], torch.float32)
        block = block if weights is None else block.mul_(on(CPU, weights[rows, None], torch.float32))
        sums.index_add_(0, on(CPU, owners[rows], torch.long), block)
    return sums.numpy()

"""Pooling faces by identity. Verification, benchmarks, galleries, audits and training all pool here."""

import numpy as np
import torch

from vmffl.embeddings.arrays import as_tensor, blocks

_BLOCK = 1 << 18  # The numbers that are copied at a time. A block this small stays in the CPU's cache.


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
    for block in blocks(len(owners), _BLOCK // vectors.shape[1]):
        faces = as_tensor(vectors[members[block]], dtype=totals.dtype)  # Indexing has made a copy.
        if weights is not None:
            faces *= as_tensor(weights[block, None], dtype=totals.dtype)
        totals.index_add_(0, as_tensor(owners[block], dtype=torch.long), faces)

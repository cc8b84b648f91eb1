"""Keeping a model's embeddings of cached crops in the cache too."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from vmffl.align import Status
from vmffl.data.crops import STATUSES, CachedCrops
from vmffl.embeddings import Embeddings
from vmffl.files.cache import PASSING, RecordCache
from vmffl.model.runners import Encoded


def cached_results(
    crops: CachedCrops,
    embed: Callable[[np.ndarray], Iterable[Embeddings]],
    model_key: str,
    dim: int,
    has_head: bool,
    block_size: int,
) -> Encoded:
    """Return a network's results for all the crops, calling `embed` with the indices that the cache lacks.

    `model_key` must change whenever the results could. Processes share the work in blocks of `block_size`.
    """
    # A record is float32: the embedding, its norm and, if a head gave it, κ.
    columns = dim + 2 if has_head else dim + 1
    # An unreadable file may be readable next time, so its record is not kept.
    tags = np.where(crops.statuses == STATUSES.index(Status.UNREADABLE), PASSING, 0)

    def records(indices: np.ndarray) -> Iterator[tuple[int, bytes]]:
        rows = (row for batch in embed(indices) for row in _as_table(batch, has_head))
        for tag, row in zip(tags[indices].tolist(), rows, strict=True):
            yield tag, row.tobytes()

    record_size = columns * np.dtype(np.float32).itemsize
    cache = RecordCache("embeddings", f"{model_key}:{crops.fingerprint}", crops.keys, record_size, records)
    cache.fill("Embedding", block_size)
    table = cache.take(np.arange(len(crops.keys))).view(np.float32)
    return Encoded(table[:, :dim], norms=table[:, dim], kappa=table[:, dim + 1] if has_head else None)


def _as_table(batch: Embeddings, has_head: bool) -> np.ndarray:
    arrays = batch.arrays()
    columns = [arrays["embeddings"], arrays["norms"]]
    if has_head:
        columns.append(arrays["kappa"])
    return np.column_stack(columns).astype(np.float32)

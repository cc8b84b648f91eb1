"""The retrieval metrics, for which each item is a query among all the others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from vmffl.errors import InputError

RECALL_RANKS = (1, 2, 4, 8)
_SCORES_AT_A_TIME = 1 << 24


@dataclass(frozen=True)
class Retrieval:
    """The retrieval metrics of a labelled set, as `retrieval` returns them. Each is a mean over the queries.

    R is the number of other items that have the query's class.

    Attributes:
        recall_at: Recall@K for each K: the fraction of the queries that have an item of their class among
            their K nearest neighbours. Recall@1 is also called precision at 1.
        map_at_r: MAP@R (Musgrave et al., 2020): the sum of the precisions at each of the R nearest neighbours
            that has the query's class, divided by R.
        r_precision: The fraction of the R nearest neighbours that have the query's class.
    """

    recall_at: dict[int, float]
    map_at_r: float
    r_precision: float


def retrieval(
    embeddings: npt.ArrayLike | Tensor, labels: npt.ArrayLike | Tensor, ranks: Sequence[int] = RECALL_RANKS
) -> Retrieval:
    """Compute Recall@K, MAP@R and R-precision, with each embedding as a query among all the others.

    The neighbours are ranked by their cosine similarity. An embedding that is alone in its class is not used
    as a query, but the others can retrieve it. The computation runs on the CPU, in blocks of queries.

    Args:
        embeddings: An array or a tensor of shape (N, d). The rows need not be normalised.
        labels: The class of each row, (N,), as numbers or names.
        ranks: The values of K for Recall@K.

    Returns:
        The metrics, as fractions from 0 to 1.

    Raises:
        InputError: The shapes do not match, an embedding is not finite, a rank is below 1, or no class has
            two embeddings.

    Example:
        >>> from vmffl.metrics import retrieval
        >>> embeddings = [[1.0, 0.0], [0.9, 0.1], [0.0, 1.0], [0.8, 0.6]]
        >>> result = retrieval(embeddings, ["cat", "cat", "dog", "dog"])
        >>> result.recall_at[1], result.recall_at[4], result.map_at_r
        (0.75, 1.0, 0.75)
    """
    vectors = embeddings if isinstance(embeddings, Tensor) else torch.from_numpy(np.array(embeddings))
    vectors = vectors.detach().cpu()
    vectors = vectors.to(torch.promote_types(vectors.dtype, torch.float32))
    labels = np.asarray(labels.detach().cpu() if isinstance(labels, Tensor) else labels)
    if vectors.dim() != 2 or labels.shape != vectors.shape[:1]:
        raise InputError(
            f"embeddings must have shape (N, d) and labels shape (N,), not {tuple(vectors.shape)} and "
            f"{labels.shape}"
        )
    is_broken = ~vectors.isfinite().all(1)
    if is_broken.any():
        raise InputError(f"row {int(is_broken.nonzero()[0])} of the embeddings is not finite")
    if min(ranks, default=0) < 1:
        raise InputError(f"ranks must be one or more numbers that are at least 1, not {ranks}")
    _, classes = np.unique(labels, return_inverse=True)
    if len(classes) == classes.max(initial=-1) + 1:
        raise InputError("retrieval needs a class with at least two embeddings, but every label is different")

    directions = torch.nn.functional.normalize(vectors)
    with torch.autocast("cpu", enabled=False):
        return retrieval_by_scores(lambda rows: (directions[rows] @ directions.T).numpy(), classes, ranks)


def retrieval_by_scores(
    scores_of: Callable[[np.ndarray], np.ndarray], classes: np.ndarray, ranks: Sequence[int] = RECALL_RANKS
) -> Retrieval:
    """Compute the metrics from a function that gives a new table of some items' scores with all items."""
    relevant = np.bincount(classes)[classes] - 1
    queries = np.flatnonzero(relevant)
    block_size = max(_SCORES_AT_A_TIME // len(classes), 1)
    recalled = dict.fromkeys(ranks, 0)
    average_precision = 0.0
    r_precision = 0.0
    for start in range(0, len(queries), block_size):
        rows = queries[start : start + block_size]
        table = scores_of(rows)
        table[np.arange(len(rows)), rows] = -np.inf  # A query must not retrieve itself.
        count = min(max(*ranks, relevant[rows].max()), len(classes) - 1)
        neighbours = torch.from_numpy(table).topk(count).indices.numpy()
        is_right = classes[neighbours] == classes[rows, None]

        for rank in recalled:
            recalled[rank] += int(is_right[:, :rank].any(axis=1).sum())
        positions = np.arange(1, count + 1)
        is_hit = is_right & (positions <= relevant[rows, None])
        precision_at_hits = is_hit * is_hit.cumsum(axis=1) / positions  # It is zero at the other positions.
        average_precision += float((precision_at_hits.sum(axis=1) / relevant[rows]).sum())
        r_precision += float((is_hit.sum(axis=1) / relevant[rows]).sum())
    recall_at = {rank: hits / len(queries) for rank, hits in recalled.items()}
    return Retrieval(recall_at, average_precision / len(queries), r_precision / len(queries))

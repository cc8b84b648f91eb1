"""`vmffl.cluster`: exact average-linkage clustering on cosines, cut at a threshold."""

import math
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt
import torch
from scipy.cluster.hierarchy import fcluster, linkage

from vmffl.curation.arguments import check_model, choose_threshold, device_for, is_between, refuse_path
from vmffl.devices.inference import exact_inference
from vmffl.embeddings.arrays import (
    as_tensor,
    blocks,
    components_of,
    excluding,
    inverse,
    nearest,
    row_lengths,
    unit_rows,
)
from vmffl.embeddings.decisions import below_kappa
from vmffl.embeddings.embeddings import Embeddings, as_numbers, warn_of_zeros, with_current_kappa
from vmffl.embeddings.scores import pool_into
from vmffl.errors import InputError

if TYPE_CHECKING:
    from vmffl.model import FaceModel

_MAX_COSINES = 1 << 24  # The cosines that are held at a time while the components are found.
_MAX_FOR_SCIPY = 10_000  # The distances between this many faces take 0.8 GB in SciPy.
_ROWS_AT_A_TIME = 256  # The rows of the table of distances that are computed at a time.
_ROUNDING = 1e-5  # A float32 cosine this far below the threshold may reach it in float64.
_COPY_COSINE = 1 - 1e-6  # From this cosine on, float32 cannot tell two faces from copies of one.


def cluster(
    embeddings: Embeddings | npt.ArrayLike | torch.Tensor,
    threshold: float | None = None,
    *,
    model: "FaceModel | None" = None,
    unsure_below: float | None = None,
    device: str | torch.device | None = None,
) -> np.ndarray:
    """Cluster unlabelled faces by identity.

    The method is exact agglomerative clustering, with average linkage on cosine similarities. You do not need
    to know the number of clusters.

    Args:
        embeddings: An `Embeddings`, or an (N, dim) array or tensor. The rows need not have unit length.
        threshold: Two clusters merge if the mean cosine between their faces is at least this value, from -1
            to 1. None means the model's clustering threshold, which is stricter than its 1:1 threshold.
        model: The model that made the embeddings. It supplies the defaults of `threshold`, `unsure_below`
            and `device`.
        unsure_below: A face whose κ is below this value gets a cluster of its own. None means the model's
            limit, if there is one, and 0 means no limit.
        device: The device that computes the cosines. None means the model's device, or "auto" without a
            model.

    Returns:
        An (N,) integer array with each face's cluster. The clusters are numbered from 0, with the largest
        first. A face that matches no other has a label of its own, never -1.

    Raises:
        InputError: There is no threshold, or an argument is out of range. Or the embeddings have the wrong
            shape, hold NaN or infinity, come from a model other than `model`, or lack the κ that
            `unsure_below` needs.

    Example:
        >>> import vmffl
        >>> vectors = [[1.0, 0.0], [0.0, 1.0], [0.9, 0.1], [-1.0, 0.0]]
        >>> vmffl.cluster(vectors, threshold=0.5).tolist()
        [0, 1, 0, 2]
    """
    threshold = choose_threshold(threshold, model)
    device = device_for(device, model)
    if isinstance(embeddings, Embeddings):
        faces = embeddings
        faces.check()
    else:
        refuse_path(embeddings, "embeddings")
        vectors = np.atleast_1d(as_numbers(embeddings, "embeddings"))
        faces = Embeddings([""] * len(vectors), vectors)
    if len(faces):
        check_model(faces, model, "embeddings")
    warn_of_zeros(faces.names, row_lengths(faces.embeddings))
    rows = np.flatnonzero(~unsure_faces(faces, model, unsure_below))
    units = unit_rows(faces.embeddings if len(rows) == len(faces) else faces.embeddings[rows])

    # Until the last step, a cluster is identified by the row of its first face.
    clusters = np.arange(len(faces))
    # Two clusters merge only if some pair across them passes the threshold, so none spans two components.
    for members in _components(units, threshold, device):
        if len(members) < 2:
            continue
        if len(members) <= _MAX_FOR_SCIPY:
            labels = _link_with_scipy(units[members], threshold)
        else:
            labels = _link_mutual_neighbours(units[members], threshold, device)
        _, first_member, cluster_of_member = np.unique(labels, return_index=True, return_inverse=True)
        member_rows = rows[members]
        clusters[member_rows] = member_rows[first_member][cluster_of_member]

    _, cluster_of_face, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
    largest_first = np.argsort(-sizes, kind="stable")
    rank_of_cluster = np.argsort(largest_first)
    return rank_of_cluster[cluster_of_face]


def unsure_faces(
    faces: Embeddings, model: "FaceModel | None", unsure_below: float | None = None
) -> np.ndarray:
    """Return whether each face's κ is below `unsure_below`, or else below the model's limit."""
    if unsure_below is None:
        if model is None:
            return np.zeros(len(faces), bool)
        current = with_current_kappa(faces, model.card.calibration).kappa
        return below_kappa(faces.kappa if current is None else current, model.card.unsure_below, len(faces))
    if not is_between(unsure_below, 0, math.inf):
        raise InputError(f"unsure_below must be a κ of 0 or more, not {unsure_below!r}")
    if faces.kappa is None and unsure_below > 0:
        raise InputError("unsure_below needs each face's κ. Give an Embeddings that has `kappa`")
    return below_kappa(faces.kappa, unsure_below, len(faces))


def _components(units: np.ndarray, threshold: float, device: torch.device) -> list[np.ndarray]:
    """Return the rows of each connected component of the graph of pairs that pass the threshold."""
    count = len(units)
    vectors = as_tensor(units, device)
    labels = np.arange(count)
    for block in blocks(count, _MAX_COSINES // max(count, 1)):
        with exact_inference(device):
            # The cosines get no name, so that they are freed as soon as they are compared.
            passes = (vectors[block] @ vectors[: block.stop].T >= threshold - _ROUNDING).cpu().numpy()
        rows, columns = np.divmod(np.flatnonzero(passes), passes.shape[1])
        left = labels[block.start + rows]
        right = labels[columns]
        is_new = left != right
        if is_new.any():
            labels = _first_of_component(left[is_new], right[is_new], count)[labels]
    order = np.argsort(labels, kind="stable")
    starts = np.flatnonzero(np.diff(labels[order])) + 1
    return np.split(order, starts)


def _first_of_component(left: np.ndarray, right: np.ndarray, count: int) -> np.ndarray:
    """Return the first node of each node's connected component, given the edges (left[i], right[i])."""
    components = components_of(left, right, count)
    _, first_nodes = np.unique(components, return_index=True)
    return first_nodes[components]


def _link_with_scipy(units: np.ndarray, threshold: float) -> np.ndarray:
    """Return a label for each face, by average linkage on the table of all distances."""
    tree = linkage(_condensed_distances(units.astype(np.float64)), "average")
    return fcluster(tree, 1 - threshold, "distance")


def _condensed_distances(units: np.ndarray) -> np.ndarray:
    """Return the cosine distance from each row to every later row, in the order that SciPy expects."""
    parts = []
    for block in blocks(len(units), _ROWS_AT_A_TIME):
        table = units[block] @ units.T
        for row, cosines in enumerate(table, block.start):
            parts.append(1 - cosines[row + 1 :])
    distances = np.concatenate(parts)
    return distances.clip(min=0, out=distances)


def _link_mutual_neighbours(units: np.ndarray, threshold: float, device: torch.device) -> np.ndarray:
    """Return the same clusters with no table of distances, by merging mutual neighbours (Murtagh, 1983).

    The average cosine between two clusters is the dot product of their means. A merge never raises a
    cluster's best cosine, so a cluster whose best is below the threshold is finished.
    """
    count = len(units)
    labels = np.arange(count)  # Each face's cluster. The arrays below have a row for each cluster.
    means = units * inverse(row_lengths(units))[:, None]  # Copies then have a cosine of 1, to rounding.
    sizes: np.ndarray = np.ones(count)
    neighbour = np.arange(count)
    best_cosine = np.zeros(count)
    active = np.arange(count)  # The clusters that may still merge.
    stale = active  # Those of them whose nearest neighbour has to be found.
    while len(active) > 1:
        not_itself = excluding(np.searchsorted(active, stale), device)
        found = nearest(means[stale], means[active], adjust=not_itself, device=device)
        best_cosine[stale] = found.scores[:, 0]
        neighbour[stale] = active[found.rows[:, 0]]
        active = active[best_cosine[active] >= threshold]
        if len(active) < 2:
            break

        is_mutual = neighbour[neighbour[active]] == active
        # Copies of one image tie, so only one pair of them is mutual. They merge all at once instead.
        merging = active[is_mutual | (best_cosine[active] >= _COPY_COSINE)]
        if not len(merging):  # Ties can leave no pair mutual. Then the best pair merges.
            merging = active[[best_cosine[active].argmax()]]
        new_label = _first_of_component(merging, neighbour[merging], count)
        absorbed = np.flatnonzero(new_label != np.arange(count))
        kept = new_label[absorbed]
        new_sizes = np.bincount(new_label, sizes, count)
        pool_into(means, means[absorbed] - means[kept], kept, weights=sizes[absorbed] / new_sizes[kept])
        sizes = new_sizes

        labels = new_label[labels]
        active = np.unique(new_label[active])
        changed = np.concatenate([kept, absorbed])
        stale = active[np.isin(active, changed) | np.isin(neighbour[active], changed)]
    return labels

"""Grouping faces by person: exact average linkage on cosines, cut at a threshold."""

import numpy as np
import torch
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from vmffl.devices import exact_inference
from vmffl.embeddings.nearest import CPU, excluding, nearest, on, unit_rows

_TABLE = 1 << 24
_LARGEST_TABLE = 10_000  # faces, whose distances take 0.8 GB in SciPy


def cluster(
    vectors: np.ndarray, threshold: float, alone: np.ndarray | None = None, device: torch.device = CPU
) -> np.ndarray:
    """Each face's group, numbered from 0 with the largest first. Faces flagged `alone` join none."""
    rows = np.arange(len(vectors)) if alone is None else np.flatnonzero(~alone)
    units, groups = (
        unit_rows(vectors if len(rows) == len(vectors) else vectors[rows]),
        np.arange(len(vectors)),
    )
    # Two groups merge only if some pair across them passes the threshold, so no group spans two components.
    components = _components(units, threshold, device)
    order = np.argsort(components, kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(components[order])) + 1):
        if len(members) > 1:
            is_small = len(members) <= _LARGEST_TABLE
            labels = (
                _by_scipy(units[members], threshold)
                if is_small
                else _by_neighbours(units[members], threshold, device)
            )
            _, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
            groups[rows[members]] = rows[members][first][inverse]
    _, inverse, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    return np.argsort(np.argsort(-sizes, kind="stable"))[inverse]


def _components(units: np.ndarray, threshold: float, device: torch.device) -> np.ndarray:
    count, vectors = len(units), on(device, units)
    labels, step = np.arange(count), max(_TABLE // max(count, 1), 1)
    for start in range(0, count, step):
        with exact_inference(device.type):
            passed = (
                (vectors[start : start + step] @ vectors[: start + step].T >= threshold - 1e-5).cpu().numpy()
            )
        rows, columns = np.divmod(np.flatnonzero(passed), passed.shape[1])
        left, right = labels[start + rows], labels[columns]
        if (is_new := left != right).any():
            edges = coo_array(
                (np.ones(is_new.sum(), bool), (left[is_new], right[is_new])), shape=(count, count)
            )
            labels = connected_components(edges, directed=False)[1][labels]
    return labels


def _by_scipy(units: np.ndarray, threshold: float) -> np.ndarray:
    exact = units.astype(np.float64)
    tables = ((start, exact[start : start + 256] @ exact.T) for start in range(0, len(exact), 256))
    distances = np.concatenate(
        [1 - row[start + n + 1 :] for start, table in tables for n, row in enumerate(table)]
    )
    return fcluster(linkage(distances.clip(min=0, out=distances), "average"), 1 - threshold, "distance")


def _by_neighbours(units: np.ndarray, threshold: float, device: torch.device) -> np.ndarray:
    """The same result with no table of distances, by merging mutual nearest neighbours (Murtagh, 1983).

    Two groups' average cosine is the product of their means, and a merge never raises a group's best.
    """
    means, sizes, groups = units.copy(), np.ones(len(units)), np.arange(len(units))
    live, partner, best = groups.copy(), groups.copy(), np.zeros(len(units))
    stale = live
    while len(live) > 1:
        scores, found = nearest(
            means[stale], means[live], 1, excluding(device, np.searchsorted(live, stale)), device
        )
        best[stale], partner[stale] = scores[:, 0], live[found[:, 0]]
        live = live[best[live] >= threshold]
        if len(live) < 2:
            break
        kept = live[(partner[partner[live]] == live) & (live < partner[live])]
        kept = kept if len(kept) else live[[best[live].argmax()]]  # ties can leave no pair mutual
        gone = partner[kept]
        shares = (sizes[gone] / (sizes[kept] + sizes[gone]))[:, None]
        means[kept] += shares * (means[gone] - means[kept])
        sizes[kept] += sizes[gone]
        renamed = np.arange(len(units))
        renamed[gone] = kept
        groups, live = renamed[groups], np.setdiff1d(live, gone)
        stale = live[np.isin(partner[live], np.concatenate([kept, gone]))]
    return groups

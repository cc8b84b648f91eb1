"""The connected components of a graph."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components


def components_of(left: np.ndarray, right: np.ndarray, count: int) -> np.ndarray:
    """Return the number of each of `count` nodes' connected component, given edges (left[i], right[i])."""
    graph = coo_array((np.ones(len(left), bool), (left, right)), shape=(count, count))
    _, components = connected_components(graph, directed=False)
    return components

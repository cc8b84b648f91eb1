"""Retrieval in a folder with one subfolder per class: each image is a query among all the others.

The images need not be faces.
"""

from dataclasses import replace

import numpy as np

from vmffl.benchmarks.description import Benchmark
from vmffl.benchmarks.folder import labelled
from vmffl.benchmarks.location import Location
from vmffl.errors import InputError


def read(location: Location) -> Benchmark:
    """Read a folder with one subfolder per class, and use each image as a query among all the others.

    The metrics are Recall@K and MAP@R. The images need not be faces. An image that is alone in its class is
    not used as a query.

    Args:
        location: `root` is the folder. `protocol` is an optional list of the classes to keep.

    Returns:
        A benchmark that measures retrieval.

    Raises:
        InputError: The folder or the list cannot be read, there are fewer than two classes, or no class has
            two images.
    """
    benchmark = labelled(location, "retrieval")
    _, class_sizes = np.unique(np.asarray(benchmark.subjects), return_counts=True)
    if len(class_sizes) < 2 or class_sizes.max() < 2:
        raise InputError(
            f"{benchmark.title}: needs at least two classes, one of them with at least two images"
        )
    return replace(benchmark, retrieves=True)

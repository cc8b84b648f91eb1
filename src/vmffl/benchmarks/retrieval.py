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
    """Describe the queries, of which at least one must have something to find."""
    benchmark = labelled(location, "retrieval")
    _, class_sizes = np.unique(np.asarray(benchmark.subjects), return_counts=True)
    if len(class_sizes) < 2 or class_sizes.max() < 2:
        raise InputError(f"{benchmark.title}: needs two classes, and two images of at least one of them")
    return replace(benchmark, retrieves=True)

"""Retrieval in class folders: each picture is a query among all the others.

For sets that are not faces too.
"""

from dataclasses import replace

import numpy as np

from vmffl.benchmarks.description import Benchmark
from vmffl.benchmarks.folder import labelled
from vmffl.benchmarks.location import Location
from vmffl.errors import InputError


def read(location: Location) -> Benchmark:
    benchmark = labelled(location, "retrieval")
    counts = np.unique(np.asarray(benchmark.subjects), return_counts=True)[1]
    if len(counts) < 2 or counts.max() < 2:
        raise InputError(f"{benchmark.title}: needs two classes, and two pictures of at least one of them")
    return replace(benchmark, retrieves=True)

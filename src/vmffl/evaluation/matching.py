"""Putting the faces of an embeddings file, or of another model, into a benchmark's order."""

from collections import deque
from dataclasses import replace

import numpy as np

from vmffl.align import Face
from vmffl.benchmarks import Benchmark
from vmffl.embeddings import Embeddings
from vmffl.errors import InputError
from vmffl.evaluation.faces import file_of
from vmffl.images.names import NameIndex

_MISSING = -1


def rows_for(benchmark: Benchmark, stored: Embeddings, origin: object) -> Embeddings:
    """Return the stored embeddings of the benchmark's faces, in its order.

    A face is stored under its name or its file. The stored names may all start with the same extra folders.
    """
    row_of = _rows_by_name(stored, origin)
    spellings = [(face.name, file_of(benchmark, index)) for index, face in enumerate(benchmark.faces)]
    rows = np.array([row_of.get(name, row_of.get(file, _MISSING)) for name, file in spellings])
    inexact = np.flatnonzero(rows == _MISSING)
    if len(inexact):
        index = NameIndex(row_of)
        folders = [index.folder_before(spelling, origin) for spelling in spellings[inexact[0]]]
        folder = min((folder for folder in folders if folder is not None), key=len, default="")
        for position in inexact:
            name, file = spellings[position]
            match = index.find(folder + name, origin) or index.find(folder + file, origin)
            rows[position] = _MISSING if match is None else row_of[match]
    missing = np.flatnonzero(rows == _MISSING)
    if len(missing):
        raise InputError(
            f"{origin}: has no embedding for {file_of(benchmark, missing[0])} ({len(missing):,} of "
            f"{len(rows):,} are missing). Its names look like {stored.names[0]}"
        )
    return stored.take(rows)


def in_order_of(first: Benchmark, other: Benchmark, labels: str) -> tuple[Benchmark, np.ndarray]:
    """Return another model's copy of a benchmark in the first's order, and the indices that its faces had.

    The copies can differ when the faces are whatever a folder or an embeddings file holds.
    """
    is_fixed_by_list = bool(first.folds) or not all(face.person for face in first.faces)
    if is_fixed_by_list:
        return other, np.arange(len(other.faces))
    unused: dict[str, deque[int]] = {}  # Several faces may have one name.
    for row, face in enumerate(other.faces):
        unused.setdefault(_name_from_identity(face), deque()).append(row)
    index = NameIndex(unused)

    rows = []
    only_in_one = []
    for name in map(_name_from_identity, first.faces):
        match = index.find(name, labels)
        if match is not None and unused[match]:
            rows.append(unused[match].popleft())
        else:
            only_in_one.append(name)
    only_in_one += [name for name, rest in unused.items() if rest]
    if only_in_one:
        raise InputError(
            f"{labels} cover different faces ({len(first.faces):,} and {len(other.faces):,}). "
            f"Only one of them has {min(only_in_one)}. Compare models on the same images"
        )
    return replace(first, faces=[other.faces[row] for row in rows], root=other.root), np.array(rows)


def _rows_by_name(stored: Embeddings, origin: object) -> dict[str, int]:
    row_of: dict[str, int] = {}
    for row, name in enumerate(stored.names):
        earlier = row_of.setdefault(name, row)
        if earlier != row and (stored.embeddings[earlier] != stored.embeddings[row]).any():
            raise InputError(f"{origin}: '{name}' has two different embeddings")
    return row_of


def _name_from_identity(face: Face) -> str:
    """Return a face's name from its identity's folder on, whatever folders come before that."""
    _, folder, inside = f"/{face.name}".partition(f"/{face.person}/")
    return f"{face.person}/{inside if folder else face.name}"

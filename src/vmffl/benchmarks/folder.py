"""A folder with one subfolder per identity or class, for verification of every pair, search or retrieval.

The images need not be faces.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from vmffl.align import Face
from vmffl.benchmarks.description import Benchmark, all_pairs_of
from vmffl.benchmarks.location import Location
from vmffl.errors import InputError, setting
from vmffl.images.folders import Locator, list_images, no_face_images, people_root
from vmffl.images.identities import people_of, person_in, person_key, read_people, refuse_splits
from vmffl.settings import Count


def read(location: Location) -> Benchmark:
    """Read a folder with one subfolder per identity, and score every pair of its images.

    Images that are not in an identity's subfolder are left out, and a note reports them.

    Args:
        location: `root` is the folder. `protocol` is an optional list of the identities to keep.

    Returns:
        A benchmark with one trial of all pairs.

    Raises:
        InputError: The folder or the list cannot be read, or there are too few or too many images (see
            `all_pairs_of`).
    """
    benchmark = _labelled(location, "folder")
    all_pairs = all_pairs_of(benchmark.title, np.asarray(benchmark.subjects))
    return replace(benchmark, trials=all_pairs.trials)


def _labelled(location: Location, kind: str) -> Benchmark:
    """Return a benchmark with faces and identities, but no comparisons. Its title starts with `kind`."""
    root = people_root(location.root) if location.root else None
    faces = _all_faces(location, root)
    images = ((face.name, face.person) for face in faces)
    refuse_splits(root or "the embeddings file", (face.person for face in faces), images)
    strays = [face.name for face in faces if not face.person]
    notes = []
    if strays:
        notes.append(f"Left out {len(strays)} images that are in no identity's folder, such as {strays[0]}.")
    faces = [face for face in faces if face.person]

    title = f"{kind} {root.name}" if root else kind
    if location.protocol is not None:
        listed = read_people(location.protocol, {face.person for face in faces})
        faces = [face for face in faces if person_key(face.person) in listed]
        title += f" ({location.protocol.name})"
    if location.names is not None and location.root is not None and root is not None:
        root = _root_of_names(location.names, root, location.root)
    identities, labels = np.unique([face.person for face in faces], return_inverse=True)
    return Benchmark(title, faces, root, subjects=labels, people=identities.tolist(), notes=notes)


def _all_faces(location: Location, root: Path | None) -> list[Face]:
    """Return the faces of the embeddings file if there is one, or else those under `root`."""
    if location.names is not None:
        identities = location.people or people_of(location.names)
        return [Face(name, person=person) for name, person in zip(location.names, identities, strict=True)]
    if root is None:
        raise InputError(f"give {setting('root')}, a folder with one subfolder per identity")
    names = [*list_images(root), *no_face_images(root)]
    return [Face(name, person=person_in(name)) for name in sorted(names)]


def _root_of_names(names: Sequence[str], identities_root: Path, given_root: Path) -> Path:
    """Return the folder that the names in an embeddings file are relative to."""
    for root in identities_root, given_root:
        if Locator(root).find(names[0]):
            return root
    return identities_root


def read_retrieval(location: Location) -> Benchmark:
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
    benchmark = _labelled(location, "retrieval")
    _, class_sizes = np.unique(np.asarray(benchmark.subjects), return_counts=True)
    if len(class_sizes) < 2 or class_sizes.max() < 2:
        raise InputError(
            f"{benchmark.title}: needs at least two classes, one of them with at least two images"
        )
    return replace(benchmark, retrieves=True)


def read_search(
    location: Location,
    fpir: Annotated[float, Field(gt=0, lt=1)] = 0.01,
    identities: Count | None = None,
) -> Benchmark:
    """Read a folder with one subfolder per identity, and test 1:N search as `vmffl identify` decides it.

    Some identities are enrolled from one image each, and all the other images are probes. That is repeated
    with other identities and images. The metrics are the FPIR and the FNIR.

    Args:
        location: `root` is the folder. `protocol` is an optional list of the identities to keep.
        fpir: The false-positive identification rate for which each gallery sets its threshold.
        identities: The number of identities in each gallery. By default, it is half of them.

    Returns:
        A benchmark that measures open-set search.

    Raises:
        InputError: The folder or the list cannot be read, no identity would be left out, or none has two
            images.
    """
    benchmark = _labelled(location, "search")
    count = len(benchmark.people)
    size = identities or max(count // 2, 1)
    if size >= count or len(benchmark.faces) == count:
        raise InputError(
            f"{benchmark.title}: needs more than {size:,} identities, some of them with several images, but "
            f"has {len(benchmark.faces):,} images of {count:,}"
        )
    return replace(benchmark, open_set=(fpir, size), known_by=("fpir", "fnir", "threshold", "identities"))

"""Your own person/photo folders: every pair of photographs, of everyone or of those whom a list names."""

import os
from dataclasses import replace

import numpy as np

from vmffl.align import Face
from vmffl.align.folders import NO_FACE_FOLDER, list_images, people_root, walk_images
from vmffl.benchmarks.description import Benchmark, all_pairs_of
from vmffl.benchmarks.place import Place
from vmffl.data.people import person_key, read_people
from vmffl.errors import InputError


def read(place: Place) -> Benchmark:
    root = people_root(place.root) if place.root else None
    if place.names is not None:
        names = [name.replace("\\", "/") for name in place.names]
        shared = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071
        names = [name[shared:] for name in names]
    elif root is not None:
        faceless = root / NO_FACE_FOLDER
        names = sorted([*list_images(root), *(walk_images(faceless) if faceless.is_dir() else ())])
    else:
        raise InputError("give --root, a folder with one folder of photographs a person")
    loose = [name for name in names if "/" not in name]
    names = [name for name in names if "/" in name]
    title = f"folder {root.name}" if root else "folder"
    if place.protocol is not None:
        listed = read_people(place.protocol, {name.partition("/")[0] for name in names})
        names = [name for name in names if person_key(name.partition("/")[0]) in listed]
        title += f" ({place.protocol.name})"
    people, labels = np.unique([name.partition("/")[0] for name in names], return_inverse=True)
    notes = (
        [f"Left out {len(loose)} pictures that are in no person's folder, such as {loose[0]}."]
        if loose
        else []
    )
    benchmark = all_pairs_of(title, labels)
    return replace(
        benchmark, faces=[Face(name) for name in names], root=root, people=people.tolist(), notes=notes
    )

"""Your own person/photo folders: every pair of photographs, of everyone or of those whom a list names."""

from dataclasses import replace

import numpy as np

from vmffl.align import Face
from vmffl.benchmarks.description import Benchmark, all_pairs_of
from vmffl.benchmarks.location import Location
from vmffl.errors import InputError
from vmffl.images.folders import NO_FACE_FOLDER, list_images, people_root, walk_images
from vmffl.images.people import people_of, person_in, person_key, read_people


def read(location: Location) -> Benchmark:
    benchmark = labelled(location, "folder")
    return replace(benchmark, trials=all_pairs_of(benchmark.title, np.asarray(benchmark.subjects)).trials)


def labelled(location: Location, kind: str) -> Benchmark:
    """The faces and their people, with nothing to compare yet."""
    root = people_root(location.root) if location.root else None
    if location.names is not None:
        names, people = location.names, location.people or people_of(location.names)
    elif root is not None:
        faceless = root / NO_FACE_FOLDER
        names = sorted([*list_images(root), *(walk_images(faceless) if faceless.is_dir() else ())])
        people = [person_in(name) for name in names]
    else:
        raise InputError("give --root, a folder with one folder of photographs a person")
    faces = [Face(name, person=person) for name, person in zip(names, people, strict=True)]
    loose = [face.name for face in faces if not face.person]
    notes = [
        f"Left out {len(loose)} pictures that are in no person's folder, such as {name}."
        for name in loose[:1]
    ]
    faces = [face for face in faces if face.person]
    title = f"{kind} {root.name}" if root else kind
    if location.protocol is not None:
        listed = read_people(location.protocol, {face.person for face in faces})
        faces = [face for face in faces if person_key(face.person) in listed]
        title += f" ({location.protocol.name})"
    distinct, labels = np.unique([face.person for face in faces], return_inverse=True)
    if location.names is not None and location.root is not None:  # the names may start at a wrapping folder
        root = next((base for base in (root, location.root) if base and (base / names[0]).exists()), root)
    return Benchmark(title, faces, root, subjects=labels, people=distinct.tolist(), notes=notes)

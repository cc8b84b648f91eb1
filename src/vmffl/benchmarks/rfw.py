"""Racial Faces in the Wild (Wang et al., 2019): LFW's protocol for each of four demographic groups."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from vmffl.align import Face
from vmffl.benchmarks.description import Benchmark, Numbering, Pairs
from vmffl.benchmarks.lfw import read_folds
from vmffl.benchmarks.location import Location
from vmffl.errors import InputError, setting
from vmffl.files.lists import read_rows
from vmffl.files.reading import find_list
from vmffl.images.identities import file_stem
from vmffl.images.names import is_image_name

GROUPS = ("African", "Asian", "Caucasian", "Indian")
_LIST_FOLDERS = ("", "{group}/", "txts/{group}/", "test/txts/{group}/")
_IMAGE_FOLDERS = ("", "data/", "test/data/")
_THRESHOLDS = (
    "Each group's accuracy uses thresholds fitted on that group's folds, as in published results. The error "
    "rates by group use one threshold for all groups, as in a deployed system."
)


def read(location: Location) -> Benchmark:
    """Read Racial Faces in the Wild (RFW): 6,000 pairs in ten folds for each of four demographic groups.

    The lists are `txts/<Group>/<Group>_pairs.txt`, and the images are in `data/<Group>/`. The landmarks in
    `<Group>_lmk.txt` are used if that file exists. The detector runs on images that have no landmarks. Each
    group's accuracy uses thresholds that are fitted on that group's folds.

    Args:
        location: `subset` is `african`, `asian`, `caucasian` or `indian`. The default is all four groups. If
            `protocol` is one group's list or folder, it is that group.

    Returns:
        A benchmark with the folds of the chosen groups.

    Raises:
        InputError: A list is missing or malformed.
    """
    lists = _find_lists(location)
    groups = list(lists)
    names: Numbering[str] = Numbering()
    folds: list[Pairs] = []
    fold_groups: list[str] = []
    landmarks: dict[tuple[str, str], np.ndarray] = {}
    for group, path in lists.items():
        own_folds = read_folds(path, names, folder=f"{group}/")
        folds += own_folds
        fold_groups += [group] * len(own_folds)
        if location.names is None:
            landmarks |= _read_landmarks(location, path.parent, group)

    faces = []
    for name in names:
        group, identity, file = name.split("/")
        faces.append(Face(name, landmarks=landmarks.get((group, file_stem(file))), person=identity))
    if len(groups) > 1:
        files = None
        root = location.image_root(faces[0].name, *_IMAGE_FOLDERS)
    else:  # The images or their embeddings may start inside the group's folder.
        files = [face.name.partition("/")[2] for face in faces]
        spellings = groups[0], groups[0].lower()
        root = location.image_root(files[0], *(top + name for top in _IMAGE_FOLDERS for name in spellings))
    return Benchmark(
        "RFW" if len(groups) > 1 else f"RFW, {groups[0]}",
        faces,
        root,
        files=files,
        folds=folds,
        fold_groups=fold_groups,
        people=sorted({face.person for face in faces}),
        notes=[_THRESHOLDS] if len(groups) > 1 else [],
    )


def _find_lists(location: Location) -> dict[str, Path]:
    """Return the list of each group that is evaluated."""
    protocol = location.protocol
    groups = [group for group in GROUPS if location.subset in (None, group.lower())]
    if protocol is not None:
        words = re.findall("[a-z]+", protocol.name.lower()) if protocol.is_file() else [protocol.name.lower()]
        named = [group for group in GROUPS if group.lower() in words]
        if len(named) == 1 and named[0] not in groups:
            raise InputError(f"{protocol} seems to be for the group {named[0]}, not for {groups[0]}")
        if len(named) == 1:
            groups = named
        if protocol.is_file() and len(groups) > 1:
            raise InputError(
                f"{protocol}: say which group this list is for, as in {setting('subset', 'asian')}"
            )
        if protocol.is_file():
            return {groups[0]: protocol}
    lists = {group: location.need(*_places_of(group, "pairs")) for group in groups}
    location.check_used(lists.values())
    return lists


def _places_of(group: str, kind: str) -> list[str]:
    return [f"{folder.format(group=group)}{group}_{kind}.txt" for folder in _LIST_FOLDERS]


def _read_landmarks(location: Location, folder: Path, group: str) -> dict[tuple[str, str], np.ndarray]:
    """Return the five landmarks by group and file name. Without their list, the detector finds them."""
    path = find_list([f"{group}_lmk.txt"], [folder])
    if path is None and location.root is not None:  # A user's own list of pairs may be anywhere.
        path = replace(location, protocol=None).find(*_places_of(group, "lmk"))
    if path is None:
        return {}
    rows = read_rows(path, _parse_landmarks, "'path label x1 y1 … x5 y5'")
    return {(group, stem): points for stem, points in rows}


def _parse_landmarks(cells: list[str]) -> tuple[str, np.ndarray]:
    image, _label, *numbers = cells
    if not is_image_name(image):
        raise ValueError(image)
    return file_stem(image), np.array(numbers, float).reshape(5, 2)

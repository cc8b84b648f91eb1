"""Racial Faces in the Wild (Wang et al., 2019): LFW's protocol for each of four demographic groups."""

from pathlib import Path

import numpy as np

from vmffl.align import Face
from vmffl.benchmarks.description import Benchmark, Numbering, Pairs
from vmffl.benchmarks.lfw import read_folds
from vmffl.benchmarks.location import Location
from vmffl.files.lists import find_list, read_rows
from vmffl.images.identities import file_stem
from vmffl.images.names import is_image_name

GROUPS = ("African", "Asian", "Caucasian", "Indian")
_LIST_FOLDERS = ("", "{group}/", "txts/{group}/", "test/txts/{group}/")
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
        location: `subset` is `african`, `asian`, `caucasian` or `indian`. The default is all four groups.

    Returns:
        A benchmark with the folds of the chosen groups.

    Raises:
        InputError: A list is missing or malformed.
    """
    groups = [group for group in GROUPS if location.subset in (None, group.lower())]
    names: Numbering[str] = Numbering()
    folds: list[Pairs] = []
    fold_groups: list[str] = []
    landmarks: dict[tuple[str, str], np.ndarray] = {}
    for group in groups:
        path = location.need(*(f"{folder.format(group=group)}{group}_pairs.txt" for folder in _LIST_FOLDERS))
        own_folds = read_folds(path, names, folder=f"{group}/")
        folds += own_folds
        fold_groups += [group] * len(own_folds)
        if location.names is None:
            landmarks |= _read_landmarks(path.parent, group)

    faces = []
    for name in names:
        group, identity, file = name.split("/")
        faces.append(Face(name, landmarks=landmarks.get((group, file_stem(file))), person=identity))
    return Benchmark(
        "RFW" if location.subset is None else f"RFW, {groups[0]}",
        faces,
        location.image_root(faces[0].name, "data", "test/data"),
        folds=folds,
        fold_groups=fold_groups,
        people=sorted({face.person for face in faces}),
        notes=[_THRESHOLDS] if location.subset is None else [],
    )


def _read_landmarks(folder: Path, group: str) -> dict[tuple[str, str], np.ndarray]:
    """Return the five landmarks by group and file name. Without their list, the detector finds them."""
    path = find_list([f"{group}_lmk.txt"], [folder])
    if path is None:
        return {}
    rows = read_rows(path, _parse_landmarks, "'path label x1 y1 … x5 y5'")
    return {(group, stem): points for stem, points in rows}


def _parse_landmarks(cells: list[str]) -> tuple[str, np.ndarray]:
    image, _label, *numbers = cells
    if not is_image_name(image):
        raise ValueError(image)
    return file_stem(image), np.array(numbers, float).reshape(5, 2)

"""Cross-Age LFW and Cross-Pose LFW (Zheng et al., 2017 and 2018), which share a format."""

from pathlib import Path

import numpy as np

from vmffl.align import Face
from vmffl.benchmarks.comparisons import Pairs
from vmffl.benchmarks.description import Benchmark, Numbering, into_folds
from vmffl.benchmarks.lfw import PEOPLE_LISTS
from vmffl.benchmarks.location import Location
from vmffl.benchmarks.points import read_points
from vmffl.errors import InputError
from vmffl.lists import fields, find_list, read_rows

_FOLDS = 10
_FOLDERS = ("images&landmarks/images&landmarks/images", "images&landmarks/images", "images", "aligned images")


def read_calfw(location: Location) -> Benchmark:
    """Read Cross-Age LFW (CALFW), whose genuine pairs have an age gap.

    The list is `pairs_CALFW.txt`. The images are in `images/`, and their landmark files are used if they
    exist. The authors' `aligned images/` can be used instead.

    Args:
        location: `root` is the folder of the images or of the whole download. `protocol` is the list or its
            folder.

    Returns:
        A benchmark with ten folds, or one fold if there are fewer than ten pairs of either kind.

    Raises:
        InputError: The list is missing, or the list or a landmark file is malformed.
    """
    return _read(location, "CALFW", "CA_landmarks", paper={"accuracy": 0.9420})


def read_cplfw(location: Location) -> Benchmark:
    """Read Cross-Pose LFW (CPLFW), whose genuine pairs have a pose difference.

    The list is `pairs_CPLFW.txt`. The images are in `images/`, and their landmark files are used if they
    exist. The authors' `aligned images/` can be used instead.

    Args:
        location: `root` is the folder of the images or of the whole download. `protocol` is the list or its
            folder.

    Returns:
        A benchmark with ten folds, or one fold if there are fewer than ten pairs of either kind.

    Raises:
        InputError: The list is missing, or the list or a landmark file is malformed.
    """
    return _read(location, "CPLFW", "CP_landmarks", paper={})


def _read(location: Location, title: str, landmark_folder: str, paper: dict[str, float]) -> Benchmark:
    path = location.list_file(f"pairs_{title}.txt")
    names: Numbering[str] = Numbering()
    pairs = _read_pairs(path, names)
    wrapped_folders = [f"{title.lower()}/{folder}" for folder in _FOLDERS]
    root = location.image_root(next(iter(names)), *_FOLDERS, *wrapped_folders)

    landmark_folders = []
    # The landmarks are those of the original images, not of the authors' own aligned ones.
    if root is not None and location.names is None and "aligned" not in root.name.lower():
        landmark_folders = [root.parent / landmark_folder, root / landmark_folder, root]
    faces = [
        Face(name, landmarks=_landmarks(name, landmark_folders), person=name.rpartition("_")[0])
        for name in names
    ]
    return Benchmark(
        title,
        faces,
        root,
        folds=into_folds(pairs, _fold_numbers(pairs), path),
        people=sorted({face.person for face in faces}),
        paper=paper,
        overlaps=PEOPLE_LISTS,
    )


def _parse(line: str) -> tuple[str, int]:
    name, tag = fields(line)
    if "." not in name:
        raise ValueError(name)
    return name, int(tag)


def _read_pairs(path: Path, names: Numbering[str]) -> Pairs:
    """Read a list in which every two lines are a pair. They share a tag, which is 0 if it is non-mated."""
    rows = list(read_rows(path, _parse, "'file tag'"))
    if len(rows) % 2 != 0:
        raise InputError(f"{path}: lists an odd number of images ({len(rows)}). Each pair needs two lines.")
    pairs = []
    for (first, tag), (second, other_tag) in zip(rows[::2], rows[1::2], strict=True):
        if tag != other_tag:
            raise InputError(
                f"{path}: {first} and {second} form a pair, but have different tags ({tag} and {other_tag})"
            )
        pairs.append((first, second, tag != 0))
    return names.pairs(pairs)


def _fold_numbers(pairs: Pairs) -> np.ndarray:
    """Return each pair's fold. All the mated pairs come first, so each kind is split separately."""
    mated = np.flatnonzero(pairs.same)
    non_mated = np.flatnonzero(~pairs.same)
    folds = np.ones(len(pairs), int)
    if min(len(mated), len(non_mated)) >= _FOLDS:
        for rows in mated, non_mated:
            folds[rows] = np.arange(len(rows)) * _FOLDS // len(rows) + 1
    return folds


def _landmarks(name: str, folders: list[Path]) -> np.ndarray | None:
    path = find_list([f"{Path(name).stem}_5loc_attri.txt"], folders)
    if path is None:
        return None
    points = read_points(path, "'x y'")
    if len(points) != 5:
        raise InputError(f"{path}: expected five landmarks, found {len(points)}")
    return points

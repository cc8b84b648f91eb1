"""Cross-Age LFW and Cross-Pose LFW (Zheng et al., 2017 and 2018), which share a format."""

from pathlib import Path

import numpy as np

from vmffl.align import Face
from vmffl.benchmarks.description import Benchmark, Numbering, into_folds
from vmffl.benchmarks.location import Location
from vmffl.errors import InputError
from vmffl.lists import fields, find_list, read_rows

_FOLDS = 10
_FOLDERS = ("images&landmarks/images&landmarks/images", "images&landmarks/images", "images", "aligned images")


def read_calfw(location: Location) -> Benchmark:
    return _read(location, "CALFW", "CA_landmarks", {"accuracy": 0.9420})


def read_cplfw(location: Location) -> Benchmark:
    return _read(location, "CPLFW", "CP_landmarks", {})


def _parse(line: str) -> tuple[str, int]:
    name, tag = fields(line)
    if "." not in name:
        raise ValueError(name)
    return name, int(tag)


def _read(location: Location, title: str, landmark_folder: str, paper: dict[str, float]) -> Benchmark:
    path = location.list_file(f"pairs_{title}.txt")
    rows = list(read_rows(path, _parse, "'file tag'"))
    if len(rows) % 2:
        raise InputError(f"{path}: {len(rows)} images, but every two lines make a pair")
    for (first, tag), (second, other) in zip(rows[::2], rows[1::2], strict=True):
        if tag != other:
            raise InputError(f"{path}: {first} and {second} make a pair, but have the tags {tag} and {other}")
    names: Numbering[str] = Numbering()
    pairs = names.pairs((a, b, tag != 0) for (a, tag), (b, _) in zip(rows[::2], rows[1::2], strict=True))

    # All same-person pairs come first, so each kind is cut into ten by itself.
    counts = pairs.same.sum(), (~pairs.same).sum()
    count = _FOLDS if min(counts) >= _FOLDS else 1
    folds = np.empty(len(pairs), int)
    for kind, size in zip((pairs.same, ~pairs.same), counts, strict=True):
        folds[kind] = np.arange(size) * count // max(size, 1) + 1

    root = location.image_root(rows[0][0], *_FOLDERS, *(f"{title.lower()}/{folder}" for folder in _FOLDERS))
    # The landmarks are those of the original images, not of the authors' own aligned ones.
    has_landmarks = root and location.names is None and "aligned" not in root.name.lower()
    places = [root.parent / landmark_folder, root / landmark_folder, root] if root and has_landmarks else []
    return Benchmark(
        title,
        [Face(name, landmarks=_landmarks(name, places), person=name.rpartition("_")[0]) for name in names],
        root,
        folds=into_folds(pairs, folds, path),
        people=sorted({name.rpartition("_")[0] for name in names}),
        paper=paper,
    )


def _landmarks(name: str, folders: list[Path]) -> np.ndarray | None:
    path = find_list([f"{Path(name).stem}_5loc_attri.txt"], folders)
    if path is None:
        return None
    points = np.array(list(read_rows(path, lambda line: np.array(fields(line), float).reshape(2), "'x y'")))
    if len(points) != 5:
        raise InputError(f"{path}: expected five landmarks, found {len(points)}")
    return points

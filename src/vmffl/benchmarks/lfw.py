"""Labeled Faces in the Wild (Huang et al., 2007), with CALFW and CPLFW (Zheng et al., 2017, 2018)."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vmffl.align import Face
from vmffl.benchmarks.description import Benchmark, Numbering, Pairs, into_folds
from vmffl.benchmarks.location import Location, read_points
from vmffl.errors import InputError
from vmffl.files.lists import read_rows
from vmffl.files.reading import find_list

FOLDERS = ("lfw", "lfw_funneled", "lfw-deepfunneled")
PEOPLE_LISTS = ("peopleDevTrain", "peopleDevTest")  # View 1 splits all of LFW's identities between these.
_VIEW2_FOLD_SIZES = [600] * 10
# The mated pairs of View 2 that LFW's errata page lists as mislabelled.
_MISLABELLED = (
    "Janica_Kostelic 1 2",
    "Nora_Bendijo 1 2",
    "Martha_Bowen 1 2",
    "Jim_OBrien 1 2",
    "Jim_OBrien 1 3",
    "Elisabeth_Schumacher 1 2",
    "Debra_Messing 1 2",
)
# CALFW and CPLFW share a layout, which is not LFW's.
_CROSS_FOLDS = 10
_CROSS_FOLDERS = (
    "images&landmarks/images&landmarks/images",
    "images&landmarks/images",
    "images",
    "aligned images",
)


class _Pair(NamedTuple):
    first: str
    second: str
    same: bool


class _Counts(NamedTuple):
    """The optional first line of a list."""

    folds: int
    mated_per_fold: int  # A fold has as many non-mated pairs, after these.


def read(location: Location) -> Benchmark:
    """Read Labeled Faces in the Wild (LFW), or any list of pairs in its format.

    The images are named `Name/Name_0001.jpg`, in `root` or in its subfolder `lfw`, `lfw_funneled` or
    `lfw-deepfunneled`. A list with `xqlfw` in its file name is reported as XQLFW.

    Args:
        location: `subset` is `view2` (the default), `view1` or `corrected`. `view2` reads the ten folds of
            `pairs.txt`. `view1` tests on `pairsDevTest.txt`, with a threshold fitted on `pairsDevTrain.txt`.
            `corrected` is `view2` minus the 7 mislabelled pairs on LFW's errata page, so its result is not
            the standard one.

    Returns:
        A benchmark with the folds of the list.

    Raises:
        InputError: A list is missing or malformed.
    """
    is_view1 = location.subset == "view1"
    path = location.list_file("pairsDevTest.txt" if is_view1 else "pairs.txt")
    names: Numbering[str] = Numbering()
    folds = read_folds(path, names)
    test_identities = sorted({name.partition("/")[0] for name in names})
    has_view2_size = [len(fold) for fold in folds] == _VIEW2_FOLD_SIZES
    is_xqlfw = "xqlfw" in path.name.lower()  # Cross-Quality LFW has that size too, and the same identities.
    is_view2 = has_view2_size and not is_xqlfw

    fit = None
    if is_view1:
        title = "LFW View 1"
        fit = Pairs.join(read_folds(location.need("pairsDevTrain.txt"), names))
    elif is_xqlfw:
        title = "XQLFW"
    elif is_view2:
        title = "LFW"
    else:
        title = f"LFW ({path.name})"
    benchmark = Benchmark(
        title,
        [Face(name) for name in names],
        location.image_root(next(iter(names)), *FOLDERS),
        folds=folds,
        fit=fit,
        people=test_identities,
        paper={"accuracy": 0.9963} if is_view2 else {},
        overlaps=PEOPLE_LISTS if has_view2_size else (),
    )
    return _corrected(benchmark, names) if location.subset == "corrected" else benchmark


def _corrected(benchmark: Benchmark, names: Numbering[str]) -> Benchmark:
    """Leave out the mislabelled pairs, in whichever order a list has their two images."""
    mislabelled = set()
    for line in _MISLABELLED:
        pair = _parse_pair(line.split())
        mislabelled.add(frozenset([names.get(pair.first), names.get(pair.second)]))
    folds = []
    removed = 0
    for fold in benchmark.folds:
        is_kept = [frozenset(faces) not in mislabelled for faces in zip(fold.left, fold.right, strict=True)]
        folds.append(fold.where(np.array(is_kept)))
        removed += is_kept.count(False)
    return replace(
        benchmark,
        title=f"{benchmark.title}, corrected",
        folds=folds,
        paper={"accuracy": 0.9968} if benchmark.paper else {},
        notes=[
            f"This is not the standard result: it leaves out {removed} "
            "pairs that LFW's errata page lists as mislabelled."
        ],
    )


def read_folds(path: Path, names: Numbering[str], folder: str = "") -> list[Pairs]:
    """Read a list in LFW's format. Its images are numbered in `names`, with `folder` before each name."""
    rows = _read_list(path)
    listed = [row for row in rows if isinstance(row, _Pair)]
    pairs = names.pairs((folder + pair.first, folder + pair.second, pair.same) for pair in listed)
    if isinstance(rows[0], _Counts):
        fold_size = _stated_fold_size(path, pairs, rows[0])
    else:
        fold_size = _inferred_fold_size(path, pairs)
    return into_folds(pairs, np.arange(len(pairs)) // fold_size + 1, path)


def _read_list(path: Path) -> list[_Counts | _Pair]:
    def parse(cells: list[str]) -> _Counts | _Pair:
        return _parse_counts(cells) if len(cells) < 3 else _parse_pair(cells)

    return list(read_rows(path, parse, "'name n1 n2' or 'name1 n1 name2 n2'", header=_Counts))


def _parse_counts(words: list[str]) -> _Counts:
    if len(words) == 1:  # View 1's lists have one fold, and do not say so.
        return _Counts(1, int(words[0]))
    folds, mated_per_fold = map(int, words)
    return _Counts(folds, mated_per_fold)


def _parse_pair(words: list[str]) -> _Pair:
    if len(words) == 3:
        identity, first_number, second_number = words
        return _Pair(_image_name(identity, first_number), _image_name(identity, second_number), same=True)
    first, first_number, second, second_number = words
    return _Pair(_image_name(first, first_number), _image_name(second, second_number), same=False)


def _image_name(identity: str, number: str) -> str:
    if not identity:
        raise ValueError("an empty cell")
    return f"{identity}/{identity}_{int(number):04d}.jpg"


def _stated_fold_size(path: Path, pairs: Pairs, counts: _Counts) -> int:
    fold_size = 2 * counts.mated_per_fold
    promised = counts.folds * fold_size
    if len(pairs) != promised or len(pairs) == 0:
        raise InputError(f"{path}: the first line specifies {promised} pairs, but the file has {len(pairs)}")
    return fold_size


def _inferred_fold_size(path: Path, pairs: Pairs) -> int:
    """Infer the fold size from the equal runs of mated and non-mated pairs, if there is no count line."""
    first_non_mated = int(pairs.same.argmin())
    run_length = max(first_non_mated, 1)
    fold_size = 2 * run_length
    should_be_mated = np.arange(len(pairs)) % fold_size < run_length
    if len(pairs) % fold_size != 0 or (pairs.same != should_be_mated).any():
        raise InputError(
            f"{path}: cannot determine where the folds end. Add a first line with the number of folds and "
            "the number of same-person pairs per fold, such as '10 300'."
        )
    return fold_size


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
    return _read_cross(location, "CALFW", "CA_landmarks", paper={"accuracy": 0.9420})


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
    return _read_cross(location, "CPLFW", "CP_landmarks", paper={})


def _read_cross(location: Location, title: str, landmark_folder: str, paper: dict[str, float]) -> Benchmark:
    path = location.list_file(f"pairs_{title}.txt")
    names: Numbering[str] = Numbering()
    pairs = _read_cross_pairs(path, names)
    wrapped_folders = [f"{title.lower()}/{folder}" for folder in _CROSS_FOLDERS]
    root = location.image_root(next(iter(names)), *_CROSS_FOLDERS, *wrapped_folders)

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
        folds=into_folds(pairs, _cross_folds(pairs), path),
        people=sorted({face.person for face in faces}),
        paper=paper,
        overlaps=PEOPLE_LISTS,
    )


def _parse_cross_line(cells: list[str]) -> tuple[str, int]:
    name, tag = cells
    if "." not in name:
        raise ValueError(name)
    return name, int(tag)


def _read_cross_pairs(path: Path, names: Numbering[str]) -> Pairs:
    """Read a list in which every two lines are a pair. They share a tag, which is 0 if it is non-mated."""
    rows = list(read_rows(path, _parse_cross_line, "'file tag'"))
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


def _cross_folds(pairs: Pairs) -> np.ndarray:
    """Return each pair's fold. All the mated pairs come first, so each kind is split separately."""
    mated = np.flatnonzero(pairs.same)
    non_mated = np.flatnonzero(~pairs.same)
    folds = np.ones(len(pairs), int)
    if min(len(mated), len(non_mated)) >= _CROSS_FOLDS:
        for rows in mated, non_mated:
            folds[rows] = np.arange(len(rows)) * _CROSS_FOLDS // len(rows) + 1
    return folds


def _landmarks(name: str, folders: list[Path]) -> np.ndarray | None:
    path = find_list([f"{Path(name).stem}_5loc_attri.txt"], folders)
    if path is None:
        return None
    points = read_points(path, "'x y'")
    if len(points) != 5:
        raise InputError(f"{path}: expected five landmarks, found {len(points)}")
    return points

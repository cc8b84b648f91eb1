"""Celebrities in Frontal-Profile (Sengupta et al., 2016): frontal-profile (FP) or frontal-frontal (FF)."""

from collections.abc import Iterator
from pathlib import Path

from vmffl.align import Face
from vmffl.align.faces import Box
from vmffl.benchmarks.description import Benchmark, Numbering, require_both_classes
from vmffl.benchmarks.location import Location, read_points
from vmffl.errors import InputError
from vmffl.files.lists import read_rows

_LIST_FOLDERS = ("", "Protocol/", "cfp-dataset/Protocol/", "../")
_IMAGE_FOLDERS = ("Data/Images", "Images", "cfp-dataset/Data/Images")


def read(location: Location) -> Benchmark:
    """Read Celebrities in Frontal-Profile (CFP): frontal-profile or frontal-frontal pairs.

    The lists are in `Protocol/` and the images are in `Data/Images/`. If an image has landmarks in
    `Data/Fiducials/`, the detector searches the box around them.

    Args:
        location: `subset` is `fp` (frontal-profile) or `ff` (frontal-frontal). The default is `fp`, unless
            `protocol` is the `FF` folder.

    Returns:
        A benchmark with the folds of that subset.

    Raises:
        InputError: A list is missing or malformed.
    """
    protocol = location.need(*(f"{folder}Pair_list_F.txt" for folder in _LIST_FOLDERS)).parent
    subset = _subset(location)
    # The subset's two letters are the poses of a pair's first and second image.
    name_lists = [protocol / f"Pair_list_{pose}.txt" for pose in subset]
    splits = protocol / "Split" / subset
    location.check_used([splits, *name_lists])
    first_names, second_names = map(_read_names, name_lists)

    names: Numbering[str] = Numbering()
    folds = []
    for folder in sorted(splits.glob("[0-9]*")):
        pairs = names.pairs(_read_fold(folder, first_names, second_names))
        folds.append(require_both_classes(pairs, str(folder)))
    if not folds:
        raise InputError(f"{splits}: found no folds. Expected numbered folders with same.txt and diff.txt.")

    root = location.image_root(next(iter(names)), *_IMAGE_FOLDERS)
    if root is not None and location.names is None:
        fiducials = root.parent / "Fiducials"
        faces = [Face(name, box=_box(fiducials / name)) for name in names]
    else:
        faces = [Face(name) for name in names]
    return Benchmark(f"CFP-{subset}", faces, root, folds=folds)


def _subset(location: Location) -> str:
    """Return "FP" or "FF", from `subset` or else from the name of `protocol`. The default is "FP"."""
    if location.subset:
        return location.subset.upper()
    if location.protocol is not None and location.protocol.name.upper() == "FF":
        return "FF"
    return "FP"


def _read_names(path: Path) -> dict[int, str]:
    def parse(cells: list[str]) -> tuple[int, str]:
        number, name = cells
        return int(number), name.removeprefix("../Data/Images/")

    return dict(read_rows(path, parse, "'number path'"))


def _read_fold(
    folder: Path, first_names: dict[int, str], second_names: dict[int, str]
) -> Iterator[tuple[str, str, bool]]:
    def parse(cells: list[str]) -> tuple[str, str]:
        first, second = map(int, cells)
        return first_names[first], second_names[second]

    for file, is_same in ("same.txt", True), ("diff.txt", False):
        for first, second in read_rows(folder / file, parse, "two numbers from the Pair_list files"):
            yield first, second, is_same


def _box(image: Path) -> Box | None:
    """Return the box around the 30 fiducials: where to search, and what to crop if no face is detected."""
    path = image.with_suffix(".txt")
    if not path.exists():
        return None
    points = read_points(path, "'x,y'")
    left, top = points.min(axis=0).tolist()
    right, bottom = points.max(axis=0).tolist()
    return left, top, right, bottom

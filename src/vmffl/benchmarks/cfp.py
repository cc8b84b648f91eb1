"""Celebrities in Frontal-Profile (Sengupta et al., 2016): FP or FF."""

from pathlib import Path

import numpy as np

from vmffl.align import Face
from vmffl.align.description import Box
from vmffl.benchmarks.description import Benchmark, Numbering, require_both_classes
from vmffl.benchmarks.location import Location
from vmffl.errors import InputError
from vmffl.lists import fields, read_rows

_TOPS = ("", "Protocol/", "cfp-dataset/Protocol/", "../")


def read(location: Location) -> Benchmark:
    protocol = location.need(*(f"{top}Pair_list_F.txt" for top in _TOPS)).parent
    named = location.protocol.name.upper() if location.protocol else ""
    subset = (location.subset or (named if named in ("FP", "FF") else "FP")).upper()
    first, second = (_read_names(protocol / f"Pair_list_{pose}.txt") for pose in subset)

    def parse(line: str) -> tuple[str, str]:
        one, other = map(int, fields(line))
        return first[one], second[other]

    names: Numbering[str] = Numbering()
    folds = []
    for folder in sorted((protocol / "Split" / subset).glob("[0-9]*")):
        pairs = names.pairs(
            (*pair, kind == "same")
            for kind in ("same", "diff")
            for pair in read_rows(folder / f"{kind}.txt", parse, "two numbers from the Pair_list files")
        )
        folds.append(require_both_classes(pairs, str(folder)))
    if not folds:
        raise InputError(f"{protocol / 'Split' / subset}: no folds here")
    root = location.image_root(next(iter(names)), "Data/Images", "Images", "cfp-dataset/Data/Images")
    fiducials = root.parent / "Fiducials" if root and location.names is None else None
    faces = [Face(name, box=_box(fiducials / name) if fiducials else None) for name in names]
    return Benchmark(f"CFP-{subset}", faces, root, folds=folds)


def _read_names(path: Path) -> dict[int, str]:
    def parse(line: str) -> tuple[int, str]:
        number, name = fields(line)
        return int(number), name.removeprefix("../Data/Images/")

    return dict(read_rows(path, parse, "'number path'"))


def _box(image: Path) -> Box | None:
    """Around the 30 fiducials: where to search, and what to crop when a profile is not detected."""
    path = image.with_suffix(".txt")
    if not path.exists():
        return None
    points = np.array(list(read_rows(path, lambda line: np.array(fields(line), float).reshape(2), "'x,y'")))
    return (*points.min(axis=0).tolist(), *points.max(axis=0).tolist())

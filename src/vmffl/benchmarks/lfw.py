"""Labeled Faces in the Wild (Huang et al., 2007): View 2, View 1, or any list in their format."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from vmffl.align import Face
from vmffl.benchmarks.description import Benchmark, Numbering, Pairs, into_folds
from vmffl.benchmarks.location import Location
from vmffl.errors import InputError
from vmffl.lists import fields, read_rows

FOLDERS = ("lfw", "lfw_funneled", "lfw-deepfunneled")
# The same-person pairs of View 2 that LFW's errata page lists as mislabelled.
_MISLABELLED = (
    *(f"{person} 1 2" for person in ("Janica_Kostelic", "Nora_Bendijo", "Martha_Bowen", "Jim_OBrien")),
    *("Jim_OBrien 1 3", "Elisabeth_Schumacher 1 2", "Debra_Messing 1 2"),
)
_Row = tuple[str, str, bool]


def read(location: Location) -> Benchmark:
    faces: Numbering[str] = Numbering()
    is_view1 = location.subset == "view1"
    path = location.list_file("pairsDevTest.txt" if is_view1 else "pairs.txt")
    folds = _read_folds(path, faces)
    people = sorted({name.partition("/")[0] for name in faces})
    fit = Pairs.join(_read_folds(location.need("pairsDevTrain.txt"), faces)) if is_view1 else None
    is_view2 = [len(fold) for fold in folds] == [600] * 10
    benchmark = Benchmark(
        "LFW View 1" if is_view1 else "LFW" if is_view2 else f"LFW ({path.name})",
        [Face(name) for name in faces],
        location.image_root(next(iter(faces)), *FOLDERS),
        folds=folds,
        fit=fit,
        people=people,
        paper={"accuracy": 0.9963} if is_view2 else {},
    )
    return _corrected(benchmark, faces) if location.subset == "corrected" else benchmark


def _corrected(benchmark: Benchmark, faces: Numbering[str]) -> Benchmark:
    wrong = {frozenset(faces.get(str(name)) for name in _parse(line)[:2]) for line in _MISLABELLED}
    kept = [
        [frozenset(pair) not in wrong for pair in zip(fold.left, fold.right, strict=True)]
        for fold in benchmark.folds
    ]
    return replace(
        benchmark,
        title=f"{benchmark.title}, corrected",
        folds=[fold.where(np.array(own)) for fold, own in zip(benchmark.folds, kept, strict=True)],
        paper={"accuracy": 0.9968} if benchmark.paper else {},
        notes=[
            f"This is not the standard figure: it leaves out {sum(own.count(False) for own in kept)} "
            "pairs that LFW's errata list as mislabelled."
        ],
    )


def _parse(line: str) -> _Row | list[int]:
    words = fields(line)
    if len(words) < 3:
        return [int(word) for word in words]
    same = len(words) == 3
    first, one, second, other = (*words[:2], words[0], words[2]) if same else words
    return f"{first}/{first}_{int(one):04d}.jpg", f"{second}/{second}_{int(other):04d}.jpg", same


def _read_folds(path: Path, faces: Numbering[str]) -> list[Pairs]:
    has_started = False

    def parse(line: str) -> _Row | list[int]:
        nonlocal has_started
        row = _parse(line)
        if isinstance(row, list) and has_started:
            raise ValueError("counts come first")
        has_started = True
        return row

    rows = list(read_rows(path, parse, "'name n1 n2' or 'name1 n1 name2 n2'"))
    pairs = faces.pairs(row for row in rows if isinstance(row, tuple))
    if isinstance(rows[0], list):
        count, half = [1, *rows[0]][-2:]
        if len(pairs) != 2 * count * half or not len(pairs):
            raise InputError(
                f"{path}: its first line promises {2 * count * half} pairs, but it has {len(pairs)}"
            )
    else:  # without that line, the folds show as equal runs of same-person and different-person pairs
        half = max(int(pairs.same.argmin()), 1)
        if len(pairs) % (2 * half) or (pairs.same != (np.arange(len(pairs)) // half % 2 == 0)).any():
            raise InputError(
                f"{path}: cannot tell the folds; start with a line of folds and same-person pairs a fold"
            )
    return into_folds(pairs, np.arange(len(pairs)) // (2 * half) + 1, path)

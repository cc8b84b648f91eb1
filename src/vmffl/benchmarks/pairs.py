"""Your own pairs: a CSV of `first,second,same`, and optionally `fold`."""

from dataclasses import replace
from itertools import islice
from pathlib import Path

from vmffl.align import Face
from vmffl.benchmarks.description import Benchmark, Numbering, into_folds
from vmffl.benchmarks.location import Location
from vmffl.errors import InputError
from vmffl.images.folders import is_image_name
from vmffl.lists import cells, flag, from_cell, read_lines, read_rows

_SAME_HEADINGS = ("same", "is_same", "issame", "same_person", "label", "match", "target", "genuine")


def read(location: Location) -> Benchmark:
    path = location.list_file("pairs.csv")
    header = _header(path)

    def parse(line: str) -> tuple[tuple[str, str, bool], str]:
        row = cells(line)
        first, second = (from_cell(cell).replace("\\", "/") for cell in row if is_image_name(cell))
        if header:
            named = dict(zip(header, row, strict=False))
            same, fold = next(named[key] for key in _SAME_HEADINGS if key in header), named.get("fold", "")
        else:
            rest = [cell for cell in row if cell and not is_image_name(cell)]
            same, fold = rest if len(rest) > 1 else (rest[0], "")
        return (first, second, flag(same)), fold.removesuffix(".0")

    rows = list(read_rows(path, parse, "'first.jpg,second.jpg,same' with same 1 or 0, then any fold"))
    unassigned = [pair for pair, fold in rows if not fold]
    if 0 < len(unassigned) < len(rows):
        raise InputError(
            f"{path}: some pairs have a fold, but {unassigned[0][0]} and {unassigned[0][1]} have none"
        )
    labels = [fold or "1" for _, fold in rows]
    numbers = [int(label) for label in labels] if all(map(str.isdecimal, labels)) else labels
    names: Numbering[str] = Numbering()
    folds = into_folds(names.pairs(pair for pair, _ in rows), numbers, path)
    root = replace(location, root=location.root or path.parent).image_root(next(iter(names)))
    people = sorted({Path(name).parent.name for name in names} - {""})
    return Benchmark(path.name, [Face(name) for name in names], root, folds=folds, people=people)


def _header(path: Path) -> list[str]:
    for _, line in islice(read_lines(path), 6):
        row = [cell.lower().replace(" ", "_") for cell in cells(line[:10_000])]
        if len(row) > 2 and not any(map(is_image_name, row)) and set(row) & set(_SAME_HEADINGS):
            return row
    return []

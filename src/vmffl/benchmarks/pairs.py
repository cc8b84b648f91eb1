"""Your own pairs: a CSV of two pictures, whether they show one person, and optionally a fold."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

from vmffl.align import Face
from vmffl.benchmarks.description import Benchmark, Numbering, into_folds
from vmffl.benchmarks.location import Location
from vmffl.errors import InputError
from vmffl.images.folders import is_image_name
from vmffl.lists import FLAGS, cells, from_cell, read_lines, read_rows

# Headings, less case and punctuation.
_SAME = re.compile(r"(is)?(same(person|id|identity)?|match(ed)?|genuine|mated?)|label|target")
_OPPOSITE = re.compile(r"(is)?(diff(erent)?|mismatch(ed)?|impost[eo]r|non?match|notsame).*")
_FOLD = re.compile(r"(k|cv)?(fold|split)(s|id|no|nr|num|number|idx|index)?")
Columns = Sequence[Sequence[str]]


def read(location: Location) -> Benchmark:
    path = location.list_file("pairs.csv")
    lines = list(read_lines(path))
    rows = list(read_rows(path, _parse, "'first.jpg,second.jpg,same' with same 1 or 0, then any fold", lines))
    start = len(lines) - len(rows)
    header = _header([line for _, line in lines[:start]], rows[0])
    columns = list(zip_longest(*rows, fillvalue=""))
    header += [""] * (len(columns) - len(header))
    others = [i for i, column in enumerate(columns) if any(column) and not any(map(is_image_name, column))]
    same = _label_column(path, header, columns, others)
    fold = _fold_column(header, columns, [index for index in others if index != same], same)

    folds = [cell.removesuffix(".0") for cell in columns[fold]] if fold is not None else ["1"] * len(rows)
    for (number, _), label, fold_name in zip(lines[start:], columns[same], folds, strict=True):
        if label.lower() not in FLAGS:
            raise InputError(
                f"{path}, line {number}: expected 1 or 0 in column {same + 1}, found {label!r:.40}"
            )
        if not fold_name:
            raise InputError(f"{path}, line {number}: other pairs have a fold, but this one has none")
    names: Numbering[str] = Numbering()
    pairs = names.pairs((*_pictures(row), FLAGS[row[same].lower()]) for row in rows)
    numbers = [int(name) for name in folds] if all(map(str.isdecimal, folds)) else folds
    root = replace(location, root=location.root or path.parent).image_root(next(iter(names)))
    unused = [header[index] or str(index + 1) for index in others if index not in (same, fold)]
    return Benchmark(
        path.name,
        [Face(name) for name in names],
        root,
        folds=into_folds(pairs, numbers, path),
        people=sorted({Path(name).parent.name for name in names} - {""}),
        notes=[f"Columns that were not used: {', '.join(unused)}."] if unused else [],
    )


def _pictures(row: Sequence[str]) -> tuple[str, str]:
    first, second = (from_cell(cell).replace("\\", "/") for cell in row if is_image_name(cell))
    return first, second


def _parse(line: str) -> list[str]:
    row = cells(line)
    _pictures(row)
    if sum(map(bool, row)) < 3:
        raise ValueError("no label")
    return row


def _header(headings: list[str], first_row: list[str]) -> list[str]:
    """The last line above the pairs that has a heading over each of their pictures."""
    for line in reversed(headings):
        row = [re.sub(r"[\W_]", "", cell).lower() for cell in cells(line[:10_000])]
        over_pictures = [
            heading for heading, cell in zip(row, first_row, strict=False) if is_image_name(cell)
        ]
        if len(over_pictures) == 2 and all(over_pictures) and len(row) > 2 and not any(row[len(first_row) :]):
            return row
    return []


def _label_column(path: Path, header: list[str], columns: Columns, others: list[int]) -> int:
    def meanings(index: int) -> list[bool | None]:
        return [FLAGS.get(cell.lower()) for cell in columns[index]]

    possible = [index for index in others if not _FOLD.fullmatch(header[index])]
    named = [index for index in possible if _SAME.fullmatch(header[index])]
    possible = [index for index in named if header[index] == "same"] or named or possible
    if not possible:
        raise InputError(f"{path}: found no column that says which pairs are one person's; head it 'same'")
    # If none is all flags, the nearest to that is taken, and its first wrong line is named.
    fitting = [index for index in possible if set(meanings(index)) == {True, False}]
    fitting = fitting or [min(possible, key=lambda index: meanings(index).count(None))]
    if any(meanings(index) != meanings(fitting[0]) for index in fitting):
        which = " or ".join(
            f"column {index + 1}" + f" ({header[index]})" * bool(header[index]) for index in fitting
        )
        raise InputError(
            f"{path}: {which} could say which pairs are one person's: head that one 'same', and any folds "
            "'fold'"
        )
    if _OPPOSITE.fullmatch(header[fitting[0]]):
        raise InputError(
            f"{path}: the column '{header[fitting[0]]}' must say which pairs are one person's: head it 'same'"
        )
    return fitting[0]


def _fold_column(header: list[str], columns: Columns, others: list[int], same: int) -> int | None:
    """The one headed so; or, where the headings say nothing, the only other one, if it repeats itself."""
    named = [index for index in others if _FOLD.fullmatch(header[index])]
    if named:
        return next((index for index in named if header[index] == "fold"), named[0])
    is_lone = len(others) == 1 and not _SAME.fullmatch(header[same])
    return others[0] if is_lone and len(set(columns[others[0]])) <= len(columns[same]) // 2 else None

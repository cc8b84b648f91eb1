"""Custom pairs: a CSV file with two images, a same-identity label and an optional fold on each line."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path

from vmffl.align import Face
from vmffl.benchmarks.description import Benchmark, Numbering, into_folds
from vmffl.benchmarks.location import Location
from vmffl.errors import InputError
from vmffl.files.lists import (
    FLAGS,
    cells,
    flag,
    from_cell,
    is_missing_value,
    plain_number,
    read_lines,
    read_rows,
    separator_of,
)
from vmffl.images.names import is_image_name

# These match a heading in lower case and without punctuation.
_SAME = re.compile(r"(is)?(same(person|id|identity)?|match(ed)?|genuine|mated?)|label|target")
_OPPOSITE = re.compile(r"(is)?(diff(erent)?|mismatch(ed)?|impost[eo]r|non?match|notsame).*")
_FOLD = re.compile(r"(k|cv)?(fold|split)(s|id|no|nr|num|number|idx|index)?")
_LONGEST_HEADER = 10_000  # In characters. The csv module refuses a very long cell, as a title may be.


@dataclass(frozen=True)
class _Column:
    """A column of the file, without the lines above the first pair."""

    number: int  # Counted from 1.
    heading: str  # Empty if it has none.
    cells: Sequence[str]

    def flags(self) -> list[bool | None]:
        """Return what each cell would mean as a label, or None if it is not one."""
        return [FLAGS.get(cell.lower()) for cell in self.cells]

    def describe(self) -> str:
        """Return what to call the column in a message."""
        return f"column {self.number} ({self.heading})" if self.heading else f"column {self.number}"


def read(location: Location) -> Benchmark:
    """Read a CSV file of your own pairs, with the columns `first,second,same` and optionally `fold`.

    `same` is 1 for a genuine pair and 0 for an impostor pair. The label and fold columns are recognised by
    their headings and their contents. A note lists any columns that were not used.

    Args:
        location: `protocol` is the CSV file. By default, `pairs.csv` is searched for near `root`. Image paths
            are relative to `root`, or to the folder of the CSV file if there is no `root`.

    Returns:
        A benchmark with the folds of the file, or one fold if the file has no fold column.

    Raises:
        InputError: The file is missing or malformed, the label column is ambiguous, or a fold lacks genuine
            or impostor pairs.
    """
    path = location.list_file("pairs.csv")
    lines = list(read_lines(path))
    separator = separator_of(path)
    expected = "'first.jpg,second.jpg,same' (same is 1 or 0, and a fold may follow)"
    rows = list(read_rows(path, lambda line: _parse(line, separator), expected, lines))
    heading_count = len(lines) - len(rows)
    header = _header([line for _, line in lines[:heading_count]], rows[0], separator)
    line_numbers = [number for number, _ in lines[heading_count:]]

    columns = _columns_besides_images(header, rows)
    labels = _label_column(path, columns)
    columns.remove(labels)
    folds = _fold_column(columns, labels)
    if folds is None:
        fold_names = ["1"] * len(rows)
    else:
        columns.remove(folds)
        fold_names = [plain_number(cell) for cell in folds.cells]
    _check_cells(path, line_numbers, labels, fold_names)

    names: Numbering[str] = Numbering()
    pairs = names.pairs((*_images(row), flag(label)) for row, label in zip(rows, labels.cells, strict=True))
    if location.root is None:
        location = replace(location, root=path.parent)
    return Benchmark(
        path.name,
        [Face(name) for name in names],
        location.image_root(next(iter(names))),
        folds=into_folds(pairs, _as_numbers_if_possible(fold_names), path),
        people=sorted({Path(name).parent.name for name in names} - {""}),
        notes=_notes_on_unused(columns),
    )


def _images(row: Sequence[str]) -> tuple[str, str]:
    """Return a row's two images, or raise a ValueError if it has another number of them."""
    first, second = (from_cell(cell).replace("\\", "/") for cell in row if is_image_name(cell))
    return first, second


def _parse(line: str, separator: str) -> list[str]:
    row = cells(line, separator)
    images = _images(row)
    filled = [cell for cell in row if cell]
    if len(filled) <= len(images):
        raise ValueError("no label")
    return row


def _header(heading_lines: list[str], first_row: list[str], separator: str) -> list[str]:
    """Return the headings of the last line above the pairs that fits them. The list is empty if none does."""
    for line in reversed(heading_lines):
        headings = [re.sub(r"[\W_]", "", cell).lower() for cell in cells(line[:_LONGEST_HEADER], separator)]
        over_images = [
            heading for heading, cell in zip(headings, first_row, strict=False) if is_image_name(cell)
        ]
        heads_both_images = len(over_images) == 2 and all(over_images)
        is_wider_than_row = any(headings[len(first_row) :])
        if heads_both_images and len(headings) > 2 and not is_wider_than_row:
            return headings
    return []


def _columns_besides_images(header: list[str], rows: list[list[str]]) -> list[_Column]:
    columns = []
    for index, column_cells in enumerate(zip_longest(*rows, fillvalue="")):
        if any(column_cells) and not any(is_image_name(cell) for cell in column_cells):
            heading = header[index] if index < len(header) else ""
            columns.append(_Column(index + 1, heading, column_cells))
    return columns


def _label_column(path: Path, columns: list[_Column]) -> _Column:
    candidates = _label_candidates(columns)
    if not candidates:
        raise InputError(
            f"{path}: found no column that marks the same-person pairs. Add one with the heading 'same'."
        )
    fitting = [column for column in candidates if set(column.flags()) == {True, False}]
    if not fitting:
        # Take the column with the fewest invalid labels. `_check_cells` reports its first invalid line.
        fitting = [min(candidates, key=lambda column: column.flags().count(None))]
    chosen = fitting[0]
    if any(column.flags() != chosen.flags() for column in fitting):
        which = " or ".join(column.describe() for column in fitting)
        raise InputError(
            f"{path}: the label column could be {which}. Give the heading 'same' to the column that marks "
            "the same-person pairs, and the heading 'fold' to the fold column, if there is one."
        )
    if _OPPOSITE.fullmatch(chosen.heading):
        raise InputError(
            f"{path}: the column '{chosen.heading}' seems to mark the different-person pairs. "
            "Mark the same-person pairs with 1 instead, and use the heading 'same'."
        )
    return chosen


def _label_candidates(columns: list[_Column]) -> list[_Column]:
    """Return the columns headed "same", or else those headed by a synonym, or else all but the folds."""
    not_folds = [column for column in columns if not _FOLD.fullmatch(column.heading)]
    synonyms = [column for column in not_folds if _SAME.fullmatch(column.heading)]
    exact = [column for column in synonyms if column.heading == "same"]
    return exact or synonyms or not_folds


def _fold_column(columns: list[_Column], labels: _Column) -> _Column | None:
    """Return the column of folds, among those that are left once the labels are taken."""
    synonyms = [column for column in columns if _FOLD.fullmatch(column.heading)]
    exact = [column for column in synonyms if column.heading == "fold"]
    if exact:
        return exact[0]
    if synonyms:
        return synonyms[0]
    # Without helpful headings, the only other column is the fold, provided that its values repeat.
    if len(columns) == 1 and not _SAME.fullmatch(labels.heading):
        only = columns[0]
        if len(set(only.cells)) <= len(only.cells) // 2:
            return only
    return None


def _check_cells(path: Path, line_numbers: list[int], labels: _Column, fold_names: list[str]) -> None:
    for number, label, fold_name in zip(line_numbers, labels.cells, fold_names, strict=True):
        if label.lower() not in FLAGS:
            raise InputError(
                f"{path}, line {number}: expected 1 or 0 in column {labels.number}, found {label!r:.40}"
            )
        if not fold_name or is_missing_value(fold_name):
            raise InputError(f"{path}, line {number}: other pairs have a fold, but this one has none")


def _as_numbers_if_possible(fold_names: list[str]) -> list[int] | list[str]:
    """Convert numbered folds, so that 10 sorts after 9."""
    if all(name.isdecimal() for name in fold_names):
        return [int(name) for name in fold_names]
    return fold_names


def _notes_on_unused(columns: list[_Column]) -> list[str]:
    if not columns:
        return []
    names = [column.heading or str(column.number) for column in columns]
    return [f"Columns that were not used: {', '.join(names)}."]

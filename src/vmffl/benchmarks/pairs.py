"""Custom pairs: a CSV file with two images, a same-identity label and an optional fold on each line."""

import re
from dataclasses import replace
from pathlib import Path

from vmffl.align import Face
from vmffl.benchmarks.description import Benchmark, Numbering, into_folds
from vmffl.benchmarks.location import Location
from vmffl.errors import InputError
from vmffl.files.cells import flag, is_missing_value, label_key
from vmffl.files.lists import Row, Table, heading_key, read_table
from vmffl.images.names import has_image_name, is_image_name

# These match a heading in lower case and without punctuation.
_SAME = re.compile(r"(is)?(same(person|id|identity)?|match(ed)?|genuine|mated?)|label|target")
_OPPOSITE = re.compile(r"(is)?(diff(erent)?|mismatch(ed)?|impost[eo]r|non?match|notsame).*")
_FOLD = re.compile(r"(k|cv)?(fold|split)(s|id|no|nr|num|number|idx|index)?")
_EXPECTED = "'first.jpg,second.jpg,same' (same is 1 or 0, and a fold may follow)"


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
    table = read_table(path, has_image_name, ["same", "fold"])
    rows = list(table.rows)
    if not rows:
        raise InputError(f"{path}: found no data lines. Expected {_EXPECTED}.")
    first = table.holding(is_image_name)
    second = table.holding(is_image_name, table.others(first))
    image_columns = sorted({first, second})
    for row in rows:
        if [column for column, cell in enumerate(row.cells) if is_image_name(cell)] != image_columns:
            raise table.error(row, _EXPECTED)
    if len(image_columns) != 2:
        raise table.error(rows[0], _EXPECTED)

    headings = {column: heading_key(table.heading(column)) for column in table.others(*image_columns)}
    label_column = _label_column(table, rows, headings)
    del headings[label_column]
    fold_column = _fold_column(table, rows, headings)
    listed = []
    fold_names = []
    for row in rows:
        is_same = flag(row.cell(label_column))
        if is_same is None:
            raise InputError(
                f"{table.origin(row)}: expected 1 or 0 in column {label_column + 1}, found "
                f"{row.cell(label_column)!r:.40}"
            )
        if fold_column is not None and is_missing_value(row.cell(fold_column)):
            raise InputError(f"{table.origin(row)}: other pairs have a fold, but this one has none")
        left, right = (row.cells[column].replace("\\", "/") for column in image_columns)
        listed.append((left, right, is_same))
        fold_names.append(label_key(row.cell(fold_column)) or "1")

    names: Numbering[str] = Numbering()
    pairs = names.pairs(listed)
    unused = [table.heading(column) or str(column + 1) for column in headings if column != fold_column]
    if location.root is None:
        location = replace(location, root=path.parent)
    return Benchmark(
        path.name,
        [Face(name) for name in names],
        location.image_root(next(iter(names))),
        folds=into_folds(pairs, _as_numbers_if_possible(fold_names), path),
        people=sorted({Path(name).parent.name for name in names} - {""}),
        notes=[f"Columns that were not used: {', '.join(unused)}."] if unused else [],
    )


def _label_column(table: Table, rows: list[Row], headings: dict[int, str]) -> int:
    """Choose among the columns headed "same", or else by a synonym, or else among all but the folds."""
    not_folds = [column for column, heading in headings.items() if not _FOLD.fullmatch(heading)]
    synonyms = [column for column in not_folds if _SAME.fullmatch(headings[column])]
    exact = [column for column in synonyms if headings[column] == "same"]
    flags = {column: [flag(row.cell(column)) for row in rows] for column in exact or synonyms or not_folds}
    if not flags:
        raise InputError(
            f"{table.path}: found no column that marks the same-person pairs. Add one, headed 'same'."
        )
    fitting = [column for column in flags if set(flags[column]) == {True, False}]
    # If none fits, the caller reports the first invalid line of the column that has the fewest.
    chosen = fitting[0] if fitting else min(flags, key=lambda column: flags[column].count(None))
    if any(flags[column] != flags[chosen] for column in fitting):
        raise InputError(
            f"{table.path}: the label column could be {' or '.join(map(table.describe, fitting))}. Give the "
            "heading 'same' to the column that marks the same-person pairs, and the heading 'fold' to the "
            "fold column, if there is one."
        )
    if _OPPOSITE.fullmatch(headings[chosen]):
        raise InputError(
            f"{table.path}: {table.describe(chosen)} seems to mark the different-person pairs. Mark the "
            "same-person pairs with 1 instead, and use the heading 'same'."
        )
    return chosen


def _fold_column(table: Table, rows: list[Row], headings: dict[int, str]) -> int | None:
    """Choose among the columns that are left once the images and the labels are taken."""
    synonyms = [column for column, heading in headings.items() if _FOLD.fullmatch(heading)]
    if synonyms:
        return min(synonyms, key=lambda column: headings[column] != "fold")
    # Without headings, the only other column is the fold if it has numbers that repeat. A comment has none.
    if len(headings) == 1 and not any(re.fullmatch(r"\D+", heading) for heading in table.headings):
        (column,) = headings
        cells = {label_key(row.cell(column)) for row in rows}
        if len(cells) <= len(rows) // 2 and all(cell.isdecimal() for cell in cells - {""}):
            return column
    return None


def _as_numbers_if_possible(fold_names: list[str]) -> list[int] | list[str]:
    """Convert numbered folds, so that 10 sorts after 9."""
    if all(name.isdecimal() for name in fold_names):
        return [int(name) for name in fold_names]
    return fold_names

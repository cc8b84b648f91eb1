"""Reading list files as people save them, and writing text safely into CSV cells."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np

from vmffl.errors import InputError
from vmffl.files import existing_file

T = TypeVar("T")
Line = tuple[int, str]

FLAGS = {
    **dict.fromkeys(("1", "1.0", "1,0", "+1", "true", "t", "yes", "y", "same", "match", "genuine"), True),
    **dict.fromkeys(
        (
            "0",
            "0.0",
            "0,0",
            "-1",
            "-1.0",
            "false",
            "f",
            "no",
            "n",
            "different",
            "diff",
            "mismatch",
            "impostor",
        ),
        False,
    ),
}
_MAX_HEADING_LINES = 5
_PADDING = " \t\r\n,;"
_FIELD = re.compile(r'[^\s,;"]+')
# A broken first row must not pass for a title: rows start with a number, or hold a file name or a path.
_LOOKS_LIKE_DATA = re.compile(r'^"?\d+"?([\s,;]+"?\d|$)|\.(jpe?g|png|bmp|pgm|webp)\b|[^\W\d][/\\]\d', re.I)


def read_lines(path: Path) -> Iterator[Line]:
    """Each line that holds something, with its number."""
    try:
        with existing_file(path).open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                if line.strip(_PADDING + '"'):
                    yield number, line.rstrip("\r\n")
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from None


def fields(line: str) -> list[str]:
    """Split a line whose fields hold no spaces, at any usual separator."""
    return _FIELD.findall(line.replace("\\", "/"))


def cells(line: str) -> list[str]:
    """Split a CSV line, whose cells may be empty or hold spaces, at the separator it uses most."""
    unquoted = re.sub(r'"[^"]*"', "", line) if '"' in line else line
    separator = max("\t;, ", key=lambda mark: unquoted.count(mark) if mark != " " else 0.5)
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    except csv.Error as error:
        raise ValueError(str(error)) from None


def read_rows(
    path: Path,
    parse: Callable[[str], T],
    expected: str,
    lines: Iterable[Line] | None = None,
    most_headings: int = _MAX_HEADING_LINES,
) -> Iterator[T]:
    """Parse each line after any title and header. `parse` raises ValueError or LookupError on a bad one."""
    headings, rows = 0, 0
    for number, line in read_lines(path) if lines is None else lines:
        try:
            row = parse(line)
        except (ValueError, LookupError, OverflowError):
            headings += 1
            if rows or headings > most_headings or _LOOKS_LIKE_DATA.search(line.strip(_PADDING)):
                raise InputError(f"{path}, line {number}: expected {expected}, found {line!r:.120}") from None
        else:
            rows += 1
            yield row
    if not rows:
        raise InputError(f"{path}: found no line of {expected}")


def read_integers(path: Path, columns: int, expected: str, dtype: type = np.int32) -> np.ndarray:
    """A table of whole numbers, (rows, columns). Past any heading, a tidy one is read at NumPy's speed."""

    def parse(line: str) -> np.ndarray:
        return np.array(fields(line), dtype=dtype).reshape(columns)

    def line_by_line(lines: Iterable[Line] | None = None) -> np.ndarray:
        return np.fromiter(read_rows(path, parse, expected, lines), (dtype, (columns,)))

    start = list(islice(read_lines(path), 2 * _MAX_HEADING_LINES))
    first = start[-len(line_by_line(start))]  # the first row after any heading
    delimiter = next((mark for mark in ",;" if mark in first[1]), None)
    try:
        table: np.ndarray = np.loadtxt(
            path, dtype, None, delimiter, skiprows=first[0] - 1, ndmin=2, encoding="utf-8-sig"
        )
        return table.reshape(len(table), columns)
    except (ValueError, OverflowError):
        return line_by_line()


def flag(text: str) -> bool:
    """A cell saying whether two faces are one person's."""
    return FLAGS[text.lower()]


def find_list(names: Sequence[str], folders: Iterable[Path]) -> Path | None:
    """The first of these relative paths that exists in one of the folders."""
    return next((folder / name for folder in folders for name in names if (folder / name).exists()), None)


_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


def as_cell(text: str) -> str:
    """Text that a spreadsheet will not run as a formula. `from_cell` undoes it."""
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text


def from_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_FORMULA_STARTS) else cell

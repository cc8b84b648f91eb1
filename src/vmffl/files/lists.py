"""Reading list files in the many forms that programs save them in, and escaping text for CSV cells."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np

from vmffl.errors import InputError
from vmffl.files.reading import existing_file

T = TypeVar("T")
Line = tuple[int, str]
"""A line's number, counted from 1, and its text."""

_TRUE = ("1", "1.0", "1,0", "+1", "true", "t", "yes", "y", "same", "match", "genuine")
_FALSE = (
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
)
FLAGS = dict.fromkeys(_TRUE, True) | dict.fromkeys(_FALSE, False)
"""The accepted labels, in lower case, for whether two faces have the same identity."""

_MAX_HEADING_LINES = 5
_PADDING = " \t\r\n,;"
_FIELD = re.compile(r'[^\s,;"]+')
_QUOTED = re.compile(r'"[^"]*"')
_SEPARATORS = ("\t", ";", ",")
_LINES_THAT_SHOW_THE_SEPARATOR = 200
# 7,0 has a decimal comma, but 7,000 may be seven thousand, and must not become 7.
_WHOLE_NUMBER = re.compile(r"0*(?P<digits>\d+)(?!,000$)([.,]0*)?")
_MISSING_VALUE = re.compile(r"#?[Nn]/[Aa]|#[A-Z/0]+[!?]|NULL|NaN")
# A malformed first row must not be mistaken for a title.
_LOOKS_LIKE_DATA = re.compile(
    r'^"?\d+"?([\s,;]+"?\d|$)'  # A number, alone or before another.
    r"|\.(jpe?g|png|bmp|pgm|webp)\b"  # An image's extension.
    r"|[^\W\d]\w*[/\\]\d",  # A path such as Name/1.
    re.IGNORECASE,
)
# A spreadsheet may run a cell that starts with one of these. The apostrophe is the escape character.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


def read_lines(path: Path) -> Iterator[Line]:
    """Yield each line that has more than separators and quotes, with its number."""
    try:
        with existing_file(path).open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                if line.strip(_PADDING + '"'):
                    yield number, line.rstrip("\r\n")
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text. Save the file with the UTF-8 encoding.") from None


def fields(line: str) -> list[str]:
    """Split a line whose fields contain no spaces, at any usual separator. Backslashes become slashes."""
    return _FIELD.findall(line.replace("\\", "/"))


def separator_of(path: Path) -> str:
    """Return the separator that most of a CSV file's first lines have.

    One line is not enough, since its names and numbers may contain more commas than it has separators. Tabs
    and semicolons are rare inside cells, so they win a tie.
    """
    lines = [_without_quoted(line) for _, line in islice(read_lines(path), _LINES_THAT_SHOW_THE_SEPARATOR)]
    return max(_SEPARATORS, key=lambda mark: sum(mark in line.strip(_PADDING) for line in lines))


def cells(line: str, separator: str | None = None) -> list[str]:
    """Split a CSV line, whose cells may be empty or contain spaces.

    `separator` is that of the file. A line without it is split at whichever separator it has.
    """
    unquoted = _without_quoted(line)
    if separator is None or separator not in unquoted:
        commonest = max(_SEPARATORS, key=unquoted.count)
        separator = commonest if commonest in unquoted else " "
    try:
        row = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise ValueError(str(error)) from None
    return [cell.strip() for cell in row]


def _without_quoted(line: str) -> str:
    return _QUOTED.sub("", line) if '"' in line else line


def read_rows(
    path: Path,
    parse: Callable[[str], T],
    expected: str,
    lines: Iterable[Line] | None = None,
    most_headings: int = _MAX_HEADING_LINES,
) -> Iterator[T]:
    """Parse each line after any title and header.

    Args:
        path: The file.
        parse: Converts a line. It raises a ValueError or LookupError for one that is not a row.
        expected: Describes a row, for error messages.
        lines: The lines to parse, if not all of the file's.
        most_headings: How many lines before the first row may fail to parse.
    """
    if lines is None:
        lines = read_lines(path)
    heading_count = 0
    has_rows = False
    for number, line in lines:
        try:
            row = parse(line)
        except (ValueError, LookupError, OverflowError):
            heading_count += 1
            if has_rows or heading_count > most_headings or _LOOKS_LIKE_DATA.search(line.strip(_PADDING)):
                raise InputError(f"{path}, line {number}: expected {expected}, found {line!r:.120}") from None
        else:
            has_rows = True
            yield row
    if not has_rows:
        raise InputError(f"{path}: found no data lines. Expected {expected}.")


def read_integers(path: Path, columns: int, expected: str, dtype: type = np.int32) -> np.ndarray:
    """Return a (rows, columns) table of whole numbers. A tidy file is read at NumPy's speed."""

    def parse(line: str) -> np.ndarray:
        return np.array(fields(line), dtype=dtype).reshape(columns)

    def line_by_line(lines: Iterable[Line]) -> np.ndarray:
        return np.fromiter(read_rows(path, parse, expected, lines), (dtype, (columns,)))

    # The first few lines show where the headings end, and what the delimiter is.
    opening_lines = list(islice(read_lines(path), 2 * _MAX_HEADING_LINES))
    heading_count = len(opening_lines) - len(line_by_line(opening_lines))
    first_number, first_row = opening_lines[heading_count]
    delimiter = next((mark for mark in (",", ";") if mark in first_row), None)  # None means any whitespace.
    try:
        table: np.ndarray = np.loadtxt(
            path,
            dtype,
            comments=None,
            delimiter=delimiter,
            skiprows=first_number - 1,
            ndmin=2,
            encoding="utf-8-sig",
        )
        return table.reshape(len(table), columns)
    except (ValueError, OverflowError):
        return line_by_line(read_lines(path))  # This accepts an untidy file, or names the broken line.


def plain_number(text: str) -> str:
    """Return 7 for 007 and for 7.0, as a spreadsheet may save either. Any other text stays as it is."""
    match = _WHOLE_NUMBER.fullmatch(unicodedata.normalize("NFKC", text))  # This converts full-width digits.
    return match["digits"] if match else text


def is_missing_value(cell: str) -> bool:
    """Return whether a cell is what a spreadsheet or a database writes for no value, such as #N/A."""
    return _MISSING_VALUE.fullmatch(cell) is not None


def flag(text: str) -> bool:
    """Parse a cell that says whether two faces have the same identity."""
    return FLAGS[text.lower()]


def find_list(names: Sequence[str], folders: Iterable[Path]) -> Path | None:
    """Return the first of these relative paths that exists, trying the folders in order."""
    for folder in folders:
        for name in names:
            if (folder / name).exists():
                return folder / name
    return None


def as_cell(text: str) -> str:
    """Escape text so that a spreadsheet will not run it as a formula."""
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text


def from_cell(cell: str) -> str:
    """Undo `as_cell`."""
    is_escaped = cell.startswith("'") and cell[1:].startswith(_FORMULA_STARTS)
    return cell[1:] if is_escaped else cell

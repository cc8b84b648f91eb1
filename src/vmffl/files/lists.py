"""The one reader of lists and tables, in the forms in which people, spreadsheets, pandas and R save them."""

import csv
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, repeat, takewhile, tee
from pathlib import Path
from statistics import multimode
from typing import TypeVar

import numpy as np

from vmffl.errors import InputError
from vmffl.files.cells import from_cell
from vmffl.files.reading import existing_file

T = TypeVar("T")

# Tabs and semicolons are rare inside cells, so they come first. A space stands for any run of whitespace.
_SEPARATORS = ("\t", ";", ",", " ")
PADDING = " \t\r\n,;"
_BLANK = PADDING + '"'
_LINES_THAT_SHOW_THE_SEPARATOR = 50
_ROWS_THAT_SHOW_THE_COLUMNS = 10_000
_MOST_TITLES = 10
# A malformed first row must not be mistaken for a title.
_LOOKS_LIKE_DATA = re.compile(
    r'^"?\d+"?([\s,;]+"?\d|$)'  # A number, alone or before another.
    r"|\.(jpe?g|png|bmp|pgm|webp)\b"  # An image's extension.
    r"|[^\W\d]\w*[/\\]\d",  # A path such as Name/1.
    re.IGNORECASE,
)
# Row numbers have no heading, until pandas or R reads the file and saves it again.
_OVER_ROW_NUMBERS = re.compile(r"(unnamed\d+|x|index)?")


@dataclass(slots=True)
class Row:
    """A line's number, counted from 1, its text, and its cells without the spaces around them."""

    line: int
    text: str
    cells: list[str]

    def cell(self, column: int | None) -> str:
        """Return a cell, which is empty if the row or the table lacks that column."""
        return self.cells[column] if column is not None and column < len(self.cells) else ""


@dataclass(frozen=True)
class Table:
    """A file's rows, and the means for a format to find its columns.

    Attributes:
        headings: The cells of the header, if there is one.
        titles: The lines above the rows, unless a header with a known heading shows where the rows start.
        sample: The first rows.
        rows: All the rows, which are read as they are needed.
    """

    path: Path
    separator: str
    headings: list[str]
    titles: list[Row]
    sample: list[Row]
    rows: Iterator[Row]

    @cached_property
    def width(self) -> int:
        """The number of columns."""
        return len(self.headings) or max(multimode(len(row.cells) for row in self.sample), default=0)

    @cached_property
    def first_column(self) -> int:
        """The first column after any row numbers."""
        for column, heading in enumerate(self.headings or [""]):
            if not (_OVER_ROW_NUMBERS.fullmatch(heading_key(heading)) and _are_numbered(self.sample, column)):
                return column
        return max(len(self.headings), 1)

    def others(self, *taken: int | None) -> list[int]:
        """Return the columns besides these that are neither empty nor row numbers."""
        columns = [column for column in range(self.first_column, self.width) if column not in taken]
        return [column for column in columns if any(row.cell(column) for row in self.sample)]

    def headed(self, *headings: str) -> int | None:
        """Return the column with the first of these headings that the table has, or None."""
        keys = [heading_key(heading) for heading in self.headings]
        heading = next((heading for heading in headings if heading in keys), None)
        if heading is not None and keys.count(heading) > 1:
            raise InputError(f"{self.path}: two columns have the heading '{heading}'")
        return None if heading is None else keys.index(heading)

    def holding(self, recognises: Callable[[str], object], columns: Iterable[int] = ()) -> int:
        """Return which of these columns, or of all, has the most different cells that are recognised."""

        def count(column: int) -> int:
            return sum(bool(recognises(cell)) for cell in {row.cell(column) for row in self.sample})

        return max(columns or range(self.width), key=count, default=0)

    def remaining(self, headings: Sequence[str], *taken: int) -> int | None:
        """Return the column with one of these headings, or else the only one that is left, if any is."""
        column = self.headed(*headings)
        columns = self.others(*taken) if column is None or column in taken else [column]
        if len(columns) > 1:
            raise InputError(
                f"{self.path}: the {headings[0]} could be in {' or '.join(map(self.describe, columns))}. "
                f"Give that column the heading '{headings[0]}'"
            )
        return columns[0] if columns else None

    def heading(self, column: int) -> str:
        """Return a column's heading, which is empty if it has none."""
        return self.headings[column] if column < len(self.headings) else ""

    def describe(self, column: int) -> str:
        """Return what to call a column in a message."""
        heading = self.heading(column)
        return f"column {column + 1} ({heading})" if heading else f"column {column + 1}"

    def origin(self, row: Row) -> str:
        """Return the file and the line, with which a message about a row starts."""
        return f"{self.path}, line {row.line}"

    def error(self, row: Row, expected: str) -> InputError:
        """Return the error for a row that is not as expected."""
        return InputError(f"{self.origin(row)}: expected {expected}, found {row.text.strip()!r:.120}")

    def check_width(self, row: Row) -> None:
        """Refuse a row whose cells may be in the wrong columns."""
        if any(row.cells[self.width :]):
            raise InputError(
                f"{self.origin(row)}: there are more cells than {'headings' if self.headings else 'usual'}. "
                f"Put a cell in quotes if it contains {self.separator!r}"
            )
        if self.separator == " " and 1 < len(row.cells) < self.width:
            raise self.error(row, f"{self.width} cells, because spaces cannot show which cell is empty")


def read_table(path: Path, is_row: Callable[[list[str]], object], headings: Collection[str] = ()) -> Table:
    """Open a list or a table.

    Args:
        path: The file.
        is_row: Says whether some cells are data. That shows the separator, and where the titles end.
        headings: The headings that the format knows, as `heading_key` spells them.
    """
    separator = _separator_of(path, is_row, headings)
    rest = _split(path, _lines(path), separator)
    sample = list(islice(rest, _ROWS_THAT_SHOW_THE_COLUMNS))
    # Numbered headings could be mistaken for a row, unless the first cell is empty.
    above = [row for row in sample[:1] if not row.cells[0] and _counts_from_zero(row.cells)]
    above += takewhile(lambda row: not is_row(row.cells), sample[len(above) : _MOST_TITLES])

    # The header is the last of the lines with the most known headings.
    ranked = sorted((_header_score(row, headings), start) for start, row in enumerate(above, 1))
    for score, start in reversed(ranked):
        if score and (header := _as_header(above[start - 1], sample[start:], separator)):
            return Table(path, separator, header, [], sample[start:], chain(sample[start:], rest))

    # Otherwise it is the last title that is as wide as the first row.
    start = 0
    while start < len(above) and not _LOOKS_LIKE_DATA.search(above[start].text.strip(PADDING)):
        start += 1
    titles, sample = sample[:start], sample[start:]
    first_cells = sample[0].cells if sample else []
    headers = (_as_header(row, sample, separator) for row in reversed(titles))
    header = next((header for header in headers if header and not any(first_cells[len(header) :])), [])
    return Table(path, separator, header, titles, sample, chain(sample, rest))


def _separator_of(path: Path, is_row: Callable[[list[str]], object], headings: Collection[str]) -> str:
    """Return the first separator that gives many rows and, if any does, splits most of the lines."""
    opening = list(enumerate(islice(_lines(path), _LINES_THAT_SHOW_THE_SEPARATOR), 1))
    row_counts = {}
    splits_most = {}
    for separator in _SEPARATORS:
        rows = [row for number, line in opening for row in _split(path, [line], separator, number)]
        row_counts[separator] = sum(bool(is_row(row.cells) or _header_score(row, headings)) for row in rows)
        splits_most[separator] = 2 * sum(len(row.cells) > 1 for row in rows) >= len(rows)
    # Spaces may give a few more rows than the true separator, because they hide an empty cell.
    many = max(row_counts.values()) / 2
    return max(_SEPARATORS, key=lambda separator: (row_counts[separator] >= many, splits_most[separator]))


def _header_score(row: Row, headings: Collection[str]) -> int:
    """Return how strongly a line looks like the header, which is 0 if it has no known heading."""
    if not any(row.cells[1:]):
        return 0
    return 2 * sum(heading_key(cell) in headings for cell in row.cells) + _counts_from_zero(row.cells)


def _lines(path: Path) -> Iterator[str]:
    try:
        with existing_file(path).open(encoding="utf-8-sig", newline="") as file:
            yield from file
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text. Save the file with the UTF-8 encoding.") from None


def _split(path: Path, lines: Iterable[str], separator: str, first_line: int = 1) -> Iterator[Row]:
    """Yield the rows that have more than separators and quotes. It is tuned for millions of them."""
    lines, texts = tee(lines)
    if separator == " ":  # Any run of whitespace then becomes spaces, which the reader skips.
        lines = map(str.expandtabs, map(str.strip, lines, repeat(PADDING)))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    done = 0  # The lines of the earlier rows.
    try:
        for cells, text in zip(reader, texts, strict=False):
            if '"' in text and reader.line_num > done + 1:  # A quoted cell spans several lines.
                spanned = [text, *islice(texts, reader.line_num - done - 1)]
                # A quote that is never closed must not swallow the following rows.
                next(csv.reader(spanned, delimiter=separator, skipinitialspace=True, strict=True))
                text = "".join(spanned)
            if text.strip(_BLANK):
                if separator != " " or '"' in text:
                    cells = [*map(str.strip, cells)]
                if "'" in text or "\\u" in text:
                    cells = [*map(from_cell, cells)]
                yield Row(first_line + done, text, cells)
            done = reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{path}, line {first_line + done}: this is not a row of a CSV file ({error})"
        ) from None


def _as_header(row: Row, below: list[Row], separator: str) -> list[str]:
    """Return a heading for each column, or nothing if the line can only be a title."""
    if not any(row.cells[1:]):
        return []
    # R writes no cell above its row numbers, and spaces cannot show an empty one.
    surplus = {len(other.cells) - len(row.cells) for other in below}
    is_one_short = surplus == {1} or (separator == " " and 1 in surplus)
    if is_one_short and _are_numbered(below, 0) and any(other.cell(len(row.cells)) for other in below):
        return ["", *row.cells]
    return [] if separator == " " and max(surplus, default=0) else row.cells


def _are_numbered(rows: list[Row], column: int) -> bool:
    """Row numbers need not be in order, because rows are sorted and deleted."""
    cells = {row.cell(column) for row in rows}
    return 0 < len(cells) == len(rows) and all(map(str.isdecimal, cells))


def _counts_from_zero(cells: list[str]) -> bool:
    """That is how pandas heads the columns that have no names."""
    filled = [cell for cell in cells if cell]
    return filled == [str(number) for number in range(len(filled))]


def heading_key(heading: str) -> str:
    """Return a heading in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", heading).lower()


def read_rows(
    path: Path, parse: Callable[[list[str]], T], expected: str, header: type | None = None
) -> Iterator[T]:
    """Parse a benchmark's own list, whose columns are in a fixed order and whose cells have no spaces.

    Args:
        path: The file.
        parse: Converts a row's cells, in which backslashes have become slashes. It has no side effects, and
            raises a ValueError or a LookupError for cells that are not a row.
        expected: Describes a row, for error messages.
        header: A type of result that only the first row may have.
    """
    table, parsed = _fixed_table(path, parse, expected)
    for index, row in enumerate(table.rows):
        result = parsed(row.cells)
        if result is None or (index > 0 and type(result) is header):
            raise table.error(row, expected)
        yield result


def _fixed_table(
    path: Path, parse: Callable[[list[str]], T], expected: str
) -> tuple[Table, Callable[[list[str]], T | None]]:
    """Return the table, and a function that gives None for cells that cannot be parsed."""

    def parsed(cells: list[str]) -> T | None:
        line = "\0".join(cells).rstrip("\0").replace("\\", "/")  # A spreadsheet pads its rows.
        try:
            return parse("\0".join(line.split()).split("\0"))  # Some lists mix spaces with their separator.
        except (ValueError, LookupError, OverflowError):
            return None

    table = read_table(path, lambda cells: parsed(cells) is not None)
    if not table.sample:
        raise InputError(f"{path}: found no data lines. Expected {expected}.")
    return table, parsed


def read_integers(path: Path, columns: int, expected: str, dtype: type = np.int32) -> np.ndarray:
    """Return a (rows, columns) table of whole numbers. A tidy file is read at NumPy's speed."""

    def parse(cells: list[str]) -> np.ndarray:
        return np.array(cells, dtype=dtype).reshape(columns)

    table, _ = _fixed_table(path, parse, expected)
    delimiter = None if table.separator == " " else table.separator
    skipped = table.sample[0].line - 1
    try:
        numbers: np.ndarray = np.loadtxt(
            path, dtype, None, delimiter, skiprows=skipped, ndmin=2, encoding="utf-8-sig"
        )
        return numbers.reshape(len(numbers), columns)
    except (ValueError, OverflowError):  # The slow way accepts an untidy file, or names the broken line.
        return np.fromiter(read_rows(path, parse, expected), (dtype, (columns,)))

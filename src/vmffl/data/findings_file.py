"""Reading the findings of `vmffl audit`, as the user has edited and saved them."""

from itertools import islice
from pathlib import Path
from typing import NamedTuple

from vmffl.lists import cells, from_cell, read_lines, read_rows, separator_of

KINDS = ("wrong_label", "duplicate", "same_person", "leak")
_LINES_SEARCHED_FOR_HEADER = 6
_LONGEST_HEADER = 10_000  # characters


class FindingRow(NamedTuple):
    """One row. `other` is empty if the user has deleted that column."""

    kind: str
    name: str
    other: str


class _Header(NamedTuple):
    line: int
    kind_column: int
    name_column: int
    other_column: int | None


def is_findings(path: Path) -> bool:
    """Return whether a file holds findings, rather than a list of identities."""
    return _find_header(path, separator_of(path)) is not None


def read_findings(path: Path) -> list[FindingRow]:
    """Return the rows of a file for which `is_findings` is true."""
    separator = separator_of(path)
    header = _find_header(path, separator)
    assert header is not None

    def parse(line: str) -> FindingRow:
        row = [from_cell(cell) for cell in cells(line, separator)]
        kind = row[header.kind_column].lower()
        name = row[header.name_column]
        if kind not in KINDS or not name:
            raise ValueError(line)
        if header.other_column is None or header.other_column >= len(row):
            return FindingRow(kind, name, "")
        return FindingRow(kind, name, row[header.other_column])

    lines = [(number, line) for number, line in read_lines(path) if number > header.line]
    if not lines:
        return []
    return list(read_rows(path, parse, f"a kind ({', '.join(KINDS)}) and a name", lines, most_headings=0))


def _find_header(path: Path, separator: str) -> _Header | None:
    for number, line in islice(read_lines(path), _LINES_SEARCHED_FOR_HEADER):
        row = [cell.lower() for cell in cells(line[:_LONGEST_HEADER], separator)]
        if "kind" in row and "name" in row:
            other_column = row.index("other") if "other" in row else None
            return _Header(number, row.index("kind"), row.index("name"), other_column)
        if len(row) > 2 and row[0] in KINDS:  # The user has deleted the header.
            return _Header(number - 1, kind_column=0, name_column=1, other_column=2)
    return None

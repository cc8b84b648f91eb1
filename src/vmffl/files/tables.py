"""Writing tables as CSV, Markdown and LaTeX. In each, a cell is escaped so that it stays plain text."""

import csv
import html
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from vmffl.errors import InputError
from vmffl.files.cells import as_cell
from vmffl.files.writing import replacing, write_text

_MARKDOWN_SPECIAL = re.compile(r"([\\`*_\[\]|~$])")
_LATEX_ESCAPES = {
    **{mark: "\\" + mark for mark in "&%$#_{}"},
    **{mark: "$" + mark + "$" for mark in "<>|"},
    # Without braces, these could be an option of the \\ before them, or form a ligature.
    **{mark: "{" + mark + "}" for mark in "[*-`"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    "−": "$-$",
    "κ": r"$\kappa$",
    "×": r"$\times$",
}


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a CSV file in which no text is a spreadsheet formula."""
    with (
        replacing(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        for row in chain([header], rows):
            writer.writerow([as_cell(cell) if isinstance(cell, str) else cell for cell in row])


def table_suffix(path: Path) -> str:
    """Return the path's suffix in lower case, or raise an `InputError` if it is not that of a table."""
    suffix = path.suffix.lower()
    if suffix not in (".csv", ".md", ".tex"):
        raise InputError(f"{path}: the file name of a table must end in .csv, .md or .tex")
    return suffix


def write_table(path: Path, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Write a table in the format that the path's suffix names."""
    suffix = table_suffix(path)
    if suffix == ".csv":
        write_csv(path, header, rows)
        return
    if suffix == ".md":
        lines = [_markdown_row(header), _markdown_row(["---"] * len(header)), *map(_markdown_row, rows)]
    else:
        lines = [
            r"% needs \usepackage{booktabs}",
            r"\begin{tabular}{" + "l" * len(header) + "}",
            r"\toprule",
            _latex_row(header),
            r"\midrule",
            *map(_latex_row, rows),
            r"\bottomrule",
            r"\end{tabular}",
        ]
    write_text(path, "\n".join(lines) + "\n")


def _on_one_line(cell: str) -> str:
    return " ".join(cell.split())


def _markdown_row(row: Sequence[str]) -> str:
    without_html = [html.escape(_on_one_line(cell), quote=False) for cell in row]
    escaped = [_MARKDOWN_SPECIAL.sub(r"\\\1", cell) for cell in without_html]
    return f"| {' | '.join(escaped)} |"


def _latex_row(row: Sequence[str]) -> str:
    escapes = str.maketrans(_LATEX_ESCAPES)
    return " & ".join(_on_one_line(cell).translate(escapes) for cell in row) + r" \\"

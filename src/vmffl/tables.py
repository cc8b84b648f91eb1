"""Writing tables as CSV, Markdown and LaTeX. Text stays text in each."""

import csv
import re
from collections.abc import Iterable, Sequence
from html import escape
from itertools import chain
from pathlib import Path

from vmffl.errors import InputError
from vmffl.files import replacing, write_text
from vmffl.lists import as_cell

_LATEX = {
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    **{mark: f"${mark}$" for mark in "<>|"},
    **{mark: f"{{{mark}}}" for mark in "[*-`"},  # which would be an option of \\, or make a ligature
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    "−": "$-$",
    "κ": r"$\kappa$",
    "×": r"$\times$",
}


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with (
        replacing(path) as partial,
        partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        for row in chain([header], rows):
            csv.writer(file).writerow([as_cell(cell) if isinstance(cell, str) else cell for cell in row])


def table_suffix(path: Path) -> str:
    if path.suffix.lower() not in (".csv", ".md", ".tex"):
        raise InputError(f"{path}: the name of a table must end in .csv, .md or .tex")
    return path.suffix.lower()


def write_table(path: Path, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    suffix = table_suffix(path)
    if suffix == ".csv":
        return write_csv(path, header, rows)
    first, *lines = [[" ".join(cell.split()) for cell in row] for row in (header, *rows)]
    if suffix == ".md":
        escaped = [
            [re.sub(r"([\\`*_\[\]|~$])", r"\\\1", escape(cell, False)) for cell in row]
            for row in (first, *lines)
        ]
        escaped.insert(1, ["---"] * len(header))
        return write_text(path, "".join(f"| {' | '.join(row)} |\n" for row in escaped))
    top, *body = (
        " & ".join(cell.translate(str.maketrans(_LATEX)) for cell in row) + r" \\" for row in (first, *lines)
    )
    parts = [
        r"% needs \usepackage{booktabs}",
        rf"\begin{{tabular}}{{{'l' * len(header)}}}",
        r"\toprule",
        top,
        r"\midrule",
    ]
    write_text(path, "\n".join([*parts, *body, r"\bottomrule", r"\end{tabular}", ""]))

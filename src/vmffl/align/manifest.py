"""The manifest of a folder of crops: a CSV file with one row for each source image."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from vmffl.align.description import Crop
from vmffl.files import replacing
from vmffl.lists import as_cell, from_cell

_LANDMARK_COLUMNS = [f"{axis}{number}" for number in range(1, 6) for axis in "xy"]
_COLUMNS = ["path", "status", *_LANDMARK_COLUMNS, "crop", "problem", "source"]

Row = dict[str, str]
"""Cells by column. `path` names the image and `crop` its crop. `source` is the image's size and date."""


def manifest_row(crop: Crop, crop_name: str, source_stamp: str) -> Row:
    """Return the row of one image. `crop_name` is empty if no crop was written."""
    row = {
        "path": as_cell(crop.face.name),
        "status": crop.status.value,
        "crop": as_cell(crop_name),
        "problem": f"{crop.faces_seen} faces" if crop.faces_seen > 1 else crop.problem,
        "source": source_stamp,
    }
    if crop.landmarks is not None:
        for column, value in zip(_LANDMARK_COLUMNS, crop.landmarks.flat, strict=True):
            row[column] = f"{value:.2f}"
    return row


def read_manifest(path: Path) -> dict[str, Row]:
    """Return the complete rows by image name. A killed job may have left half of its last row."""
    if not path.exists():
        return {}
    text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    rows = {}
    for row in csv.DictReader(io.StringIO(text)):
        is_complete = list(row) == _COLUMNS and None not in row.values()
        if is_complete:
            rows[from_cell(row["path"])] = row
    return rows


def first_status(path: Path) -> str | None:
    """Return the status in a manifest's first row, without reading the rest. It is None if there is none."""
    if not path.exists():
        return None
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        return next(csv.DictReader(file), {}).get("status")


def write_manifest(path: Path, rows: Iterable[Row]) -> None:
    """Replace the manifest with these rows."""
    with (
        replacing(path) as partial,
        partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        writer = csv.DictWriter(file, _COLUMNS)
        writer.writeheader()
        writer.writerows(rows)


@contextmanager
def appending_to_manifest(path: Path) -> Iterator[Callable[[Row], None]]:
    """Yield a function that appends one row and flushes it, so that a killed job can be resumed."""
    with path.open("a", encoding="utf-8", errors="surrogateescape", newline="") as file:
        writer = csv.DictWriter(file, _COLUMNS)

        def append(row: Row) -> None:
            writer.writerow(row)
            file.flush()

        yield append

"""Judging face image quality methods: κ, the feature norm, and those in the user's file of scores."""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vmffl.benchmarks import AllPairs, Benchmark, Metric, Pairs
from vmffl.benchmarks.description import file_of, sample_trial
from vmffl.embeddings.scores import Templates
from vmffl.errors import InputError, setting
from vmffl.evaluation.result import DiscardFigures, Figures, Measurement
from vmffl.evaluation.scorer import Scorer
from vmffl.files.cells import is_missing_value
from vmffl.files.lists import Row, Table, read_table
from vmffl.images.names import (
    IMAGE_HEADINGS,
    NameIndex,
    has_image_name,
    is_image_name,
    without_shared_folders,
)
from vmffl.metrics import Scores, error_against_rejection, error_versus_discard

_OWN_LABELS = {"kappa": "κ", "norm": "feature norm"}  # The model's own quality methods.
_SMALLEST_QUALITY_RANGE = 1e-3  # Relative. The norms of unit embeddings differ only by rounding.
_FMR = 0.001
_REJECTED_FRACTIONS = [step / 20 for step in range(11)]  # From 0 to 50%.

_MAY_HAVE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(?P<mark>[.,])\d{3}")
_IMAGES_NAMED = 3


@dataclass(frozen=True)
class Qualities:
    """By method, each template's quality, or NaN if the file has none. The notes say what is missing."""

    of_templates: dict[str, np.ndarray]
    notes: list[str]


def quality_label(method: str) -> str:
    """Return a quality method's name in tables and plots."""
    return _OWN_LABELS.get(method, method)


def measure_discard(
    scorer: Scorer, trial: Pairs | AllPairs, roc: Scores, listed: Qualities | None
) -> Measurement:
    """Measure each method's error-versus-discard curve. All use the same pairs, so they can be compared."""
    listed = listed or Qualities({}, [])
    qualities = _own_qualities(scorer.templates) | listed.of_templates
    if not qualities:
        return Measurement()
    genuine = sample_trial(scorer.benchmark, trial, most_impostors=0).pairs
    is_known = np.ones(len(genuine), bool)
    for quality in listed.of_templates.values():
        is_known &= ~np.isnan(quality[genuine.left]) & ~np.isnan(quality[genuine.right])
    notes = list(listed.notes)
    if not is_known.all():
        notes.append(
            f"{(~is_known).sum():,} of {len(genuine):,} genuine pairs have a missing quality score. "
            "They are excluded from all error-versus-discard curves."
        )
        genuine = genuine.where(is_known)
    if not len(genuine):
        return Measurement(notes=notes)

    fmr = max(_FMR, 1 / roc.impostors)  # With too few impostor pairs, use their highest score.
    threshold = roc.threshold_at_far(fmr)
    assert threshold is not None
    is_rejected = scorer.pairs(genuine) < threshold
    metrics = []
    curves = {}
    for method, quality in qualities.items():
        curve = error_versus_discard(is_rejected, np.minimum(quality[genuine.left], quality[genuine.right]))
        area = curve.partial_area()
        curves[method] = DiscardFigures(
            threshold=threshold,
            fmr=fmr,
            discarded=curve.discarded.tolist(),
            fnmr=curve.fnmr.tolist(),
            pauc=area,
        )
        label = f"EDC pAUC at FMR {100 * fmr:.3g}%: {quality_label(method)}"
        path = ("edc", method, "pauc")
        metrics.append(
            Metric(f"pauc:{method}", label, area, higher_is_better=False, format=".5f", json_path=path)
        )
    return Measurement(metrics, notes, Figures(edc=curves))


def rejection_curves(scorer: Scorer, pairs: Pairs, is_wrong: np.ndarray) -> dict[str, list[float]]:
    """Return the error rate that remains as the pairs with the lowest κ or norm are rejected."""
    curves = {
        "rejected": list(_REJECTED_FRACTIONS),
        "chance": [float(is_wrong.mean())] * len(_REJECTED_FRACTIONS),
    }
    for name, quality in _own_qualities(scorer.templates).items():
        pair_quality = np.minimum(quality[pairs.left], quality[pairs.right])
        curves[name] = error_against_rejection(is_wrong, pair_quality, _REJECTED_FRACTIONS).tolist()
    return curves


def _own_qualities(templates: Templates) -> dict[str, np.ndarray]:
    """Return each template's κ and feature norm, or those of the two that exist and vary."""
    return {
        name: quality
        for name, quality in (("kappa", templates.kappa), ("norm", templates.norms))
        if quality is not None and np.ptp(quality) > _SMALLEST_QUALITY_RANGE * quality.max()
    }


def read_qualities(path: Path, benchmark: Benchmark) -> Qualities:
    """Read a `name` column and a column for each method. Lines of other images are ignored."""
    if not (benchmark.folds or benchmark.trials):
        raise InputError(
            f"{benchmark.title}: {setting('quality')} needs verification pairs, but this benchmark has none"
        )
    table = read_table(path, has_image_name, IMAGE_HEADINGS)
    if not table.headings:
        raise InputError(f"{path}: expected a header with 'name' and then a heading for each quality method")
    name_column = table.headed(*IMAGE_HEADINGS)
    if name_column is None:
        name_column = table.holding(is_image_name)
    row_of_face = _match_faces(table, name_column, benchmark)
    if not row_of_face:
        raise InputError(
            f"{path}: no line matches an image of {benchmark.title}. The benchmark's image names look like "
            f"{benchmark.faces[0].name}"
        )

    columns = {}
    notes = []
    for method, column in _method_columns(table, name_column).items():
        if any(_as_number(row.cell(column)) is not None for row in row_of_face.values()):
            columns[method] = column
        else:
            notes.append(f"The column '{method}' of {path.name} is ignored, because it has no numbers.")
    if not columns:
        raise InputError(
            f"{path}: found no quality scores for the benchmark's images. Each quality method needs a column "
            "of numbers with a heading"
        )
    _refuse_thousands(table, list(row_of_face.values()), list(columns.values()))

    values = np.full((len(benchmark.faces), len(columns)), np.nan)
    for face, row in row_of_face.items():
        values[face] = [_value(table, row, column) for column in columns.values()]
    of_templates = {
        method: _template_means(of_faces, benchmark)
        for method, of_faces in zip(columns, values.T, strict=True)
    }
    return Qualities(of_templates, notes + _notes_on_missing(path, benchmark, np.isnan(values).any(axis=1)))


def _method_columns(table: Table, name_column: int) -> dict[str, int]:
    columns: dict[str, int] = {}
    for column in range(table.first_column, table.width):
        heading = table.headings[column]
        if column == name_column or not heading:
            continue
        if heading.lower() in _OWN_LABELS:
            raise InputError(
                f"{table.path}: the heading '{heading}' is reserved for the model's own quality scores. "
                "Rename that column"
            )
        if columns.setdefault(heading, column) != column:
            raise InputError(f"{table.path}: two columns have the heading '{heading}'")
    return columns


def _match_faces(table: Table, name_column: int, benchmark: Benchmark) -> dict[int, Row]:
    """Return the row of each face that has one. It is matched by name or by file, which may be shared."""
    names = [face.name for face in benchmark.faces]
    files = [file_of(benchmark, face) for face in range(len(names))]
    faces_by_name: dict[str, set[int]] = {}
    for spellings in names, files:
        for face, spelling in enumerate(without_shared_folders(spellings)):
            faces_by_name.setdefault(spelling, set()).add(face)
    index = NameIndex(faces_by_name)

    row_of_face: dict[int, Row] = {}
    for row in table.rows:
        table.check_width(row)
        name = index.find(row.cell(name_column), table.origin(row), any_start=True)
        for face in () if name is None else faces_by_name[name]:
            earlier = row_of_face.setdefault(face, row)
            if earlier.cells[table.first_column :] != row.cells[table.first_column :]:
                raise InputError(
                    f"{table.origin(row)}: an earlier line also lists {name}. Keep only one of the two lines"
                )
    return row_of_face


def _as_number(cell: str) -> float | None:
    """Return a finite number, which may have a decimal comma, or None for any other cell."""
    try:
        value = float(unicodedata.normalize("NFKC", cell).replace("−", "-").replace(",", "."))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def _value(table: Table, row: Row, column: int) -> float:
    cell = row.cell(column)
    if is_missing_value(cell):
        return math.nan
    value = _as_number(cell)
    if value is None:
        raise InputError(
            f"{table.origin(row)}, column '{table.headings[column]}': expected a number, found {cell!r:.60}"
        )
    return value


def _refuse_thousands(table: Table, rows: Sequence[Row], columns: Sequence[int]) -> None:
    """Refuse a number such as 1,250 or 1.250 whose separator may not be the file's decimal separator."""
    has_decimal_commas = table.separator == ";" and any(
        "," in row.cell(column) for row in rows for column in columns
    )
    decimal_mark = "," if has_decimal_commas else "."
    for row in rows:
        for column in columns:
            match = _MAY_HAVE_THOUSANDS.fullmatch(row.cell(column))
            if match and match["mark"] != decimal_mark:
                raise InputError(
                    f"{table.origin(row)}: the separator in {match[0]} could be a thousands separator or a "
                    "decimal separator. Save the file with decimal points and without thousands separators"
                )


@np.errstate(invalid="ignore")  # A template without any value gets 0 / 0.
def _template_means(of_faces: np.ndarray, benchmark: Benchmark) -> np.ndarray:
    if benchmark.owners is None:
        return of_faces
    values = of_faces if benchmark.members is None else of_faces[benchmark.members]
    sums = np.bincount(benchmark.owners, np.nan_to_num(values))
    return sums / np.bincount(benchmark.owners, ~np.isnan(values))


def _notes_on_missing(path: Path, benchmark: Benchmark, is_missing: np.ndarray) -> list[str]:
    missing = np.flatnonzero(is_missing)
    if not len(missing):
        return []
    count = f"{len(missing):,} of {len(is_missing):,}"
    examples = ", ".join(benchmark.faces[face].name for face in missing[:_IMAGES_NAMED])
    return [f"{path.name} has no quality score for {count} images, such as {examples}."]

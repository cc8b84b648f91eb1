"""`vmffl align`: a folder of photographs written again as a folder of crops, with a manifest."""

import csv
import io
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout
from tqdm import tqdm

from vmffl.align.pipeline import Aligner, Crop, CropSettings, Face, Status, refuse_aligned_crops
from vmffl.errors import InputError
from vmffl.files import replacing, write_text
from vmffl.images.folders import NO_FACE_FOLDER, list_images, loose, walk_images
from vmffl.images.reading import encode_png
from vmffl.lists import as_cell, from_cell
from vmffl.settings import Settings, read_yaml

MANIFEST = "manifest.csv"
_SETTINGS_FILE = ".alignment.json"
_POINT_COLUMNS = [f"{axis}{number}" for number in range(1, 6) for axis in "xy"]
_COLUMNS = ["path", "status", *_POINT_COLUMNS, "crop", "problem", "source"]
Row = dict[str, str]


class _Stamp(Settings):
    version: int = 1
    crop: CropSettings


def align_folder(
    source: Path, target: Path, settings: CropSettings, device: str = "auto", aligned: bool | None = None
) -> Counter[str]:
    """Crop every photograph that has no current crop yet, and count the whole manifest by status."""
    if target.resolve().is_relative_to(source.resolve()):
        raise InputError(f"{target} lies inside {source}: write the crops elsewhere")
    names = list_images(source)
    faces = [Face(name, source / name, aligned_as=Status.ALIGNED if aligned else None) for name in names]
    if aligned is None:
        refuse_aligned_crops(faces, settings)
    aligner = Aligner(settings, device)
    _claim(target, settings)
    try:
        with FileLock(target / ".lock", timeout=0):
            rows = _update(source, target, faces, aligner)
    except Timeout:
        raise InputError(f"{target}: another `vmffl align` is writing to this folder") from None
    return Counter(row["status"] for row in rows)


def _claim(target: Path, settings: CropSettings) -> None:
    stamp, wanted = target / _SETTINGS_FILE, _Stamp(crop=settings)
    if stamp.exists():
        found = _Stamp.parse(read_yaml(stamp), stamp)
        if found != wanted:
            raise InputError(f"{target} holds crops made with {found}, not {wanted}: use another folder")
    elif target.exists() and (any(walk_images(target)) or (target / MANIFEST).exists()):
        raise InputError(f"{target} holds files that `vmffl align` did not write: use another folder")
    else:
        write_text(stamp, wanted.model_dump_json())


def _update(source: Path, target: Path, faces: list[Face], aligner: Aligner) -> list[Row]:
    rows = _read_manifest(target / MANIFEST)
    stems = Counter(loose(face.name) for face in faces)
    stamps = {face.name: _source_stamp(source / face.name) for face in faces}

    def crop_name(name: str) -> str:
        return f"{name if stems[loose(name)] > 1 else name.rpartition('.')[0]}.png"

    def is_current(name: str) -> bool:
        row = rows.get(name)
        if row is None or row["source"] != stamps[name]:
            return False
        crop = from_cell(row["crop"])
        return crop.removeprefix(f"{NO_FACE_FOLDER}/") == crop_name(name) and (target / crop).is_file()

    todo = [face for face in faces if not is_current(face.name)]
    for face in todo:
        stale = target / from_cell(rows.pop(face.name, {}).get("crop", ""))
        if stale.is_file() and stale.resolve().is_relative_to(target.resolve()):
            stale.unlink()
    _write_manifest(target / MANIFEST, rows.values())
    done = len(faces) - len(todo)
    with (target / MANIFEST).open("a", encoding="utf-8", errors="surrogateescape", newline="") as manifest:
        writer = csv.DictWriter(manifest, _COLUMNS)
        for crop in tqdm(
            aligner.crops(todo), "Aligning", len(faces), initial=done, unit="photo", disable=None
        ):
            name = crop.face.name
            rows[name] = _save(crop, target, crop_name(name)) | {"source": stamps[name]}
            writer.writerow(rows[name])
            manifest.flush()
    _write_manifest(target / MANIFEST, (rows[name] for name in sorted(rows)))
    return list(rows.values())


def _source_stamp(path: Path) -> str:
    with suppress(OSError):
        status = path.stat()
        return f"{status.st_size} bytes at {status.st_mtime_ns}"
    return ""


def _save(crop: Crop, target: Path, name: str) -> Row:
    row = {"path": as_cell(crop.face.name), "status": crop.status.value, "problem": crop.problem}
    if crop.landmarks is not None:
        row |= {key: f"{value:.2f}" for key, value in zip(_POINT_COLUMNS, crop.landmarks.flat, strict=True)}
    if crop.pixels is not None:
        name = f"{NO_FACE_FOLDER}/{name}" if crop.status == Status.NO_FACE else name
        with replacing(target / name, durable=False) as partial:
            partial.write_bytes(encode_png(crop.pixels))
        row["crop"] = as_cell(name)
    return row


def _read_manifest(path: Path) -> dict[str, Row]:
    """The whole rows of an earlier manifest; a killed job may have left half of its last one."""
    if not path.exists():
        return {}
    text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    rows = csv.DictReader(io.StringIO(text))
    return {from_cell(row["path"]): row for row in rows if list(row) == _COLUMNS and None not in row.values()}


def _write_manifest(path: Path, rows: Iterable[Row]) -> None:
    with (
        replacing(path) as partial,
        partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as manifest,
    ):
        writer = csv.DictWriter(manifest, _COLUMNS)
        writer.writeheader()
        writer.writerows(rows)

"""`vmffl align`: a folder of photographs written again as a folder of crops, with a manifest."""

import csv
import hashlib
import io
import logging
import os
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

logger = logging.getLogger(__name__)
_LONGEST_NAME = 251  # bytes, before .png
MANIFEST = "manifest.csv"
_SETTINGS_FILE = ".alignment.json"
_POINT_COLUMNS = [f"{axis}{number}" for number in range(1, 6) for axis in "xy"]
_COLUMNS = ["path", "status", *_POINT_COLUMNS, "crop", "problem", "source"]
Row = dict[str, str]


class _Stamp(Settings):
    version: int = 2  # since 2, a photograph without a face has had a second look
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
    is_older = _claim(target, settings)
    try:
        with FileLock(target / ".lock", timeout=0):
            rows = _update(source, target, faces, aligner, [Status.UNREADABLE, *[Status.NO_FACE] * is_older])
            write_text(target / _SETTINGS_FILE, _Stamp(crop=settings).model_dump_json())
    except Timeout:
        raise InputError(f"{target}: another `vmffl align` is writing to this folder") from None
    return Counter(row["status"] for row in rows)


def _claim(target: Path, settings: CropSettings) -> bool:
    """Make sure that the folder is for these crops, and say whether an earlier release wrote it."""
    stamp, wanted = target / _SETTINGS_FILE, _Stamp(crop=settings)
    if stamp.exists():
        found = _Stamp.parse(read_yaml(stamp), stamp)
        if found.crop != settings or found.version > wanted.version:
            raise InputError(f"{target} holds crops made with {found}, not {wanted}: use another folder")
        return found.version < wanted.version
    if target.exists() and (any(walk_images(target)) or (target / MANIFEST).exists()):
        raise InputError(f"{target} holds files that `vmffl align` did not write: use another folder")
    write_text(stamp, wanted.model_dump_json())
    return False


def _update(
    source: Path, target: Path, faces: list[Face], aligner: Aligner, retried: list[Status]
) -> list[Row]:
    rows = _read_manifest(target / MANIFEST)
    stems = Counter(loose(face.name) for face in faces)
    stamps = {face.name: _source_stamp(source / face.name) for face in faces}
    gone = [name for name in rows if name not in stamps and _is_gone(source / name)]
    if gone and not rows.keys() & stamps.keys() and not _is_moved(rows, stamps):
        raise InputError(
            f"{target} holds the crops of other photographs, such as {gone[0]}: use another folder"
        )

    def crop_name(name: str) -> str:
        folder, slash, file = (name if stems[loose(name)] > 1 else name.rpartition(".")[0]).rpartition("/")
        if len(os.fsencode(file)) > _LONGEST_NAME:
            file = f"{file[:50]}-{hashlib.sha256(os.fsencode(file)).hexdigest()[:16]}"
        return f"{folder}{slash}{file}.png"

    def is_current(name: str) -> bool:
        row = rows.get(name)
        if row is None or row["source"] != stamps[name] or row["status"] in retried:
            return False
        crop = from_cell(row["crop"])
        return crop.removeprefix(f"{NO_FACE_FOLDER}/") == crop_name(name) and (target / crop).is_file()

    todo = [face for face in faces if not is_current(face.name)]
    for name in [*gone, *(face.name for face in todo)]:
        _remove(target, from_cell(rows.pop(name, {}).get("crop", "")))
    if gone:
        logger.info(f"Removed the crops of {len(gone):,} photographs that are gone, such as {gone[0]}")
    _write_manifest(target / MANIFEST, rows.values())
    done = len(faces) - len(todo)
    with (target / MANIFEST).open("a", encoding="utf-8", errors="surrogateescape", newline="") as manifest:
        writer = csv.DictWriter(manifest, _COLUMNS)
        for crop in tqdm(
            aligner.noted(aligner.crops(todo)),
            "Aligning",
            len(faces),
            initial=done,
            unit="photo",
            disable=None,
        ):
            name = crop.face.name
            rows[name] = _save(crop, target, crop_name(name)) | {"source": stamps[name]}
            writer.writerow(rows[name])
            manifest.flush()
    _write_manifest(target / MANIFEST, (rows[name] for name in sorted(rows)))
    return list(rows.values())


def _is_gone(path: Path) -> bool:
    """Not if it is only out of reach for now, behind a closed folder or a link to a missing disk."""
    nearest = next(part for part in (path, *path.parents) if os.path.lexists(part))
    return nearest != path and os.access(
        nearest, os.R_OK | os.X_OK, effective_ids=os.access in os.supports_effective_ids
    )


def _is_moved(rows: dict[str, Row], stamps: dict[str, str]) -> bool:
    return bool({row["source"] for row in rows.values()} & set(stamps.values()))


def _remove(target: Path, crop: str) -> None:
    path = target / crop
    if crop.endswith(".png") and path.is_file() and path.resolve().is_relative_to(target.resolve()):
        path.unlink()
        with suppress(OSError):
            path.parent.rmdir()  # if that was its last


def _source_stamp(path: Path) -> str:
    with suppress(OSError):
        status = path.stat()
        return f"{status.st_size} bytes at {status.st_mtime_ns}"
    return ""


def _save(crop: Crop, target: Path, name: str) -> Row:
    row = {"path": as_cell(crop.face.name), "status": crop.status.value, "problem": crop.problem}
    if crop.faces_seen > 1:
        row["problem"] = f"{crop.faces_seen} faces"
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

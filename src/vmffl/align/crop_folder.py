"""The work of `vmffl align`: keeping a folder of crops up to date with a folder of images."""

import csv
import hashlib
import io
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from filelock import FileLock, Timeout
from tqdm import tqdm

from vmffl.align.aligner import Aligner, CropKey, refuse_aligned_crops
from vmffl.align.faces import Crop, CropSettings, DetectorName, Face, Status
from vmffl.devices.processes import ALONE, Team, in_blocks
from vmffl.errors import InputError
from vmffl.files.cache import forget_deleted
from vmffl.files.cells import as_cell, from_cell
from vmffl.files.reading import file_stamp
from vmffl.files.writing import check_writable, replacing, write_in_locked_folder, write_text
from vmffl.images.folders import NO_FACE_FOLDER, list_images, walk_images
from vmffl.images.names import image_key
from vmffl.images.reading import encode_png
from vmffl.settings import read_yaml

logger = logging.getLogger(__name__)

_LANDMARK_COLUMNS = [f"{axis}{number}" for number in range(1, 6) for axis in "xy"]
_COLUMNS = ["path", "status", *_LANDMARK_COLUMNS, "crop", "problem", "source"]
MANIFEST = "manifest.csv"
_SETTINGS_FILE = ".alignment.json"
_BLOCK_SIZE = 64  # The images that a process takes at a time. The aligner's batches are no larger.
_LONGEST_STEM = 255 - len(".png")  # In bytes. Common file systems allow 255 in a name.

Row = dict[str, str]
"""Cells by column. `path` names the image and `crop` its crop. `source` is the image's `file_stamp`."""


def align_folder(
    source: Path,
    target: Path,
    settings: CropSettings,
    device: str = "auto",
    aligned: bool | None = None,
    team: Team = ALONE,
) -> Counter[str]:
    """Crop every image that has no up-to-date crop, and return the whole manifest's counts by status.

    The other processes of a `team` must pass `crop_block` to `team.serve`.
    """
    if target.resolve().is_relative_to(source.resolve()):
        raise InputError(f"{target} lies inside {source}. Choose an output folder outside the input folder.")
    check_writable(target)
    aligned_as = Status.ALIGNED if aligned else None
    faces = [Face(name, source / name, aligned_as=aligned_as) for name in list_images(source)]
    if aligned is None:
        refuse_aligned_crops(faces, settings)
    aligner = Aligner(settings, device)
    forget_deleted(source)

    wanted = CropKey.of(settings, detects=not aligned)
    found = _claim(target, wanted)
    # Another version or another detector file may have missed a face, or taken a wrong one.
    search_again = found != wanted and not aligned
    try:
        with FileLock(target / ".lock", timeout=0):
            folder = _CropFolder(source, target, faces)
            folder.update(aligner, search_again, team)
            # With aligned crops nothing was detected, so the key of the earlier search still holds.
            write_text(target / _SETTINGS_FILE, (found if aligned else wanted).model_dump_json())
    except Timeout:
        raise InputError(
            f"{target}: another `vmffl align` is writing to this folder. Wait for it, or use another folder."
        ) from None
    return folder.status_counts()


def crop_block(aligner: Aligner, faces: list[Face]) -> list[Crop]:
    """Return the crops of one process's block of images."""
    return list(aligner.crops(faces))


def detector_of(face: Face, settings: CropSettings) -> DetectorName | None:
    """Return the detector that finds this face, or that found it if it is a crop from `vmffl align`.

    It is None if no detector is needed, or if the crop came from elsewhere.
    """
    if not settings.has_faces:
        return None
    if face.needs_detector:
        return settings.detector
    if face.aligned_as and isinstance(face.source, Path):
        for folder in face.source.absolute().parents:
            path = folder / _SETTINGS_FILE
            # `vmffl align --aligned` writes the settings file too, but detects nothing.
            if path.is_file() and _first_status(folder / MANIFEST) != Status.ALIGNED:
                with suppress(InputError):  # The crops are usable even if this file is not.
                    return CropKey.parse(read_yaml(path), path).crop.detector
    return None


def _claim(target: Path, wanted: CropKey) -> CropKey:
    """Check that the folder is unused or holds crops with these settings, and return its key."""
    path = target / _SETTINGS_FILE
    if path.exists():
        found = CropKey.parse(read_yaml(path), path)
        if found.crop != wanted.crop or found.version > wanted.version:
            raise InputError(
                f"{target}: its crops were made with other settings or by a newer vmffl, so use another "
                f"folder. The folder has version {found.version} and {found.crop}. This command needs "
                f"version {wanted.version} and {wanted.crop}."
            )
        return found
    if target.exists() and (any(walk_images(target)) or (target / MANIFEST).exists()):
        raise InputError(f"{target} contains files that `vmffl align` did not write. Use another folder.")
    write_text(path, wanted.model_dump_json())
    return wanted


class _CropFolder:
    """The crops and manifest in `target`, and the images that are currently in `source`."""

    def __init__(self, source: Path, target: Path, faces: list[Face]) -> None:
        self._source = source
        self._target = target
        self._faces = faces
        self._manifest = target / MANIFEST
        self._rows = _read_manifest(self._manifest)
        self._key_counts = Counter(image_key(face.name) for face in faces)
        self._source_stamps = {face.name: _source_stamp(source / face.name) for face in faces}

    def update(self, aligner: Aligner, search_again: bool, team: Team) -> None:
        """Remove stale crops and make the missing ones. With `search_again`, repeat every detection too."""
        gone = self._gone_photographs()
        misplaced = [face.name for face in self._faces if not self._has_crop(face.name)]
        for name in gone + misplaced:
            self._remove(name)
        if gone:
            logger.info(
                f"Removed the crops of {len(gone):,} images that were deleted or moved, such as {gone[0]}"
            )
        _write_manifest(self._manifest, self._rows.values())
        pending = [self._as_before(face) for face in self._faces if self._is_pending(face.name, search_again)]
        self._add(pending, aligner, team)
        _write_manifest(self._manifest, (self._rows[name] for name in sorted(self._rows)))

    def status_counts(self) -> Counter[str]:
        """Return how many rows of the manifest have each status."""
        return Counter(row["status"] for row in self._rows.values())

    def _gone_photographs(self) -> list[str]:
        unlisted = [name for name in self._rows if name not in self._source_stamps]
        gone = [name for name in unlisted if _is_gone(self._source / name)]
        if gone and not self._shares_a_photograph():
            raise InputError(
                f"{self._target} contains the crops of other images, such as {gone[0]}. Use another folder."
            )
        return gone

    def _shares_a_photograph(self) -> bool:
        """Return whether any image of the manifest is in the source, under its own name or another."""
        if any(name in self._source_stamps for name in self._rows):
            return True
        recorded = {_size_and_date(row["source"]) for row in self._rows.values()}
        return not recorded.isdisjoint(map(_size_and_date, self._source_stamps.values()))

    def _is_pending(self, name: str, search_again: bool) -> bool:
        row = self._rows.get(name)
        if row is None or row["source"] != self._source_stamps[name]:
            return True
        return search_again and row["status"] in (Status.DETECTED, Status.NO_FACE)

    def _as_before(self, face: Face) -> Face:
        """An earlier release's crop is checked by making it again, with a detector only if it had one."""
        row = self._rows.get(face.name)
        if row is None or row["source"] != _size_and_date(self._source_stamps[face.name]):
            return face
        return replace(face, aligned_as=Status.ALIGNED if row["status"] == Status.ALIGNED else None)

    def _has_crop(self, name: str) -> bool:
        """Return whether an image has a crop under the right name. It is false for an unreadable image."""
        if name not in self._rows:
            return False
        crop_name = from_cell(self._rows[name]["crop"])
        has_right_name = crop_name.removeprefix(f"{NO_FACE_FOLDER}/") == self._crop_name(name)
        return has_right_name and (self._target / crop_name).is_file()

    def _crop_name(self, name: str) -> str:
        """Return a.png for a.jpg, or a.jpg.png if another image differs only by extension or case."""
        if self._key_counts[image_key(name)] <= 1:
            name = name.rpartition(".")[0]
        folder, slash, stem = name.rpartition("/")
        encoded = os.fsencode(stem)
        if len(encoded) > _LONGEST_STEM:
            stem = f"{stem[:50]}-{hashlib.sha256(encoded).hexdigest()[:16]}"
        return f"{folder}{slash}{stem}.png"

    def _remove(self, name: str) -> None:
        """Remove an image's row and its crop, if it has them."""
        row = self._rows.pop(name, None)
        if row is None:
            return
        crop_name = from_cell(row["crop"])
        path = self._target / crop_name
        # The manifest may have been edited, so only a PNG file inside the folder is ever removed.
        is_png_file = crop_name.endswith(".png") and path.is_file()
        if is_png_file and path.resolve().is_relative_to(self._target.resolve()):
            path.unlink()
            with suppress(OSError):
                path.parent.rmdir()  # This succeeds only if the folder is now empty.

    def _add(self, faces: list[Face], aligner: Aligner, team: Team) -> None:
        total = len(self._faces)
        blocks = team.map(partial(crop_block, aligner), in_blocks(faces, _BLOCK_SIZE))
        crops = aligner.noted(chain.from_iterable(blocks))
        with self._manifest.open("a", encoding="utf-8", errors="surrogateescape", newline="") as manifest:
            writer = csv.DictWriter(manifest, _COLUMNS)
            for crop in tqdm(
                crops, "Aligning", total, initial=total - len(faces), unit="image", disable=None
            ):
                name = crop.face.name
                if name in self._rows and self._rows[name]["status"] != crop.status:
                    self._remove(name)  # Its crop belongs in another folder now.
                crop_name = self._save(crop)
                self._rows[name] = _manifest_row(crop, crop_name, self._source_stamps[name])
                writer.writerow(self._rows[name])
                manifest.flush()  # A killed job resumes from the rows that reached the file.

    def _save(self, crop: Crop) -> str:
        """Write the crop and return its name, which is empty if there are no pixels to write."""
        if crop.pixels is None:
            return ""
        name = self._crop_name(crop.face.name)
        if crop.status == Status.NO_FACE:
            name = f"{NO_FACE_FOLDER}/{name}"
        path = self._target / name
        encoded = encode_png(crop.pixels)
        if path.is_file() and path.read_bytes() == encoded:
            return name  # A new modification time would invalidate this crop's cache entries.
        write_in_locked_folder(path, encoded)
        return name


def _is_gone(path: Path) -> bool:
    """Return whether a file was removed, and is not just behind an unreadable folder or a broken link."""
    nearest = next(part for part in (path, *path.parents) if os.path.lexists(part))
    if nearest == path:
        return False
    has_effective_ids = os.access in os.supports_effective_ids
    return os.access(nearest, os.R_OK | os.X_OK, effective_ids=has_effective_ids)


def _source_stamp(path: Path) -> str:
    try:
        return file_stamp(path)
    except OSError:
        return ""


def _size_and_date(stamp: str) -> str:
    """Return the part of a stamp that renaming leaves alone, in the form that earlier releases recorded."""
    return re.sub(r"^\d+:(\d+):(-?\d+):-?\d+$", r"\1 bytes at \2", stamp)


def _manifest_row(crop: Crop, crop_name: str, source_stamp: str) -> Row:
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


def _read_manifest(path: Path) -> dict[str, Row]:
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


def _first_status(path: Path) -> str | None:
    """Return the status in a manifest's first row, without reading the rest. It is None if there is none."""
    if not path.exists():
        return None
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        return next(csv.DictReader(file), {}).get("status")


def _write_manifest(path: Path, rows: Iterable[Row]) -> None:
    """Replace the manifest with these rows."""
    with (
        replacing(path) as partial,
        partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        writer = csv.DictWriter(file, _COLUMNS)
        writer.writeheader()
        writer.writerows(rows)

"""The `.npz` file of embeddings as arrays: reading them, writing them in bounded memory, and its lock."""

import json
import shutil
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from filelock import BaseFileLock, FileLock

from vmffl.errors import InputError
from vmffl.files.reading import VERSIONS, existing_file
from vmffl.files.writing import replacing

if TYPE_CHECKING:
    from vmffl.embeddings.embeddings import Embeddings

TEXT_COLUMNS = ("names", "people")
NUMBER_COLUMNS = ("embeddings", "kappa", "norms", "boxes")
SIGNATURES = ("signature", "teacher_signature")
# The array that holds each of these fields as JSON. Earlier galleries have a `calibration` of another kind.
RECORDS = {"cropping": "cropping", "calibration": "model_calibration"}

# The values of the array `writer`. A file from `Embeddings.save`, NumPy or an earlier release has none.
BY_EMBED = "embed"
BY_GALLERY = "gallery"

_LOCK_MODE = 0o666  # The processes that share a gallery may belong to different users.


def check_name(path: Path) -> None:
    """Refuse to write embeddings to a file that commands would not recognise by its name."""
    if path.suffix.lower() != ".npz":
        raise InputError(f"{path}: the name of an embeddings file must end in .npz")


def lock_of(path: Path) -> BaseFileLock:
    """Return the lock by which the writers of a file take turns. A thread may take it repeatedly."""
    target = path.resolve()
    return FileLock(target.parent / f".{target.name}.lock", mode=_LOCK_MODE, is_singleton=True)


def read_arrays(path: Path, keys: Iterable[str]) -> dict[str, Any]:
    """Return those of these arrays that an `.npz` file has. Nothing is unpickled."""
    try:
        with existing_file(path).open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return {key: archive[key] for key in keys if key in archive}
    except InputError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "Object arrays" in str(error):  # NumPy has no exception class of its own for this.
            raise InputError(
                f"{path}: the file holds Python objects, which are not safe to load. Save the names as "
                "np.array(names, dtype=str)"
            ) from None
        raise InputError(f"{path}: the file is truncated, or is not an .npz file") from None


def write_embeddings(
    path: Path, batches: Iterable["Embeddings"], extras: Mapping[str, np.ndarray] | None = None
) -> int:
    """Write any number of batches as one file, holding only one at a time, and return the number of rows.

    What describes the model comes from the first batch. `extras` are further arrays to store as they are.
    """
    with replacing(path) as unfinished, ExitStack() as stack:
        # An array's header needs its final shape, so the rows of each wait in a temporary file.
        keys = (*TEXT_COLUMNS, *NUMBER_COLUMNS)
        spools = {key: stack.enter_context(TemporaryFile(dir=path.parent)) for key in keys}
        longest_text: dict[str, int] = {}
        row_shapes: dict[str, tuple[int, ...]] = {}
        others = {"version": np.array(VERSIONS["embeddings"]), **(extras or {})}
        count = 0
        for batch in batches:
            batch.check()
            if not count:
                others |= {key: value for key in SIGNATURES if (value := getattr(batch, key)) is not None}
                for field, key in RECORDS.items():
                    if (record := getattr(batch, field)) is not None:
                        others[key] = np.array(record.model_dump_json())
            count += len(batch)
            for key in TEXT_COLUMNS:
                if (texts := getattr(batch, key)) is not None:
                    spools[key].write(json.dumps(texts).encode() + b"\n")
                    longest_text[key] = max(max(map(len, texts), default=0), longest_text.get(key, 1))
            for key, values in batch.arrays().items():
                spools[key].write(values.astype("<f4").tobytes())
                row_shapes[key] = values.shape[1:]

        archive = stack.enter_context(zipfile.ZipFile(unfinished, "w"))
        for key, array in others.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
        for key, length in longest_text.items():
            spools[key].seek(0)
            with _open_array(archive, key, f"<U{length}", (count,)) as member:
                for line in spools[key]:
                    member.write(np.array(json.loads(line), f"<U{length}").tobytes())
        for key, row_shape in row_shapes.items():
            spools[key].seek(0)
            with _open_array(archive, key, "<f4", (count, *row_shape)) as member:
                shutil.copyfileobj(spools[key], member)
    return count


def _open_array(archive: zipfile.ZipFile, key: str, dtype: str, shape: tuple[int, ...]) -> IO[bytes]:
    """Start an `.npy` member of the archive. The caller writes its data and closes it."""
    member = archive.open(f"{key}.npy", "w", force_zip64=True)
    np.lib.format.write_array_header_1_0(member, {"descr": dtype, "fortran_order": False, "shape": shape})
    return member

"""Reading, checking and writing the `.npz` file format of embeddings."""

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

from vmffl.embeddings.cropping import Cropping
from vmffl.errors import InputError
from vmffl.files import VERSIONS, check_version, existing_file, replacing

if TYPE_CHECKING:
    from vmffl.embeddings.file import Embeddings

# The arrays of a file that have a row for each face.
_NUMBER_KEYS = ("embeddings", "kappa", "norms", "boxes")
_TEXT_KEYS = ("names", "people")
_MODEL_KEYS = ("signature", "teacher_signature", "cropping")  # These say how all the faces were embedded.


def read_fields(path: Path) -> dict[str, Any]:
    """Read and validate a file, and return the fields of its `Embeddings` by name."""
    arrays = read_arrays(path, (*_MODEL_KEYS, "version", *_TEXT_KEYS, *_NUMBER_KEYS))
    version = arrays["version"].tolist() if "version" in arrays else 1
    check_version(path, "embeddings", version)
    _check_layout(path, arrays)
    names = _as_text(arrays["names"])
    for key in _NUMBER_KEYS:
        if key in arrays:
            _check_numbers(path, key, arrays[key], names)
    return {
        "names": names,
        "embeddings": arrays["embeddings"],
        "kappa": arrays.get("kappa"),
        "norms": arrays.get("norms"),
        "signature": arrays.get("signature"),
        "people": _as_text(arrays["people"]) if "people" in arrays else None,
        "boxes": arrays.get("boxes"),
        "cropping": _cropping_in(path, arrays),
        "teacher_signature": arrays.get("teacher_signature"),
    }


def read_cropping(path: Path) -> Cropping | None:
    """Return how the faces in an `.npz` file were cropped, or None if it does not say."""
    return _cropping_in(path, read_arrays(path, ["cropping"]))


def _cropping_in(path: Path, arrays: Mapping[str, np.ndarray]) -> Cropping | None:
    return Cropping.from_json(str(arrays["cropping"]), path) if "cropping" in arrays else None


def finite_rows(values: np.ndarray) -> np.ndarray:
    """Return whether each row of a matrix is free of NaN and infinity, with no temporary of its size."""
    return np.isfinite(values.min(axis=1)) & np.isfinite(values.max(axis=1))


def _check_layout(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    for key in ("names", "embeddings"):
        if key not in arrays:
            raise InputError(f"{path}: the file has no '{key}' array")
    names = arrays["names"]
    vectors = arrays["embeddings"]
    if names.ndim != 1 or vectors.ndim != 2 or len(names) != len(vectors) or not vectors.size:
        raise InputError(
            f"{path}: expected N names and N × d embeddings, not {names.shape} and {vectors.shape}"
        )
    if "people" in arrays and arrays["people"].shape != names.shape:
        raise InputError(f"{path}: 'people' must have one identity for each of the {len(names)} names")


def _check_numbers(path: Path, key: str, values: np.ndarray, names: list[str]) -> None:
    count = len(names)
    # The shape of the embeddings was checked with the layout.
    shapes = {"embeddings": values.shape, "kappa": (count,), "norms": (count,), "boxes": (count, 4)}
    if values.dtype.kind not in "fiu" or values.shape != shapes[key]:
        raise InputError(f"{path}: '{key}' must hold numbers for each of the {count} names")
    is_wrong = ~finite_rows(values.reshape(count, -1))
    if key in ("kappa", "norms"):
        is_wrong |= values < 0
    if is_wrong.any():
        raise InputError(f"{path}: '{key}' of {names[is_wrong.argmax()]} is NaN, infinite or out of range")


def _as_text(array: np.ndarray) -> list[str]:
    if array.dtype.kind == "S":  # Bytes.
        array = np.char.decode(array, "utf-8", "replace")
    return array.astype(str).tolist()


def read_arrays(path: Path, keys: Iterable[str]) -> dict[str, np.ndarray]:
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
    path: Path,
    batches: Iterable["Embeddings"],
    signature: np.ndarray | None = None,
    extras: Mapping[str, np.ndarray] | None = None,
    teacher_signature: np.ndarray | None = None,
) -> int:
    """Write any number of batches as one file, holding only one at a time, and return the number of rows.

    The file gets the first batch's `cropping`. `extras` are further arrays to store as they are.
    """
    with replacing(path) as partial, ExitStack() as stack:
        keys = (*_TEXT_KEYS, *_NUMBER_KEYS)
        spool = _Spool({key: stack.enter_context(TemporaryFile(dir=path.parent)) for key in keys})
        for batch in batches:
            spool.add(batch)
        if not spool.count:
            raise InputError(f"{path} was not written: no image could be used")
        with zipfile.ZipFile(partial, "w") as archive:
            with _open_array(archive, "version", "<i8", ()) as member:
                member.write(VERSIONS["embeddings"].to_bytes(8, "little"))
            spool.write_texts(archive)
            cropping = None if spool.cropping is None else np.array(spool.cropping.model_dump_json())
            of_model = {"signature": signature, "teacher_signature": teacher_signature, "cropping": cropping}
            for key, array in {**of_model, **(extras or {})}.items():
                if array is not None:
                    with archive.open(f"{key}.npy", "w") as member:
                        np.save(member, array)
            spool.write_numbers(archive)
    return spool.count


class _Spool:
    """Keeps each array's rows in a temporary file, because an array's header needs its final shape."""

    def __init__(self, files: Mapping[str, IO[bytes]]) -> None:
        self.count = 0
        self.cropping: Cropping | None = None
        self._files = files
        self._longest_text: dict[str, int] = {}
        self._row_shapes: dict[str, tuple[int, ...]] = {}

    def add(self, batch: "Embeddings") -> None:
        """Append a batch's rows. Its texts take one line of JSON."""
        if not self.count:
            self.cropping = batch.cropping
        self.count += len(batch)
        for key, column in {"names": batch.names, "people": batch.people}.items():
            if column is None:
                continue
            texts = list(map(str, column))  # Identities may be numbers.
            self._files[key].write(json.dumps(texts).encode() + b"\n")
            longest = max(map(len, texts), default=0)
            self._longest_text[key] = max(longest, self._longest_text.get(key, 1))
        for key, values in batch.arrays().items():
            self._files[key].write(values.astype("<f4").tobytes())
            self._row_shapes[key] = values.shape[1:]

    def write_texts(self, archive: zipfile.ZipFile) -> None:
        """Copy the texts into the archive as arrays of Unicode strings."""
        for key, length in self._longest_text.items():
            dtype = f"<U{length}"
            self._files[key].seek(0)
            with _open_array(archive, key, dtype, (self.count,)) as member:
                for line in self._files[key]:
                    member.write(np.array(json.loads(line), dtype).tobytes())

    def write_numbers(self, archive: zipfile.ZipFile) -> None:
        """Copy the numbers into the archive as float32 arrays."""
        for key, row_shape in self._row_shapes.items():
            self._files[key].seek(0)
            with _open_array(archive, key, "<f4", (self.count, *row_shape)) as member:
                shutil.copyfileobj(self._files[key], member)


def _open_array(archive: zipfile.ZipFile, key: str, dtype: str, shape: tuple[int, ...]) -> IO[bytes]:
    """Start an `.npy` member of the archive. The caller writes its data and closes it."""
    member = archive.open(f"{key}.npy", "w", force_zip64=True)
    np.lib.format.write_array_header_1_0(member, {"descr": dtype, "fortran_order": False, "shape": shape})
    return member

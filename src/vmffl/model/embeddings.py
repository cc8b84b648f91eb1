"""Embeddings in memory and as `.npz` files."""

import json
import shutil
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np

from vmffl.errors import InputError
from vmffl.files import existing_file, replacing
from vmffl.model.tensor_file import VERSIONS, check_version

_ARRAYS = ("embeddings", "kappa", "norms")


@dataclass(frozen=True)
class Embeddings:
    """One row a face. `numpy.asarray` of this gives the (N, d) array."""

    names: Sequence[str]
    embeddings: np.ndarray
    kappa: np.ndarray | None = None
    norms: np.ndarray | None = None  # of the features before they were made unit length
    signature: np.ndarray | None = None  # the model's embedding of a fixed picture

    def __len__(self) -> int:
        return len(self.embeddings)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.embeddings, dtype) if copy else np.asarray(self.embeddings, dtype)

    def _arrays(self) -> dict[str, np.ndarray]:
        return {key: getattr(self, key) for key in _ARRAYS if getattr(self, key) is not None}

    def take(self, rows: np.ndarray) -> "Embeddings":
        if len(rows) == len(self) and (rows == np.arange(len(self))).all():
            return self
        return Embeddings(
            [self.names[row] for row in rows], **{k: v[rows] for k, v in self._arrays().items()}
        )

    @staticmethod
    def join(parts: Iterable["Embeddings"]) -> "Embeddings":
        parts = list(parts)
        arrays = {key: np.concatenate([getattr(part, key) for part in parts]) for key in parts[0]._arrays()}
        return Embeddings([name for part in parts for name in part.names], **arrays)

    def save(self, path: str | Path) -> None:
        write_embeddings(Path(path), [self], self.signature)

    @staticmethod
    def load(path: str | Path) -> "Embeddings":
        path = Path(path)
        arrays = _read_arrays(path)
        check_version(path, "embeddings", arrays["version"].tolist() if "version" in arrays else 1)
        for key in ("names", "embeddings"):
            if key not in arrays:
                raise InputError(f"{path}: has no '{key}' array")
        names, vectors = arrays["names"], arrays["embeddings"]
        if names.ndim != 1 or vectors.ndim != 2 or len(names) != len(vectors) or not vectors.size:
            raise InputError(
                f"{path}: expected N names and N × d embeddings, not {names.shape} and {vectors.shape}"
            )
        names = (np.char.decode(names, "utf-8", "replace") if names.dtype.kind == "S" else names).astype(str)
        numbers = {key: arrays[key] for key in _ARRAYS if key in arrays}
        for key, values in numbers.items():
            if values.dtype.kind not in "fiu" or (key != "embeddings" and values.shape != names.shape):
                raise InputError(f"{path}: '{key}' must hold numbers for each of {len(names)} names")
            rows = values.reshape(len(names), -1)
            low, high = rows.min(axis=1), rows.max(axis=1)
            wrong = ~(np.isfinite(low) & np.isfinite(high)) | ((low < 0) & (key != "embeddings"))
            if wrong.any():
                raise InputError(
                    f"{path}: '{key}' of {names[wrong.argmax()]} is NaN, infinite or out of range"
                )
        return Embeddings(names.tolist(), **numbers, signature=arrays.get("signature"))


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with existing_file(path).open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return {
                key: archive[key] for key in ("version", "names", "signature", *_ARRAYS) if key in archive
            }
    except InputError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "Object arrays" in str(error):
            raise InputError(
                f"{path}: holds Python objects; save names as np.array(names, dtype=str)"
            ) from None
        raise InputError(f"{path}: truncated, or not an .npz file") from None


def write_embeddings(path: Path, batches: Iterable[Embeddings], signature: np.ndarray | None = None) -> int:
    """Write any number of batches as one file, holding only one at a time. Returns the number of rows."""
    with replacing(path) as partial, ExitStack() as stack:
        spools = {key: stack.enter_context(TemporaryFile(dir=path.parent)) for key in ("names", *_ARRAYS)}
        count, longest, shapes = 0, 1, {}
        for batch in batches:
            count, longest = count + len(batch), max(longest, *map(len, batch.names))
            spools["names"].write(json.dumps(list(batch.names)).encode() + b"\n")
            for key, values in batch._arrays().items():
                spools[key].write(values.astype("<f4").tobytes())
                shapes[key] = values.shape[1:]
        if not count:
            raise InputError(f"{path} was not written: no picture could be used")
        for spool in spools.values():
            spool.seek(0)
        with zipfile.ZipFile(partial, "w") as archive:
            with _member(archive, "version", "<i8", ()) as member:
                member.write(VERSIONS["embeddings"].to_bytes(8, "little"))
            with _member(archive, "names", f"<U{longest}", (count,)) as member:
                for line in spools["names"]:
                    member.write(np.array(json.loads(line), f"<U{longest}").tobytes())
            if signature is not None:
                with _member(archive, "signature", "<f4", signature.shape) as member:
                    member.write(signature.astype("<f4").tobytes())
            for key, shape in shapes.items():
                with _member(archive, key, "<f4", (count, *shape)) as member:
                    shutil.copyfileobj(spools[key], member)
    return count


def _member(archive: zipfile.ZipFile, key: str, dtype: str, shape: tuple[int, ...]) -> IO[bytes]:
    member = archive.open(f"{key}.npy", "w", force_zip64=True)
    np.lib.format.write_array_header_1_0(member, {"descr": dtype, "fortran_order": False, "shape": shape})
    return member

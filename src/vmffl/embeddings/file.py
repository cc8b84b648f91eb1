"""Embeddings in memory and as `.npz` files."""

import json
import logging
import shutil
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np

from vmffl.errors import InputError
from vmffl.files import VERSIONS, check_version, existing_file, replacing
from vmffl.images.people import file_stem, people_of

logger = logging.getLogger(__name__)
_ARRAYS = ("embeddings", "kappa", "norms", "boxes")
_TEXTS = ("names", "people")
_SIGNATURE_TOLERANCE = 2e-3


@dataclass(frozen=True)
class Embeddings:
    """One row a face. `numpy.asarray` of this gives the (N, d) array."""

    names: Sequence[str]
    embeddings: np.ndarray
    kappa: np.ndarray | None = None
    norms: np.ndarray | None = None  # of the features before they were made unit length
    signature: np.ndarray | None = None  # the model's embedding of a fixed picture
    people: Sequence[str] | None = None  # whose each picture is; "" for one in no person's folder
    boxes: np.ndarray | None = (
        None  # left, top, right and bottom of each face, where a picture may have several
    )

    def __len__(self) -> int:
        return len(self.embeddings)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.embeddings, dtype) if copy else np.asarray(self.embeddings, dtype)

    def arrays(self) -> dict[str, np.ndarray]:
        return {key: getattr(self, key) for key in _ARRAYS if getattr(self, key) is not None}

    def _texts(self) -> dict[str, Sequence[str]]:
        return {key: getattr(self, key) for key in _TEXTS if getattr(self, key) is not None}

    def whose(self) -> Sequence[str]:
        """`people`, or else what the names say."""
        return people_of(self.names) if self.people is None else self.people

    def owners(self) -> list[str]:
        """Who each face is in a gallery, where a picture in no person's folder goes by its file's name."""
        return [person or file_stem(name) for name, person in zip(self.names, self.whose(), strict=True)]

    def is_comparable_with(self, other: "Embeddings") -> bool:
        """Whether one model made both, as far as they tell."""
        if self.embeddings.shape[1] != other.embeddings.shape[1]:
            return False
        if self.signature is None or other.signature is None:
            return True
        is_same_shape = self.signature.shape == other.signature.shape
        return is_same_shape and np.allclose(self.signature, other.signature, atol=_SIGNATURE_TOLERANCE)

    def take(self, rows: np.ndarray) -> "Embeddings":
        rows = np.flatnonzero(rows) if np.asarray(rows).dtype == bool else np.asarray(rows, int)
        if len(rows) == len(self) and (rows == np.arange(len(self))).all():
            return self
        taken: dict[str, Any] = {key: values[rows] for key, values in self.arrays().items()}
        taken |= {key: [texts[row] for row in rows.tolist()] for key, texts in self._texts().items()}
        return replace(self, **taken)

    @staticmethod
    def join(parts: Iterable["Embeddings"]) -> "Embeddings":
        """All their rows, with the κ and norms if every part has them."""
        parts = list(parts)
        signed = next((part for part in parts if part.signature is not None), parts[0])
        if not all(part.is_comparable_with(signed) for part in parts):
            raise InputError("these embeddings were made by different models, and cannot be joined")
        joined: dict[str, Any] = {
            key: np.concatenate([getattr(part, key) for part in parts])
            for key in _ARRAYS
            if all(getattr(part, key) is not None for part in parts)
        }
        if any(part.people is not None for part in parts):
            joined["people"] = [person for part in parts for person in part.whose()]
        return Embeddings(
            [name for part in parts for name in part.names], signature=signed.signature, **joined
        )

    def save(self, path: str | Path) -> None:
        write_embeddings(Path(path), [self], self.signature)

    @staticmethod
    def load(path: str | Path) -> "Embeddings":
        path = Path(path)
        arrays = read_arrays(path, ("version", "signature", *_TEXTS, *_ARRAYS))
        check_version(path, "embeddings", arrays["version"].tolist() if "version" in arrays else 1)
        for key in ("names", "embeddings"):
            if key not in arrays:
                raise InputError(f"{path}: has no '{key}' array")
        names, vectors = arrays["names"], arrays["embeddings"]
        if names.ndim != 1 or vectors.ndim != 2 or len(names) != len(vectors) or not vectors.size:
            raise InputError(
                f"{path}: expected N names and N × d embeddings, not {names.shape} and {vectors.shape}"
            )
        texts = {key: _as_text(arrays[key]) for key in _TEXTS if key in arrays}
        if "people" in arrays and arrays["people"].shape != names.shape:
            raise InputError(f"{path}: 'people' must name a person for each of {len(names)} names")
        numbers = {key: arrays[key] for key in _ARRAYS if key in arrays}
        for key, values in numbers.items():
            shape = {"embeddings": vectors.shape, "boxes": (len(names), 4)}.get(key, names.shape)
            if values.dtype.kind not in "fiu" or values.shape != shape:
                raise InputError(f"{path}: '{key}' must hold numbers for each of {len(names)} names")
            rows = values.reshape(len(names), -1)
            low, high = rows.min(axis=1), rows.max(axis=1)
            wrong = ~(np.isfinite(low) & np.isfinite(high)) | ((low < 0) & (key in ("kappa", "norms")))
            if wrong.any():
                raise InputError(
                    f"{path}: '{key}' of {texts['names'][wrong.argmax()]} is NaN, infinite or out of range"
                )
        return Embeddings(
            texts["names"], **numbers, signature=arrays.get("signature"), people=texts.get("people")
        )


def warn_of_zeros(names: Sequence[str], lengths: np.ndarray) -> None:
    if len(zeros := np.flatnonzero(lengths == 0)):
        examples = ", ".join(names[row] or f"row {row}" for row in zeros[:3])
        logger.warning(f"{len(zeros):,} embeddings are all zeros, and so match nothing: {examples}")


def _as_text(array: np.ndarray) -> list[str]:
    return (
        (np.char.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array).astype(str).tolist()
    )


def read_arrays(path: Path, keys: Iterable[str]) -> dict[str, np.ndarray]:
    try:
        with existing_file(path).open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return {key: archive[key] for key in keys if key in archive}
    except InputError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "Object arrays" in str(error):
            raise InputError(
                f"{path}: holds Python objects; save names as np.array(names, dtype=str)"
            ) from None
        raise InputError(f"{path}: truncated, or not an .npz file") from None


def write_embeddings(
    path: Path,
    batches: Iterable[Embeddings],
    signature: np.ndarray | None = None,
    extras: Mapping[str, np.ndarray] | None = None,
) -> int:
    """Write any number of batches as one file, holding only one at a time. Returns the number of rows."""
    with replacing(path) as partial, ExitStack() as stack:
        spools = {key: stack.enter_context(TemporaryFile(dir=path.parent)) for key in (*_TEXTS, *_ARRAYS)}
        count, shapes = 0, {}
        longest: dict[str, int] = {}
        for batch in batches:
            count += len(batch)
            for key, texts in batch._texts().items():
                spools[key].write(json.dumps(list(texts)).encode() + b"\n")
                longest[key] = max([longest.get(key, 1), *map(len, texts)])
            for key, values in batch.arrays().items():
                spools[key].write(values.astype("<f4").tobytes())
                shapes[key] = values.shape[1:]
        if not count:
            raise InputError(f"{path} was not written: no picture could be used")
        for spool in spools.values():
            spool.seek(0)
        with zipfile.ZipFile(partial, "w") as archive:
            with _member(archive, "version", "<i8", ()) as member:
                member.write(VERSIONS["embeddings"].to_bytes(8, "little"))
            for key, length in longest.items():
                with _member(archive, key, f"<U{length}", (count,)) as member:
                    for line in spools[key]:
                        member.write(np.array(json.loads(line), f"<U{length}").tobytes())
            for key, whole in {"signature": signature, **(extras or {})}.items():
                if whole is not None:
                    with archive.open(f"{key}.npy", "w") as member:
                        np.save(member, whole)
            for key, shape in shapes.items():
                with _member(archive, key, "<f4", (count, *shape)) as member:
                    shutil.copyfileobj(spools[key], member)
    return count


def _member(archive: zipfile.ZipFile, key: str, dtype: str, shape: tuple[int, ...]) -> IO[bytes]:
    member = archive.open(f"{key}.npy", "w", force_zip64=True)
    np.lib.format.write_array_header_1_0(member, {"descr": dtype, "fortran_order": False, "shape": shape})
    return member

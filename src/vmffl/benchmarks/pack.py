"""InsightFace `.bin` packs: a pickle of encoded 112×112 crops, and a label for each pair of them.

Unpickling can run arbitrary code, so the few NumPy names that a pack needs are replaced with safe stand-ins.
These can build only flat arrays of numbers.
"""

import os
import pickle
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from vmffl.align import Face, Status
from vmffl.benchmarks.description import Benchmark, Numbering, into_folds
from vmffl.benchmarks.location import Location
from vmffl.errors import InputError, setting
from vmffl.files.reading import existing_file

_FOLDS = 10
_NUMERIC_DTYPE = re.compile("[biuf][1248]")  # A kind, and a size in bytes.


class _Dtype:
    """Stands in for `numpy.dtype`."""

    def __init__(self, code: str | bytes, *_: object) -> None:
        self._code = os.fsdecode(code)
        self._byte_order = "="
        if not _NUMERIC_DTYPE.fullmatch(self._code):
            raise pickle.UnpicklingError(f"it contains an array of the non-numeric type {self._code}")

    def __setstate__(self, state: tuple[int, str | bytes, *tuple[object, ...]]) -> None:
        byte_order = state[1]
        self._byte_order = os.fsdecode(byte_order)

    def read(self, data: bytes) -> np.ndarray:
        """Return the bytes as a flat array of this type."""
        return np.frombuffer(data, self._byte_order + self._code)


class _Array:
    """Stands in for `numpy.ndarray`."""

    def __init__(self, *_: object) -> None:
        self.values = np.empty(0)

    def __setstate__(self, state: tuple[int, tuple[int, ...], _Dtype, bool, bytes]) -> None:
        _version, _shape, dtype, _is_fortran, data = state
        self.values = dtype.read(data)


def _scalar(dtype: _Dtype, data: bytes) -> np.generic:
    return dtype.read(data)[0]


def _from_buffer(data: bytes, dtype: _Dtype, *_: object) -> np.ndarray:
    return dtype.read(data)


def _encode(text: str, _encoding: str) -> bytes:
    """Stand in for `codecs.encode`, through which pickle's protocol 2 stores bytes."""
    return str.encode(text, "latin-1")


_STAND_INS: dict[tuple[str, str], Callable[..., object]] = {
    ("numpy", "ndarray"): _Array,
    ("numpy", "dtype"): _Dtype,
    ("numpy.core.multiarray", "_reconstruct"): _Array,
    ("numpy.core.multiarray", "scalar"): _scalar,
    ("numpy.core.numeric", "_frombuffer"): _from_buffer,
    ("_codecs", "encode"): _encode,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Callable[..., object]:
        """Return a name's stand-in, and refuse any other name."""
        key = module.replace("numpy._core", "numpy.core"), name  # NumPy 2 renamed this module.
        if key not in _STAND_INS:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not allowed in a pack")
        return _STAND_INS[key]


def _unwrapped(unpickled: Any) -> Any:
    return unpickled.values if isinstance(unpickled, _Array) else unpickled


def read(location: Location) -> Benchmark:
    """Read an InsightFace `.bin` pack, such as `agedb_30.bin`, which contains aligned crops and their pairs.

    Reading a pack runs no code from it. Each face is named by its position in the pack, counted from 0.

    Args:
        location: `protocol` is the `.bin` file. Without it, `root` is used as the file.

    Returns:
        A benchmark with ten folds of consecutive pairs, or one fold if there are fewer than 20 pairs.

    Raises:
        InputError: The file is missing, damaged or not a pack, or a fold lacks genuine or impostor pairs.
    """
    path = location.protocol or location.root
    if path is None:
        raise InputError(f"give the .bin file with {setting('protocol')}")
    images, same = _load(path)

    # A pack repeats an image for every pair that it is in, but an embeddings file has a row for each copy.
    positions = list(range(len(images))) if location.names else _first_positions(images)
    distinct: Numbering[int] = Numbering()
    pairs = distinct.pairs(zip(positions[::2], positions[1::2], same, strict=True))
    faces = [Face(str(position), images[position], aligned_as=Status.ALIGNED) for position in distinct]

    fold_count = _FOLDS if len(same) >= 2 * _FOLDS else 1
    fold_sizes = [len(block) for block in np.array_split(same, fold_count)]
    fold_numbers = np.repeat(np.arange(fold_count) + 1, fold_sizes)
    return Benchmark(path.name, faces, folds=into_folds(pairs, fold_numbers, path))


def _load(path: Path) -> tuple[list[bytes], list[bool]]:
    """Return the encoded images, two for each pair, and whether each pair is mated."""
    with existing_file(path).open("rb") as file:
        try:
            stored_images, stored_flags = _Unpickler(file, encoding="bytes").load()
            images = [memoryview(_unwrapped(image)).tobytes() for image in stored_images]
            same = [bool(_unwrapped(flag) > 0) for flag in _unwrapped(stored_flags)]
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise InputError(f"{path}: truncated, or not an InsightFace pack: {error}") from None
    if len(images) != 2 * len(same) or not same:
        raise InputError(
            f"{path}: has {len(images)} images for {len(same)} pairs. "
            "A pack needs at least one pair, and two images per pair."
        )
    return images, same


def _first_positions(images: list[bytes]) -> list[int]:
    """Return, for each image, the position of its first copy."""
    first: dict[bytes, int] = {}
    for position, image in enumerate(images):
        first.setdefault(image, position)
    return [first[image] for image in images]

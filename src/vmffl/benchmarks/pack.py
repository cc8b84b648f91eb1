"""InsightFace `.bin` packs: a pickle of encoded 112×112 crops and same-person flags."""

import os
import pickle
import re
from typing import Any

import numpy as np

from vmffl.align import Face, Status
from vmffl.benchmarks.description import Benchmark, Numbering, into_folds
from vmffl.benchmarks.location import Location
from vmffl.errors import InputError
from vmffl.files import existing_file

_FOLDS = 10


class _Dtype:
    """With `_Array`, stands in for NumPy's classes, so that a pack can build only arrays of numbers."""

    def __init__(self, code: str | bytes, *_: Any) -> None:
        self.code, self.order = os.fsdecode(code), "="
        if not re.fullmatch("[biuf][1248]", self.code):
            raise pickle.UnpicklingError(f"it holds an array of {self.code}, not of numbers")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = os.fsdecode(state[1])

    def read(self, data: bytes, *_: Any) -> np.ndarray:
        return np.frombuffer(data, self.order + self.code)


class _Array:
    def __init__(self, *_: Any) -> None:
        self.values = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.values = state[2].read(state[4])


def _plain(value: Any) -> Any:
    return value.values if isinstance(value, _Array) else value


_STAND_INS = {
    ("numpy", "ndarray"): _Array,
    ("numpy", "dtype"): _Dtype,
    ("numpy.core.multiarray", "_reconstruct"): _Array,
    ("numpy.core.multiarray", "scalar"): lambda dtype, data: dtype.read(data)[0],
    ("numpy.core.numeric", "_frombuffer"): lambda data, dtype, *_: dtype.read(data),
    ("_codecs", "encode"): lambda text, _: str.encode(text, "latin-1"),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = module.replace("numpy._core", "numpy.core"), name
        if key not in _STAND_INS:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which no pack needs")
        return _STAND_INS[key]


def read(location: Location) -> Benchmark:
    path = location.protocol or location.root
    if path is None:
        raise InputError("give the .bin file with --protocol")
    with existing_file(path).open("rb") as file:
        try:
            pictures, flags = _Unpickler(file, encoding="bytes").load()
            images = [memoryview(_plain(picture)).tobytes() for picture in pictures]
            same = [bool(_plain(flag) > 0) for flag in _plain(flags)]
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise InputError(f"{path}: truncated, or not an InsightFace pack: {error}") from None
    if len(images) != 2 * len(same) or not same:
        raise InputError(f"{path}: {len(images)} images cannot make {len(same)} pairs")

    # A pack repeats a picture for every pair that it is in. With embeddings, each place has its own row.
    keys: list[bytes | int] = list(range(len(images))) if location.names else list(images)
    distinct: Numbering[bytes | int] = Numbering()
    pairs = distinct.pairs(zip(keys[::2], keys[1::2], same, strict=True))
    places = dict(zip(reversed(keys), range(len(keys) - 1, -1, -1), strict=True))
    faces = [Face(str(places[key]), images[places[key]], aligned_as=Status.ALIGNED) for key in distinct]
    count = _FOLDS if len(same) >= 2 * _FOLDS else 1
    sizes = [len(block) for block in np.array_split(same, count)]
    return Benchmark(path.name, faces, folds=into_folds(pairs, np.repeat(np.arange(count) + 1, sizes), path))

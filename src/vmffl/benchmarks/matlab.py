"""Reading the MATLAB files in which some benchmarks give their lists."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from scipy.io import loadmat
from scipy.io.matlab import MatReadError

from vmffl.errors import InputError


@contextmanager
def matlab_variables(path: Path, description: str) -> Iterator[dict[str, np.ndarray]]:
    """Yield a file's variables. If any cannot be used, raise an `InputError` that names the file."""
    try:
        yield loadmat(path)
    except (ValueError, LookupError, TypeError, OSError, MatReadError, zlib.error) as error:
        raise InputError(f"{path}: truncated, or not {description} ({error!r})") from None

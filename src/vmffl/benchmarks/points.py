"""Reading the landmark files that come with some benchmarks."""

from pathlib import Path

import numpy as np

from vmffl.lists import fields, read_rows


def read_points(path: Path, expected: str) -> np.ndarray:
    """Return (N, 2) points from a file with x and y on each line. `expected` describes a line in errors."""

    def parse(line: str) -> np.ndarray:
        return np.array(fields(line), float).reshape(2)

    return np.array(list(read_rows(path, parse, expected)))

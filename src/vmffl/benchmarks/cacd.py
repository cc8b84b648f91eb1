"""CACD-VS (Chen et al., 2015). It has no list: the file names give the pairs, folds and labels."""

import numpy as np

from vmffl.align import Face
from vmffl.benchmarks.description import Benchmark, Pairs, into_folds
from vmffl.benchmarks.location import Location
from vmffl.errors import InputError

_PAIRS = 4000
_FOLD = 400  # The number of pairs in a fold. The first half of them are mated.


def read(location: Location) -> Benchmark:
    """Read CACD-VS: 4,000 cross-age pairs in ten folds.

    There is no list file. The image names, such as `CACD_VS/0000_0.jpg`, give the pairs, folds and labels.

    Args:
        location: `root` is the `CACD_VS` folder or its parent.

    Returns:
        A benchmark with ten folds of 400 pairs.

    Raises:
        InputError: `protocol` was given, `root` does not exist, or there is neither `root` nor an
            embeddings file.
    """
    if location.protocol is not None:
        raise InputError(
            f"{location.protocol} would not be used: CACD-VS has no list. Try the benchmark `pairs`"
        )
    number = np.arange(_PAIRS)
    faces = [Face(f"{pair:04d}_{side}.jpg") for pair in number for side in (0, 1)]
    pairs = Pairs(2 * number, 2 * number + 1, number % _FOLD < _FOLD // 2)
    folds = into_folds(pairs, number // _FOLD + 1, "CACD-VS")
    root = location.image_root(faces[0].name, "CACD_VS")
    return Benchmark("CACD-VS", faces, root, folds=folds, paper={"accuracy": 0.9920})

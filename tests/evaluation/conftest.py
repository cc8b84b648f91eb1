from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from helpers import made_up_faces, write

COUNTS = [2 + person % 4 for person in range(60)]


@pytest.fixture
def files():
    """Write two models' embeddings of 60 identities and a list of pairs, and return the better embeddings."""
    good = made_up_faces(COUNTS, 12, noise=0.6)
    poor = made_up_faces(COUNTS, 12, noise=1.1)
    good.save("good.npz")
    replace(poor, names=[f"wrapper/{name}" for name in poor.names]).take(np.arange(len(poor))[::-1]).save(
        "=poor_1.npz"
    )
    random = np.random.default_rng(0)
    pairs = combinations(good.names, 2)
    kept = [(a, b, int(Path(a).parent == Path(b).parent)) for a, b in pairs]
    write(
        "pairs.csv",
        [
            f"{a},{b},{same},{n % 3 + 1}"
            for n, (a, b, same) in enumerate(kept)
            if same or random.random() < 0.012
        ],
    )
    return good

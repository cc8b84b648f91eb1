"""Synthetic crops for the scripts that check vmffl without real faces."""

from pathlib import Path

import numpy as np
from PIL import Image


def write_crops(folder: Path, identities: int, each: int) -> Path:
    """Write grey 112×96 crops, with a smooth pattern for each identity, and return their folder."""
    random = np.random.default_rng(0)
    for identity, coarse in enumerate(random.random((identities, 7, 6))):
        (folder / str(identity)).mkdir(parents=True, exist_ok=True)
        for number in range(each):
            image = Image.fromarray((200 * coarse + 50 * random.random((7, 6))).astype(np.uint8))
            image.resize((96, 112)).save(folder / f"{identity}/{number}.png")
    return folder

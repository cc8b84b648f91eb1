"""Calibrating a trained confidence head on people whom its backbone never saw."""

import numpy as np
import torch

from vmffl.data.crops import Crops
from vmffl.data.degrade import KINDS, degrade
from vmffl.model import Embeddings, FaceModel
from vmffl.model.encoder import PIXEL_MEAN, PIXEL_SCALE, to_input

_BATCH = 64
_LEAST_SEVERITY = 0.2


def embed_degraded(
    model: FaceModel, crops: Crops, indices: np.ndarray, seed: int
) -> tuple[Embeddings, np.ndarray, np.ndarray]:
    """Embed with about half of the crops degraded. Also returns each one's kind and severity, 0 if clean."""
    draws = torch.from_numpy(np.random.default_rng(seed).random((len(indices), 6), np.float32))
    kinds = (draws[:, 0] * len(KINDS)).floor()
    severity = (_LEAST_SEVERITY + (1 - _LEAST_SEVERITY) * draws[:, 1]) * (draws[:, 2] < 0.5)
    parts = []
    for start in range(0, len(indices), _BATCH):
        rows = slice(start, start + _BATCH)
        images = degrade(
            to_input(torch.from_numpy(crops.take(indices[rows]))),
            kinds[rows],
            severity[rows],
            draws[rows, 3:],
        )
        pixels = (images * PIXEL_SCALE + PIXEL_MEAN).round().byte().permute(0, 2, 3, 1)
        parts.append(model.embed_crops(pixels.contiguous().numpy()))
    return Embeddings.join(parts), kinds.numpy(), severity.numpy()


def calibrate(model, data):
    pass

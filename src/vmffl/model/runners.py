"""What turns crops into embeddings: a torch encoder here, an ONNX session in `onnx_runner.py`."""

import hashlib
from typing import Protocol

import numpy as np
import torch

from vmffl.align import CropSettings
from vmffl.devices import evaluating, exact_inference
from vmffl.model.encoder import Encoder
from vmffl.model.preprocessing import to_input


def trial_pixels(count: int, crop: CropSettings) -> np.ndarray:
    """Noise that never changes: stored embeddings depend on it, and RandomState's stream is frozen."""
    return np.random.RandomState(0).randint(256, size=(count, *crop.shape), dtype=np.uint8)


class Runner(Protocol):
    def __call__(self, pixels: np.ndarray) -> list[np.ndarray]:
        """Unit embeddings, norms and, if there is a head, κ, from (N, H, W, C) uint8 crops."""

    def fingerprint(self) -> str:
        """Changes whenever the results could."""


class TorchRunner:
    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder

    def __call__(self, pixels: np.ndarray) -> list[np.ndarray]:
        device = self.encoder.normalise.scale.device
        images = to_input(torch.from_numpy(pixels).to(device))
        with exact_inference(device.type), evaluating(self.encoder):
            return [output.cpu().numpy() for output in self.encoder(images)]

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for tensor in self.encoder.state_dict().values():
            digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy())
        # A plugin's code may change while its weights do not; its answer to a fixed picture covers that.
        digest.update(self(trial_pixels(1, self.encoder.crop))[0].tobytes())
        return digest.hexdigest()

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
    """One whose `is_fixed` is true gives the same results for as long as it stays so."""

    def __call__(self, pixels: np.ndarray) -> list[np.ndarray]:
        """Unit embeddings, norms and, if there is a head, κ, from (N, H, W, C) uint8 crops."""

    def fingerprint(self) -> str:
        """Changes whenever the results could."""


class TorchRunner:
    def __init__(self, encoder: Encoder, is_fixed: bool = False) -> None:
        self._encoder, self.is_fixed = encoder, is_fixed

    @property
    def encoder(self) -> Encoder:
        self.is_fixed = False  # whoever has it may change its weights
        return self._encoder

    def __call__(self, pixels: np.ndarray) -> list[np.ndarray]:
        device = self._encoder.device
        images = to_input(torch.from_numpy(pixels).to(device))
        with exact_inference(device.type), evaluating(self._encoder):
            return [output.cpu().numpy() for output in self._encoder(images)]

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for tensor in self._encoder.state_dict().values():
            digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy())
        # A plugin's code may change while its weights do not; its answer to a fixed picture covers that.
        digest.update(self(trial_pixels(1, self._encoder.crop))[0].tobytes())
        return digest.hexdigest()

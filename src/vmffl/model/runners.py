"""What turns crops into embeddings: a torch encoder here, an ONNX session in `onnx_runner.py`."""

import hashlib
from functools import lru_cache
from pathlib import Path
from threading import get_ident
from typing import Any, Protocol

import cv2
import numpy as np
import torch

from vmffl.align import CropSettings
from vmffl.devices import evaluating, exact_inference
from vmffl.model.encoder import Encoder, merge_mirror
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

    def __call__(self, pixels: np.ndarray, dtype: torch.dtype = torch.float32) -> list[np.ndarray]:
        device = self._encoder.device
        images = to_input(torch.from_numpy(pixels).to(device))
        lowered = torch.autocast(device.type, dtype, dtype != torch.float32, cache_enabled=False)
        with exact_inference(device.type), evaluating(self._encoder), lowered:
            return [output.float().cpu().numpy() for output in self._encoder(images)]

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for tensor in self._encoder.state_dict().values():
            digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy())
        # A plugin's code may change while its weights do not; its answer to a fixed picture covers that.
        digest.update(self(trial_pixels(1, self._encoder.crop))[0].tobytes())
        return digest.hexdigest()


class OpenCvRunner(TorchRunner):
    """Runs the ONNX graph that an encoder was imported from, for as long as that is unchanged.

    On a CPU, OpenCV is as fast on one picture as torch is in batches. The graph takes raw pixels, unmirrored.
    """

    def __init__(self, encoder: Encoder, graph: Path) -> None:
        super().__init__(encoder, is_fixed=True)
        self._graph = str(graph)

    def __call__(self, pixels: np.ndarray, dtype: torch.dtype = torch.float32) -> list[np.ndarray]:
        if not self.is_fixed or dtype != torch.float32:
            return super().__call__(pixels, dtype)
        network, features = _opencv_network(self._graph, get_ident()), []
        for picture in pixels:
            network.setInput(np.ascontiguousarray(picture.transpose(2, 0, 1)[None], np.float32))
            features.append(network.forward().copy())
        return [output.numpy() for output in merge_mirror(torch.from_numpy(np.concatenate(features)), "none")]


@lru_cache(8)
def _opencv_network(path: str, thread: int) -> Any:
    return cv2.dnn.readNetFromONNX(path)

"""What turns crops into embeddings: torch or OpenCV here, and onnxruntime in `onnx_runner.py`."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import cv2
import numpy as np
import torch

from vmffl.align import CropSettings
from vmffl.align.opencv import OPENCV_THREAD_LIMIT
from vmffl.devices.inference import evaluating, exact_inference
from vmffl.model.encoder import Encoder, merge_flipped
from vmffl.model.preprocessing import to_input


def noise_pixels(count: int, crop: CropSettings) -> np.ndarray:
    """Return crops of fixed noise. Stored signatures depend on these values, so keep RandomState."""
    return np.random.RandomState(0).randint(256, size=(count, *crop.shape), dtype=np.uint8)


class Encoded(NamedTuple):
    """A network's results for N crops."""

    embeddings: np.ndarray  # (N, dim), of unit length
    norms: np.ndarray  # (N,), the features' lengths
    kappa: np.ndarray | None = None  # (N,), if the network has a κ head

    @classmethod
    def join(cls, parts: "list[Encoded]") -> "Encoded":
        """Return the rows of all parts in order."""
        columns = zip(*parts, strict=True)
        return cls(*(np.concatenate(column) for column in columns if column[0] is not None))


class Runner(Protocol):
    """Runs one network.

    While `is_fixed` is true, nobody else can change the weights. Results may then be cached, and a faster
    copy of the network may run in its place. Only `TorchRunner.hand_over` ends that state.
    """

    @property
    def is_fixed(self) -> bool:
        """Whether the same crops will always give the same results."""

    def __call__(self, pixels: np.ndarray, dtype: torch.dtype = torch.float32) -> Encoded:
        """Embed (N, height, width, channels) uint8 crops, computing in `dtype`."""

    def fingerprint(self) -> str:
        """Return text that changes whenever the results could."""


class TorchRunner:
    """Runs an encoder. Pass `is_fixed=True` only if no other reference to the encoder is kept."""

    def __init__(self, encoder: Encoder, is_fixed: bool = False) -> None:
        self.read_only_encoder = encoder  # Whoever may change it calls `hand_over`.
        self.is_fixed = is_fixed

    def hand_over(self) -> Encoder:
        """Return the encoder to a caller who may change its weights, now or at any later time."""
        self.is_fixed = False
        return self.read_only_encoder

    def __call__(self, pixels: np.ndarray, dtype: torch.dtype = torch.float32) -> Encoded:
        device = self.read_only_encoder.device
        images = to_input(torch.from_numpy(pixels).to(device))
        autocast = torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)
        with exact_inference(device.type), evaluating(self.read_only_encoder), autocast:
            outputs = self.read_only_encoder(images)
        return Encoded(*(output.float().cpu().numpy() for output in outputs))

    def fingerprint(self) -> str:
        """Return a hash of the weights and of one image's embedding, norm and κ."""
        digest = hashlib.sha256()
        for tensor in self.read_only_encoder.state_dict().values():
            digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy())
        # A plugin's code may change while its weights do not. Its result for a fixed image shows that.
        for output in self(noise_pixels(1, self.read_only_encoder.crop)):
            if output is not None:
                digest.update(output.tobytes())
        return digest.hexdigest()


class OpenCvRunner(TorchRunner):
    """Runs the ONNX graph that an encoder was imported from, until the encoder is handed over.

    On a CPU, OpenCV is as fast on one image as torch is on a batch. The graph takes RGB from 0 to 255, and
    uses no horizontal flip.
    """

    def __init__(self, encoder: Encoder, graph: bytes) -> None:
        super().__init__(encoder, is_fixed=True)
        self._graph = graph
        self._idle_networks: list[cv2.dnn.Net] = []

    def __getstate__(self) -> dict[str, object]:
        """An OpenCV network cannot be pickled, so a copy of this runner builds its own."""
        return vars(self) | {"_idle_networks": []}

    def __call__(self, pixels: np.ndarray, dtype: torch.dtype = torch.float32) -> Encoded:
        if not self.is_fixed or dtype != torch.float32:
            return super().__call__(pixels, dtype)
        features = []
        with OPENCV_THREAD_LIMIT, self._borrowed_network() as network:
            for crop in pixels:
                channels_first = crop.transpose(2, 0, 1)
                network.setInput(np.ascontiguousarray(channels_first[None], np.float32))
                features.append(network.forward().copy())
        embeddings, norms = merge_flipped(torch.from_numpy(np.concatenate(features)), "none")
        return Encoded(embeddings.numpy(), norms.numpy())

    @contextmanager
    def _borrowed_network(self) -> Iterator[cv2.dnn.Net]:
        """An OpenCV network holds its input, so calls that overlap need one each."""
        try:
            network = self._idle_networks.pop()
        except IndexError:
            network = cv2.dnn.readNetFromONNX(np.frombuffer(self._graph, np.uint8))
        yield network
        self._idle_networks.append(network)

"""A model's network: its weights, and the two runners that turn crops into embeddings with them."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vmffl.align import CropSettings
from vmffl.devices.inference import evaluating, exact_inference
from vmffl.devices.threads import Restartable
from vmffl.model.card import ModelCard, Weights
from vmffl.model.encoder import Encoder, merge_flipped
from vmffl.model.interchange.onnx_card import own_card
from vmffl.model.interchange.onnx_graph import open_session, read_graph
from vmffl.model.interchange.onnx_ports import Ports, find_ports
from vmffl.model.interchange.onnx_rewrites import speed_up_for_cpu
from vmffl.model.preprocessing import Preprocessing, normalised, to_input

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

_CPU_BATCH_SIZE = 8  # A larger batch does not fit in a CPU's cache.
_ACCELERATOR_BATCH_SIZE = 256
_BATCHES_IN_A_BLOCK = 16


class Encoded(NamedTuple):
    """A network's results for N crops."""

    embeddings: np.ndarray  # (N, dim), of unit length
    norms: np.ndarray  # (N,), the features' lengths
    kappa: np.ndarray | None = None  # (N,), if the network has a κ head


def noise_pixels(count: int, crop: CropSettings) -> np.ndarray:
    """Return crops of fixed noise. Stored signatures depend on these values, so keep RandomState."""
    return np.random.RandomState(0).randint(256, size=(count, *crop.shape), dtype=np.uint8)


def run_in_torch(encoder: Encoder, pixels: np.ndarray, dtype: torch.dtype = torch.float32) -> Encoded:
    """Embed (N, height, width, channels) uint8 crops, computing in `dtype`."""
    device = encoder.device
    images = to_input(torch.from_numpy(pixels).to(device))
    autocast = torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)
    with exact_inference(device), evaluating(encoder), autocast:
        outputs = encoder(images)
    return Encoded(*(output.float().cpu().numpy() for output in outputs))


@dataclass(frozen=True)
class OnnxRunner:
    """Runs an ONNX graph in onnxruntime.

    Attributes:
        sessions: The graph, opened on its device.
        checksum: A hash of the graph and its weights.
        preprocessing: The input that the graph takes.
        ports: The input and the output of another project's graph, or None for one that vmffl exported.
    """

    sessions: Restartable["InferenceSession"]
    checksum: str
    preprocessing: Preprocessing
    ports: Ports | None

    def __call__(self, pixels: np.ndarray) -> Encoded:
        """Embed (N, height, width, channels) uint8 crops, in the file's own precision."""
        mirror = self.preprocessing.mirror
        if mirror != "none":
            pixels = np.concatenate([pixels, pixels[:, :, ::-1]])
        images = normalised(pixels, self.preprocessing)
        if self.ports is None:
            return Encoded(*self.sessions.get().run(None, {"images": images}))
        features = self.ports.features(self.sessions.get(), images)
        embeddings, norms = merge_flipped(torch.from_numpy(features), mirror)
        return Encoded(embeddings.numpy(), norms.numpy())


def open_onnx(
    path: Path, device: torch.device, preprocessing: Preprocessing | None
) -> tuple[OnnxRunner, ModelCard | None]:
    """Return an ONNX file's runner, and its model card if vmffl exported it.

    Another project's file has no card, and needs `preprocessing`.
    """
    model = read_graph(path)
    card = own_card(path, model)
    if device.type == "cpu":
        speed_up_for_cpu(model)
    graph = model.SerializeToString()
    sessions = Restartable(partial(open_session, path, graph, device))
    session = sessions.get()
    checksum = hashlib.sha256(graph).hexdigest()
    if card is not None:  # vmffl's own graphs flip and normalise the images themselves.
        graph_input = Preprocessing(crop=card.model.crop, mirror="none")
        return OnnxRunner(sessions, checksum, graph_input, ports=None), card
    ports = find_ports(path, model, session, preprocessing)
    assert preprocessing is not None  # Otherwise `find_ports` has asked for it.
    return OnnxRunner(sessions, checksum, preprocessing, ports), None


class Network:
    """An encoder in torch, a graph in onnxruntime, or both if the encoder was converted from the graph.

    Args:
        encoder: The network as a torch module.
        device: Where the model was put.
        graph: The network as an ONNX file. It runs for as long as the encoder has the same weights.
        is_from_file: Whether the weights were just read from a file, so that nobody else holds them.

    Attributes:
        loaded_weights: The weights as they were read from the file, or None if there was no file.
        loaded_signature: The signature of those weights, once it has been computed.
        block_size: The number of images in one block, when work is divided between processes or stored.
    """

    def __init__(
        self,
        encoder: Encoder | None,
        device: torch.device,
        graph: OnnxRunner | None = None,
        is_from_file: bool = False,
    ) -> None:
        self.encoder = encoder
        self.device = device
        self.graph = graph
        self.dtype = torch.float32
        self.batch_size = _CPU_BATCH_SIZE if device.type == "cpu" else _ACCELERATOR_BATCH_SIZE
        self.block_size = _BATCHES_IN_A_BLOCK * self.batch_size
        self.loaded_signature: np.ndarray | None = None
        self._has_other_holders = not is_from_file
        self._last_hashed: tuple[Tensor, Weights] | None = None
        self.loaded_weights: Weights | None = None
        if is_from_file and encoder is not None:
            self.loaded_weights = _hashes(_tensors(encoder))
        elif graph is not None:
            self.loaded_weights = {"graph": graph.checksum}

    def share_encoder(self) -> None:
        """Note that somebody else holds the encoder, and so may change its weights at any later time."""
        self._has_other_holders = True

    def weights(self) -> Weights:
        """Return a hash of each of the weight tensors, as they are now."""
        if self.encoder is None or not self._has_other_holders:
            assert self.loaded_weights is not None
            return self.loaded_weights
        # Torch's version counters miss a change through `.data` or NumPy, so the values must be read. Hashing
        # them takes longer than embedding a face, so it is repeated only when their projection has changed.
        tensors = _tensors(self.encoder)
        with exact_inference(self.encoder.device):
            projection = _projection(tensors.values())
        last = self._last_hashed
        if last is None or not torch.equal(last[0], projection):
            last = self._last_hashed = projection, _hashes(tensors)
        return last[1]


def _tensors(encoder: Encoder) -> dict[str, Tensor]:
    return {name: value for name, value in encoder.state_dict().items() if isinstance(value, Tensor)}


def _hashes(tensors: dict[str, Tensor]) -> Weights:
    """The hashes depend on neither the device nor the memory format."""
    hashes = {}
    for name, tensor in tensors.items():
        in_order = tensor.cpu().flatten().contiguous()
        hashes[name] = hashlib.sha256(in_order.view(torch.uint8).numpy().data).hexdigest()
    return hashes


def _projection(tensors: Iterable[Tensor]) -> Tensor:
    """Reduce each row of each tensor to one number, by a fixed weighted sum on the tensor's own device."""
    sums = [torch.zeros(0, device="cpu")]
    for tensor in tensors:
        if tensor.ndim == 4 and not tensor.is_contiguous():  # In this order, channels-last needs no copy.
            tensor = tensor.permute(0, 2, 3, 1)
        values = tensor.float()
        if tensor.ndim > 1:
            rows = values.flatten(1)
            values = rows @ _factors(rows.shape[1], rows.device)
        sums.append(values.flatten().cpu())
    return torch.cat(sums)


@cache
def _factors(count: int, device: torch.device) -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).uniform(0.5, 1.5, count).astype(np.float32)).to(device)

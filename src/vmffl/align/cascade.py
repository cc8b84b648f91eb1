"""MTCNN's three networks, run directly from facenet-pytorch's weight files.

The package itself is not imported, because that takes a second.
"""

from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_CACHED_NUMBERS = 1 << 20  # 4 MB of float32.


class _Architecture(NamedTuple):
    pools: tuple[int | None, ...]  # The size of the max pool after each convolution, if it has one.
    has_dense_layer: bool
    regressions: tuple[str, ...]  # The output layers for box offsets and, in O-Net, landmarks.
    classifier: str  # The output layer for "no face" and "face".


_ARCHITECTURES = {
    "pnet": _Architecture((2, None, None), False, ("conv4_2",), "conv4_1"),
    "rnet": _Architecture((3, 3, None), True, ("dense5_2",), "dense5_1"),
    "onet": _Architecture((3, 3, 2, None), True, ("dense6_2", "dense6_3"), "dense6_1"),
}


class Stage:
    """One network of the cascade: "pnet", "rnet" or "onet"."""

    def __init__(self, name: str, device: torch.device) -> None:
        self._weights = _load_weights(name, device)
        self._architecture = _ARCHITECTURES[name]

    def __call__(self, values: Tensor) -> list[Tensor]:
        """Return the box offsets, any landmarks, and the probabilities of "no face" and "face"."""
        architecture = self._architecture
        for number, pool in enumerate(architecture.pools, 1):
            values = self._layer(f"conv{number}", values)
            if pool is None:
                values = self._activation(number, values)
            else:
                values = self._activate_and_pool(number, values, pool)
        if architecture.has_dense_layer:
            number = len(architecture.pools) + 1
            values = values.permute(0, 3, 2, 1).flatten(1)
            values = self._activation(number, self._layer(f"dense{number}", values))
        regressions = [self._layer(name, values) for name in architecture.regressions]
        probabilities = self._layer(architecture.classifier, values).softmax(1)
        return [*regressions, probabilities]

    def _layer(self, name: str, inputs: Tensor) -> Tensor:
        weight = self._weights[f"{name}.weight"]
        bias = self._weights[f"{name}.bias"]
        if weight.dim() == 4:
            return F.conv2d(inputs, weight, bias)
        return F.linear(inputs, weight, bias)

    def _activate_and_pool(self, number: int, maps: Tensor, pool: int) -> Tensor:
        """On a CPU, take a few images at a time, so that the activations stay in its cache."""
        images_at_a_time = max(_CACHED_NUMBERS // maps[0].numel(), 1) if maps.is_cpu else len(maps)
        pooled = [
            F.max_pool2d(self._activation(number, part), pool, stride=2, ceil_mode=True)
            for part in maps.split(images_at_a_time)
        ]
        return torch.cat(pooled)

    def _activation(self, number: int, inputs: Tensor) -> Tensor:
        return F.prelu(inputs, self._weights[f"prelu{number}.weight"])


def _load_weights(name: str, device: torch.device) -> dict[str, Tensor]:
    package = find_spec("facenet_pytorch")
    assert package is not None and package.origin is not None
    path = Path(package.origin).parent / f"data/{name}.pt"
    weights = {}
    for key, tensor in torch.load(path, device, weights_only=True).items():
        if tensor.dim() == 4:
            weights[key] = tensor.to(memory_format=torch.channels_last)
        else:
            # The files hold transposed matrices, whose products would round differently.
            weights[key] = tensor.contiguous()
    return weights

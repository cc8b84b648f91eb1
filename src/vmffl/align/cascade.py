"""MTCNN's three networks, run from facenet-pytorch's weight files: importing that package takes a second."""

from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

# The max pool after each convolution (0: none), then the names of the output layers, with the scores last.
_NETWORKS = {
    "pnet": ((2, 0, 0), ("conv4_2", "conv4_1")),
    "rnet": ((3, 3, 0), ("dense5_2", "dense5_1")),
    "onet": ((3, 3, 2, 0), ("dense6_2", "dense6_3", "dense6_1")),
}


class Stage:
    def __init__(self, name: str, device: torch.device) -> None:
        package = find_spec("facenet_pytorch")
        assert package is not None and package.origin is not None
        weights = torch.load(Path(package.origin).parent / f"data/{name}.pt", device, weights_only=True)
        self._weights = {  # the files hold transposed matrices, whose products round differently
            key: t.to(memory_format=torch.channels_last) if t.dim() == 4 else t.contiguous()
            for key, t in weights.items()
        }
        self._pools, self._outputs = _NETWORKS[name]

    def _layer(self, name: str, inputs: Tensor) -> Tensor:
        function = F.conv2d if name.startswith("conv") else F.linear
        return function(inputs, self._weights[f"{name}.weight"], self._weights[f"{name}.bias"])

    def __call__(self, values: Tensor) -> list[Tensor]:
        for number, pool in enumerate(self._pools, 1):
            values = F.prelu(self._layer(f"conv{number}", values), self._weights[f"prelu{number}.weight"])
            values = F.max_pool2d(values, pool, 2, ceil_mode=True) if pool else values
        if self._outputs[0].startswith("dense"):
            values = self._layer(f"dense{number + 1}", values.permute(0, 3, 2, 1).flatten(1))
            values = F.prelu(values, self._weights[f"prelu{number + 1}.weight"])
        *others, scores = (self._layer(name, values) for name in self._outputs)
        return [*others, scores.softmax(1)]

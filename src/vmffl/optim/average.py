"""An exponential moving average of a network's weights and statistics."""

import copy
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from vmffl.devices.torch_internals import lerp_each
from vmffl.optim.finite import is_finite

Network = TypeVar("Network", bound=nn.Module)


class WeightAverage(Generic[Network]):
    """A copy of a network, in `network`, whose tensors follow the original's.

    It works like `swa_utils.AveragedModel`, which would round integer buffers, such as index tables, down.
    Those are copied. So are tensors that start with infinities, such as attention masks, whose average
    would be NaN.
    """

    def __init__(self, network: Network, decay: float) -> None:
        self._followed = network
        self._decay = decay
        self.network = copy.deepcopy(network).requires_grad_(False).eval()
        self._is_averaged = [
            tensor.is_floating_point() and is_finite(tensor) for tensor in _tensors_of(self.network)
        ]

    @torch.no_grad()
    def update(self, is_first: bool) -> None:
        """Move the average towards the followed network. The first update copies that network."""
        averages = []
        currents = []
        tensors = zip(_tensors_of(self.network), _tensors_of(self._followed), self._is_averaged, strict=True)
        for average, current, is_averaged in tensors:
            if is_first or not is_averaged:
                average.copy_(current)
            else:
                averages.append(average)
                currents.append(current)
        if averages:
            lerp_each(averages, currents, 1 - self._decay)


def _tensors_of(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]

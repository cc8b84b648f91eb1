"""An exponential moving average of a network's weights and statistics."""

import copy
from typing import Generic, TypeVar

import torch
from torch import nn

Network = TypeVar("Network", bound=nn.Module)


class WeightAverage(Generic[Network]):
    """As `swa_utils.AveragedModel`, which would round whole-number buffers, such as index tables, down."""

    def __init__(self, network: Network, decay: float) -> None:
        self._followed, self._decay = network, decay
        self.network = copy.deepcopy(network).requires_grad_(False).eval()

    @torch.no_grad()
    def update(self, is_first: bool) -> None:
        averages, currents = [], []
        own, followed = (
            [*module.parameters(), *module.buffers()] for module in (self.network, self._followed)
        )
        for average, current in zip(own, followed, strict=True):
            if is_first or not average.is_floating_point():
                average.copy_(current)
            else:
                averages.append(average)
                currents.append(current)
        if averages:
            torch._foreach_lerp_(averages, currents, 1 - self._decay)

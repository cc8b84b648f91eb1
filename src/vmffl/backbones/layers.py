"""The options and layers that the Caffe-style networks share."""

import math
from typing import Literal

from torch import nn

from vmffl.backbones.prelu import PReLU

Activation = Literal["prelu", "relu"]
BatchNorm = Literal["none", "feature", "all"]


def activated(convolution: nn.Conv2d, activation: Activation, batch_norm: BatchNorm) -> list[nn.Module]:
    channels = convolution.out_channels
    norm = [nn.BatchNorm2d(channels)] if batch_norm == "all" else []
    return [convolution, *norm, PReLU(channels) if activation == "prelu" else nn.ReLU(inplace=True)]


def shrink(factor: int) -> nn.Module:
    return nn.AvgPool2d(factor) if factor > 1 else nn.Identity()


def caffe_init(layer: nn.Conv2d | nn.Linear, deviation: float | None = None) -> None:
    """Normal weights of this deviation, or else Caffe's "xavier", which is not torch's."""
    if deviation is None:
        bound = math.sqrt(3 / layer.weight[0].numel())
        nn.init.uniform_(layer.weight, -bound, bound)
    else:
        nn.init.normal_(layer.weight, std=deviation)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)

"""The options and layers that the built-in networks share."""

import math
from typing import Annotated, Literal

from pydantic import Field
from torch import nn

from vmffl.backbones.prelu import PReLU

Activation = Literal["prelu", "relu"]
BatchNorm = Literal["none", "feature", "all"]
Dim = Annotated[int, Field(ge=2, le=4096)]
Width = Annotated[int, Field(ge=1, le=4096)]
Downsample = Annotated[int, Field(ge=1, le=8)]
Dropout = Annotated[float, Field(ge=0, lt=1)]
Blocks = Annotated[tuple[Annotated[int, Field(ge=0, le=200)], ...], Field(min_length=1, max_length=6)]
SomeBlocks = Annotated[tuple[Annotated[int, Field(ge=1, le=200)], ...], Field(min_length=1, max_length=6)]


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

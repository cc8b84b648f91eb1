"""Res-27: Fig. 4 of Hasnat et al. (2017), based on the center-loss network of Wen et al. (2016)."""

import math
from typing import Annotated, Literal

from pydantic import Field
from torch import Tensor, nn

from vmffl.backbones.base import Backbone
from vmffl.backbones.layers import (
    Activation,
    BatchNorm,
    Blocks,
    Dim,
    Downsample,
    Dropout,
    Width,
    activated,
    caffe_init,
    shrink,
)

Padding = Literal["same", "caffe"]
_BLOCK_WEIGHT_STD = 0.01  # For the initial weights of the convolutions inside residual blocks.


class _Residual(nn.Sequential):
    def forward(self, inputs: Tensor) -> Tensor:
        """Add the input to the output of the layers."""
        return inputs + super().forward(inputs)


class Res27(Backbone):
    """Res-27, the residual network of Hasnat et al. (2017).

    With the defaults, it has 27 convolutions and 33,309,664 parameters.

    Args:
        input_shape: The shape of one input image, as (channels, height, width). In a training run, vmffl
            supplies it from `model.crop`.
        dim: The feature dimension.
        width: The number of channels of the first convolution. Each stage doubles the number of channels.
        blocks: The number of residual blocks in each stage. The length of the list is the number of stages,
            and each stage halves the height and width of the feature map.
        activation: The activation function. `prelu` learns a slope for the negative values of each channel,
            and `relu` sets them to zero.
        padding: `same` pads every convolution. `caffe` follows the center-loss network of Wen et al. (2016),
            in which the convolutions outside the residual blocks have no padding, and those inside have no
            bias.
        batch_norm: Where batch normalisation is used. `none` is the network of the paper, whose training can
            stall at the start. `feature` normalises the output feature, which prevents that, and `all` also
            normalises the output of every convolution.
        downsample: The factor by which average pooling reduces the height and width of the input, before the
            first convolution.
        strided: The number of initial stages that halve the feature map with a strided convolution, which is
            faster than the max pooling that the other stages use.
        dropout: The dropout probability on the last feature map.
        affine_feature: Give the feature's batch norm a learned scale and shift. A student needs them in
            distillation, because a teacher's embeddings do not have zero mean. It has no effect if
            `batch_norm` is `none`.

    Raises:
        ValueError: The input is too small for the number of stages.

    Example:
        >>> import torch
        >>> from vmffl.backbones import Res27
        >>> network = Res27(dim=128, width=8, blocks=(0, 1, 1), batch_norm="all")
        >>> network(torch.randn(2, 1, 112, 96)).shape
        torch.Size([2, 128])
    """

    def __init__(
        self,
        input_shape: tuple[int, int, int] = (1, 112, 96),
        dim: Dim = 512,
        width: Width = 32,
        blocks: Blocks = (1, 2, 5, 3),
        activation: Activation = "prelu",
        padding: Padding = "same",
        batch_norm: BatchNorm = "none",
        downsample: Downsample = 1,
        strided: Annotated[int, Field(ge=0, le=10**12)] = 0,
        dropout: Dropout = 0.0,
        affine_feature: bool = False,
    ) -> None:
        def convolution(inputs: int, outputs: int, in_block: bool, stride: int = 1) -> list[nn.Module]:
            if padding == "caffe":
                is_padded = in_block
                has_bias = batch_norm != "all" and not in_block
            else:
                is_padded = True
                has_bias = batch_norm != "all"
            layer = nn.Conv2d(inputs, outputs, 3, stride, padding=1 if is_padded else 0, bias=has_bias)
            caffe_init(layer, std=_BLOCK_WEIGHT_STD if in_block else None)
            return activated(layer, activation, batch_norm)

        def stage_entry(inputs: int, is_strided: bool) -> list[nn.Module]:
            """Return the layers that double the channels and halve the map."""
            if is_strided:
                return convolution(inputs, 2 * inputs, in_block=False, stride=2)
            layer, *following = convolution(inputs, 2 * inputs, in_block=False)
            pool = nn.MaxPool2d(2, ceil_mode=True)
            if batch_norm == "all":
                # Batch norm is cheaper after the pool, on a quarter of the values.
                return [layer, pool, *following]
            return [layer, *following, pool]

        layers = [shrink(downsample), *convolution(input_shape[0], width, in_block=False)]
        channels = width
        for stage, count in enumerate(blocks):
            layers += stage_entry(channels, is_strided=stage < strided)
            channels *= 2
            for _ in range(count):
                first = convolution(channels, channels, in_block=True)
                second = convolution(channels, channels, in_block=True)
                layers.append(_Residual(*first, *second))

        rows = _map_side(input_shape[1] // downsample, len(blocks), padding)
        columns = _map_side(input_shape[2] // downsample, len(blocks), padding)
        if min(rows, columns) < 1:
            raise ValueError(
                "the input is too small for this number of stages with unpadded convolutions. Use a larger "
                "input, fewer stages or padding=same."
            )
        projection = nn.Linear(channels * rows * columns, dim)
        caffe_init(projection)
        # The first two layers are nested because stored models name the projection `neck.1`.
        neck = nn.Sequential(nn.Sequential(nn.Flatten(), nn.Dropout(dropout)), projection)
        if batch_norm != "none":
            neck.append(nn.BatchNorm1d(dim, affine=affine_feature))
        super().__init__(nn.Sequential(*layers), neck, (channels, rows, columns), dim)


def _map_side(input_side: int, stages: int, padding: Padding) -> int:
    """Return the height or the width of the last map, given that of the downsampled input."""
    lost = 2 if padding == "caffe" else 0  # An unpadded 3×3 convolution loses a pixel at each edge.
    side = input_side - lost
    for _ in range(stages):
        side = math.ceil((side - lost) / 2)
    return side

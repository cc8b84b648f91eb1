"""Res-27: Fig. 4 of Hasnat et al. (2017), after the center-loss network of Wen et al. (2016)."""

import math
from typing import Literal

from pydantic import NonNegativeInt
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
    """The paper's network, from (N, *input_shape) to (N, dim).

    With the defaults, it has 27 convolutions and 33,309,664 parameters.

    `width` is the first convolution's channels, which double at each stage. `blocks` is the number of
    residual blocks in each stage. `padding="caffe"` leaves the convolutions outside the blocks unpadded, and
    those inside without bias. `batch_norm` is "none", "feature" for one on the feature, or "all" for one
    after every convolution too. `downsample` first averages the input over squares of that side. The first
    `strided` stages halve the map by their convolution's stride, which is cheaper than pooling. `dropout` is
    applied to the last map. `affine_feature` gives the feature's batch norm a learned scale and shift, which
    a student needs, because a teacher's embeddings are not centred.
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
        strided: NonNegativeInt = 0,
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
            raise ValueError("the input is too small for this many unpadded stages")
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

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


class _Residual(nn.Sequential):
    def forward(self, inputs: Tensor) -> Tensor:
        return inputs + super().forward(inputs)


class Res27(Backbone):
    """With the defaults, 27 convolutions and 33,309,664 parameters.

    `width` is the first convolution's channels, doubled at each stage. `padding="caffe"` leaves the
    convolutions outside the blocks unpadded and those inside without bias. `downsample` averages the
    input over squares of that side first. The first `strided` stages halve the map by their convolution's
    stride, which is cheaper than pooling. `dropout` is on the last map.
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
    ) -> None:
        def convolution(inputs: int, outputs: int, in_block: bool, stride: int = 1) -> list[nn.Module]:
            bias = batch_norm != "all" and not (in_block and padding == "caffe")
            layer = nn.Conv2d(inputs, outputs, 3, stride, int(in_block or padding == "same"), bias=bias)
            caffe_init(layer, deviation=0.01 if in_block else None)
            return activated(layer, activation, batch_norm)

        lost = 2 if padding == "caffe" else 0
        rows, columns = (side // downsample - lost for side in input_shape[1:])
        layers = [shrink(downsample), *convolution(input_shape[0], width, in_block=False)]
        for stage, count in enumerate(blocks):
            entry = convolution(width, 2 * width, in_block=False, stride=2 if stage < strided else 1)
            if stage >= strided:
                # Batch norm is cheaper after the pool, on a quarter of the values.
                entry.insert(1 if batch_norm == "all" else len(entry), nn.MaxPool2d(2, ceil_mode=True))
            layers += entry
            width, rows, columns = 2 * width, math.ceil((rows - lost) / 2), math.ceil((columns - lost) / 2)
            for _ in range(count):
                layers.append(_Residual(*convolution(width, width, True), *convolution(width, width, True)))
        if min(rows, columns) < 1:
            raise ValueError("the input is too small for this many unpadded stages")

        projection = nn.Linear(width * rows * columns, dim)
        caffe_init(projection)
        # Nested, since stored models know the projection as neck.1.
        neck = nn.Sequential(nn.Sequential(nn.Flatten(), nn.Dropout(dropout)), projection)
        if batch_norm != "none":
            neck.append(nn.BatchNorm1d(dim, affine=False))
        super().__init__(nn.Sequential(*layers), neck, (width, rows, columns), dim)

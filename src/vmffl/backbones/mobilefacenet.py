"""MobileFaceNet (Chen et al., arXiv:1804.07573)."""

import math
from typing import Annotated

from pydantic import Field
from torch import Tensor, nn

from vmffl.backbones.base import Backbone
from vmffl.backbones.layers import Dim, Downsample, SomeBlocks, Width, shrink
from vmffl.backbones.prelu import PReLU

_MAP_CHANNELS = 512
# Each stage's channels in widths; then the expanded channels of its first block, and of the others.
_STAGES = ((1, 128, 128), (2, 256, 256), (2, 512, 256))


def _convolution(
    inputs: int, outputs: int, size: int = 1, stride: int = 1, groups: int = 1
) -> list[nn.Module]:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out")
    return [layer, nn.BatchNorm2d(outputs), PReLU(outputs)]


class _Bottleneck(nn.Sequential):
    def __init__(self, inputs: int, expanded: int, outputs: int, stride: int = 1) -> None:
        super().__init__(
            *_convolution(inputs, expanded),
            *_convolution(expanded, expanded, 3, stride, groups=expanded),
            *_convolution(expanded, outputs)[:-1],
        )
        self.is_residual = stride == 1

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs + super().forward(inputs) if self.is_residual else super().forward(inputs)


class MobileFaceNet(Backbone):
    """The defaults are InsightFace's `mbf`; `dim=128, width=64` is the size of the paper's."""

    def __init__(
        self,
        input_shape: tuple[int, int, int] = (3, 112, 112),
        dim: Dim = 512,
        width: Width = 128,
        blocks: Annotated[SomeBlocks, Field(min_length=4, max_length=4)] = (1, 4, 6, 2),
        downsample: Downsample = 1,
    ) -> None:
        layers = [shrink(downsample), *_convolution(input_shape[0], width, 3, stride=2)]
        if blocks[0] == 1:
            layers += _convolution(width, width, 3, groups=math.gcd(width, 64))
        else:
            layers += [_Bottleneck(width, 128, width) for _ in range(blocks[0])]
        channels = width
        for count, (widths, first, others) in zip(blocks[1:], _STAGES, strict=True):
            layers.append(_Bottleneck(channels, first, widths * width, stride=2))
            channels = widths * width
            layers += [_Bottleneck(channels, others, channels) for _ in range(count)]
        layers += _convolution(channels, _MAP_CHANNELS)

        rows, columns = (math.ceil(side // downsample / 16) for side in input_shape[1:])
        neck = nn.Sequential(
            nn.Conv2d(_MAP_CHANNELS, _MAP_CHANNELS, (rows, columns), groups=_MAP_CHANNELS, bias=False),
            nn.BatchNorm2d(_MAP_CHANNELS),
            nn.Flatten(),
            nn.Linear(_MAP_CHANNELS, dim, bias=False),
            nn.BatchNorm1d(dim),
        )
        super().__init__(nn.Sequential(*layers), neck, (_MAP_CHANNELS, rows, columns), dim)

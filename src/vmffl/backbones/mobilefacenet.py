"""MobileFaceNet (Chen et al., arXiv:1804.07573)."""

import math
from typing import Annotated, NamedTuple

from pydantic import Field
from torch import Tensor, nn

from vmffl.backbones.base import Backbone
from vmffl.backbones.layers import Dim, Downsample, NonEmptyBlocks, PReLU, Width, map_size, shrink


class _Stage(NamedTuple):
    """A stage that halves the map with its first block, and then has residual blocks."""

    width_factor: int  # The stage's channels, as a multiple of `width`.
    first_expanded: int  # The channels inside its first block.
    residual_expanded: int  # The channels inside each of its other blocks.


_STAGES = (_Stage(1, 128, 128), _Stage(2, 256, 256), _Stage(2, 512, 256))
_STEM_GROUPS = 64  # The groups of the stem's second convolution, if `width` is a multiple of this.
_STEM_EXPANDED = 128  # The channels inside the blocks that replace that convolution, if `blocks[0]` > 1.
_MAP_CHANNELS = 512


def _linear_convolution(
    inputs: int, outputs: int, size: int = 1, stride: int = 1, groups: int = 1
) -> list[nn.Module]:
    """Return a convolution and its batch norm, with no activation."""
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out")
    return [layer, nn.BatchNorm2d(outputs)]


def _convolution(
    inputs: int, outputs: int, size: int = 1, stride: int = 1, groups: int = 1
) -> list[nn.Module]:
    """Return a convolution, its batch norm and a PReLU."""
    return [*_linear_convolution(inputs, outputs, size, stride, groups), PReLU(outputs)]


class _Bottleneck(nn.Sequential):
    def __init__(self, inputs: int, expanded: int, outputs: int, stride: int = 1) -> None:
        super().__init__(
            *_convolution(inputs, expanded),
            *_convolution(expanded, expanded, size=3, stride=stride, groups=expanded),
            *_linear_convolution(expanded, outputs),
        )
        self.is_residual = stride == 1

    def forward(self, inputs: Tensor) -> Tensor:
        """Run the layers, and add the input if the block keeps the map's size."""
        outputs = super().forward(inputs)
        return inputs + outputs if self.is_residual else outputs


class MobileFaceNet(Backbone):
    """MobileFaceNet, a small network of depthwise convolutions (Chen et al., 2018).

    The defaults give InsightFace's `mbf`. A `dim` of 128 and a `width` of 64 give the size in the paper. In a
    config, it takes 112×112 RGB crops with the `arcface` template, unless `model.crop` sets other values.

    Args:
        input_shape: The shape of one input image, as (channels, height, width). In a training run, vmffl
            supplies it from `model.crop`.
        dim: The feature dimension.
        width: The number of channels of the first convolution and of the first stage. The other two stages
            have twice as many.
        blocks: Four numbers. The first is the number of blocks in the stem, and the others are the numbers of
            residual blocks in the three stages.
        downsample: The factor by which average pooling reduces the height and width of the input, before the
            first convolution.
    """

    def __init__(
        self,
        input_shape: tuple[int, int, int] = (3, 112, 112),
        dim: Dim = 512,
        width: Width = 128,
        blocks: Annotated[NonEmptyBlocks, Field(min_length=4, max_length=4)] = (1, 4, 6, 2),
        downsample: Downsample = 1,
    ) -> None:
        stem_blocks, *stage_blocks = blocks
        layers = [shrink(downsample), *_convolution(input_shape[0], width, size=3, stride=2)]
        if stem_blocks == 1:
            layers += _convolution(width, width, size=3, groups=math.gcd(width, _STEM_GROUPS))
        else:
            layers += [_Bottleneck(width, _STEM_EXPANDED, width) for _ in range(stem_blocks)]
        channels = width
        for count, stage in zip(stage_blocks, _STAGES, strict=True):
            stage_channels = stage.width_factor * width
            layers.append(_Bottleneck(channels, stage.first_expanded, stage_channels, stride=2))
            channels = stage_channels
            layers += [_Bottleneck(channels, stage.residual_expanded, channels) for _ in range(count)]
        layers += _convolution(channels, _MAP_CHANNELS)

        # The stem halves the map, and so does each stage.
        rows, columns = map_size(input_shape, downsample, halvings=1 + len(_STAGES))
        neck = nn.Sequential(
            nn.Conv2d(_MAP_CHANNELS, _MAP_CHANNELS, (rows, columns), groups=_MAP_CHANNELS, bias=False),
            nn.BatchNorm2d(_MAP_CHANNELS),
            nn.Flatten(),
            nn.Linear(_MAP_CHANNELS, dim, bias=False),
            nn.BatchNorm1d(dim),
        )
        super().__init__(nn.Sequential(*layers), neck, (_MAP_CHANNELS, rows, columns), dim)

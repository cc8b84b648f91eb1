"""IResNet: the residual network of ArcFace (Deng et al., 2019)."""

import math
from typing import Literal

from torch import Tensor, nn

from vmffl.backbones.base import Backbone
from vmffl.backbones.layers import Dim, Downsample, Dropout, SomeBlocks, Width, shrink
from vmffl.backbones.prelu import PReLU

IRESNET_BLOCKS = {
    "iresnet18": (2, 2, 2, 2),
    "iresnet34": (3, 4, 6, 3),
    "iresnet50": (3, 4, 14, 3),
    "iresnet100": (3, 13, 30, 3),
    "iresnet200": (6, 26, 60, 6),
}


def _convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> list[nn.Module]:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    nn.init.normal_(layer.weight, std=0.1)
    return [layer, nn.BatchNorm2d(outputs)]


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, subsamples: bool = False) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            nn.BatchNorm2d(inputs),
            *_convolution(inputs, outputs),
            PReLU(outputs),
            *_convolution(outputs, outputs, stride=stride),
        )
        self.shortcut: nn.Module = nn.MaxPool2d(1, stride)
        if not subsamples:
            self.shortcut = nn.Sequential(*_convolution(inputs, outputs, 1, stride) if stride > 1 else [])

    def forward(self, inputs: Tensor) -> Tensor:
        return self.branch(inputs) + self.shortcut(inputs)


class IResNet(Backbone):
    """`blocks` counts each stage's blocks: `IRESNET_BLOCKS` has those of the usual depths.

    AdaFace's IResNets have a `first_shortcut` that only subsamples.
    """

    def __init__(
        self,
        input_shape: tuple[int, int, int] = (3, 112, 112),
        dim: Dim = 512,
        width: Width = 64,
        blocks: SomeBlocks = IRESNET_BLOCKS["iresnet50"],
        downsample: Downsample = 1,
        dropout: Dropout = 0,
        first_shortcut: Literal["convolution", "subsample"] = "convolution",
    ) -> None:
        if min(blocks) < 1:
            raise ValueError("every stage of an IResNet needs at least one block")
        layers, channels = [shrink(downsample), *_convolution(input_shape[0], width), PReLU(width)], width
        for stage, count in enumerate(blocks):
            layers.append(
                _Block(
                    channels,
                    width << stage,
                    stride=2,
                    subsamples=stage == 0 and first_shortcut == "subsample",
                )
            )
            channels = width << stage
            layers += [_Block(channels, channels, stride=1) for _ in range(count - 1)]
        layers.append(nn.BatchNorm2d(channels))
        rows, columns = (math.ceil(side // downsample / 2 ** len(blocks)) for side in input_shape[1:])
        feature_norm = nn.BatchNorm1d(dim)
        feature_norm.weight.requires_grad_(False)
        projection = nn.Linear(channels * rows * columns, dim)
        neck = nn.Sequential(nn.Flatten(), nn.Dropout(dropout), projection, feature_norm)
        super().__init__(nn.Sequential(*layers), neck, (channels, rows, columns), dim)

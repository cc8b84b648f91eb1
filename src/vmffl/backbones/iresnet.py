"""IResNet: the residual network of ArcFace (Deng et al., 2019)."""

from typing import Literal

from torch import Tensor, nn

from vmffl.backbones.base import Backbone
from vmffl.backbones.layers import Dim, Downsample, Dropout, NonEmptyBlocks, Width, map_size, shrink
from vmffl.backbones.prelu import PReLU

# The number of blocks in each stage, for the usual depths.
IRESNET_BLOCKS = {
    "iresnet18": (2, 2, 2, 2),
    "iresnet34": (3, 4, 6, 3),
    "iresnet50": (3, 4, 14, 3),
    "iresnet100": (3, 13, 30, 3),
    "iresnet200": (6, 26, 60, 6),
}


def _convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> list[nn.Module]:
    """Return a convolution and its batch norm."""
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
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
        self.shortcut: nn.Module
        if subsamples:
            self.shortcut = nn.MaxPool2d(kernel_size=1, stride=stride)
        elif stride > 1:
            self.shortcut = nn.Sequential(*_convolution(inputs, outputs, size=1, stride=stride))
        else:
            self.shortcut = nn.Sequential()  # The identity.

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the sum of the branch and the shortcut."""
        return self.branch(inputs) + self.shortcut(inputs)


class IResNet(Backbone):
    """ArcFace's residual network, from (N, *input_shape) to (N, dim).

    `blocks` is the number of blocks in each stage, and `IRESNET_BLOCKS` has those of the usual depths.
    `width` is the first stage's channels, which double at each later stage. `downsample` first averages the
    input over squares of that side. `dropout` is applied to the last map. AdaFace's IResNets need
    `first_shortcut="subsample"`: the shortcut of their first block has no convolution.
    """

    def __init__(
        self,
        input_shape: tuple[int, int, int] = (3, 112, 112),
        dim: Dim = 512,
        width: Width = 64,
        blocks: NonEmptyBlocks = IRESNET_BLOCKS["iresnet50"],
        downsample: Downsample = 1,
        dropout: Dropout = 0,
        first_shortcut: Literal["convolution", "subsample"] = "convolution",
    ) -> None:
        if min(blocks) < 1:
            raise ValueError("every stage of an IResNet needs at least one block")
        layers = [shrink(downsample), *_convolution(input_shape[0], width), PReLU(width)]
        channels = width
        for stage, count in enumerate(blocks):
            stage_channels = width * 2**stage
            subsamples = stage == 0 and first_shortcut == "subsample"
            layers.append(_Block(channels, stage_channels, stride=2, subsamples=subsamples))
            channels = stage_channels
            layers += [_Block(channels, channels, stride=1) for _ in range(count - 1)]
        layers.append(nn.BatchNorm2d(channels))

        rows, columns = map_size(input_shape, downsample, halvings=len(blocks))
        feature_norm = nn.BatchNorm1d(dim)
        feature_norm.weight.requires_grad_(False)  # Its scale stays at 1.
        projection = nn.Linear(channels * rows * columns, dim)
        neck = nn.Sequential(nn.Flatten(), nn.Dropout(dropout), projection, feature_norm)
        super().__init__(nn.Sequential(*layers), neck, (channels, rows, columns), dim)

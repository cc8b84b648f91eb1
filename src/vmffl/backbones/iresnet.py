"""IResNet: the residual network of ArcFace (Deng et al., 2019)."""

from typing import Literal

from torch import Tensor, nn

from vmffl.backbones.base import Backbone
from vmffl.backbones.layers import Dim, Downsample, Dropout, NonEmptyBlocks, PReLU, Width, map_size, shrink

# The number of blocks in each stage, for the standard depths.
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
    """IResNet, the residual network of ArcFace (Deng et al., 2019).

    The names `iresnet18` to `iresnet200` differ only in their default for `blocks`. If a config has no
    `model.crop` section, an IResNet takes 112×112 RGB crops with the `arcface` template.

    Args:
        input_shape: The shape of one input image, as (channels, height, width). In a training run, vmffl
            supplies it from `model.crop`.
        dim: The feature dimension.
        width: The number of channels of the first convolution and of the first stage. Each later stage
            doubles the number of channels.
        blocks: The number of residual blocks in each stage, at least 1. Each stage halves the height and
            width of the feature map. In Python, `IRESNET_BLOCKS` has the values for the standard depths.
        downsample: The factor by which average pooling reduces the height and width of the input, before the
            first convolution.
        dropout: The dropout probability on the last feature map.
        first_shortcut: The shortcut of the first residual block. `convolution` is a strided 1×1 convolution
            with a batch norm, as in InsightFace's networks. `subsample` takes every second row and column and
            has no weights, as in AdaFace's networks.

    Raises:
        ValueError: A stage has no blocks.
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

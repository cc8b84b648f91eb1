"""CasiaNet: Table 1 of Yi et al., "Learning Face Representation from Scratch", arXiv:1411.7923."""

from torch import nn

from vmffl.backbones.base import Backbone
from vmffl.backbones.layers import (
    Activation,
    BatchNorm,
    Dim,
    Downsample,
    Dropout,
    Width,
    activated,
    caffe_init,
    map_size,
    shrink,
)

_STAGES = 5


class CasiaNet(Backbone):
    """CasiaNet, a plain network of ten convolutions in five stages (Yi et al., 2014).

    The feature is the global average of the last convolution's output, with no activation.

    Args:
        input_shape: The shape of one input image, as (channels, height, width). In a training run, vmffl
            supplies it from `model.crop`.
        dim: The feature dimension.
        width: The number of channels of the first convolution. The later convolutions, except the last, have
            multiples of it.
        activation: The activation function. `prelu` learns a slope for the negative values of each channel,
            and `relu` sets them to zero.
        batch_norm: Where batch normalisation is used. `none` uses none, `feature` normalises the output
            feature, and `all` also normalises the input of every activation.
        downsample: The factor by which average pooling reduces the height and width of the input, before the
            first convolution.
        dropout: The dropout probability on the feature.
    """

    def __init__(
        self,
        input_shape: tuple[int, int, int] = (1, 112, 96),
        dim: Dim = 320,
        width: Width = 32,
        activation: Activation = "relu",
        batch_norm: BatchNorm = "none",
        downsample: Downsample = 1,
        dropout: Dropout = 0.4,
    ) -> None:
        def convolution(inputs: int, outputs: int) -> nn.Conv2d:
            layer = nn.Conv2d(inputs, outputs, 3, padding=1, bias=batch_norm != "all")
            caffe_init(layer)
            return layer

        layers = [shrink(downsample)]
        channels = input_shape[0]
        for stage in range(1, _STAGES + 1):
            layers += activated(convolution(channels, stage * width), activation, batch_norm)
            if stage < _STAGES:
                channels = 2 * stage * width
                layers += activated(convolution(stage * width, channels), activation, batch_norm)
                layers.append(nn.MaxPool2d(2, ceil_mode=True))
        layers.append(convolution(_STAGES * width, dim))

        neck = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        if batch_norm != "none":
            neck.append(nn.BatchNorm1d(dim, affine=False))
        neck.append(nn.Dropout(dropout))
        rows, columns = map_size(input_shape, downsample, halvings=_STAGES - 1)
        super().__init__(nn.Sequential(*layers), neck, (dim, rows, columns), dim)

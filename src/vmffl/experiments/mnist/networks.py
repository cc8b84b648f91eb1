"""The vMF auto-encoder's two halves, with the layer counts of the paper's appendix A."""

import math

from torch import nn

from vmffl.backbones.layers import activated

DIM = 3  # The features lie on a sphere that can be drawn.
_WIDTHS = (8, 16, 32)  # The channels in each stage of the encoder.
_MAP_SHAPE = (32, 7, 7)  # The encoder's last feature map, and the decoder's first.


def create_encoder() -> nn.Module:
    """Return a network of six convolutions, two poolings and one linear layer."""
    layers: list[nn.Module] = []
    channels = 1
    for stage, width in enumerate(_WIDTHS):
        if stage > 0:
            layers.append(nn.MaxPool2d(2))
        layers += activated(nn.Conv2d(channels, width, 3, padding=1, bias=False), "relu", "all")
        layers += activated(nn.Conv2d(width, width, 3, padding=1, bias=False), "relu", "all")
        channels = width
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(math.prod(_MAP_SHAPE), DIM))


def create_decoder() -> nn.Module:
    """Return a linear layer and three deconvolutions, from a point on the sphere to 28×28 pixel logits."""
    return nn.Sequential(
        nn.Linear(DIM, math.prod(_MAP_SHAPE)),
        nn.ReLU(),
        nn.Unflatten(1, _MAP_SHAPE),
        nn.ConvTranspose2d(32, 16, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.ConvTranspose2d(16, 8, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.ConvTranspose2d(8, 1, 3, padding=1),
    )

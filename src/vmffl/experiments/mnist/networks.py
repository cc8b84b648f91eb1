"""The vMF auto-encoder's two halves, with the layer counts of the paper's appendix A."""

from torch import nn

from vmffl.backbones.layers import activated

DIM = 3


def create_encoder() -> nn.Module:
    """Six convolutions, two poolings and one linear layer."""
    layers, channels = [], 1
    for width in 8, 16, 32:
        layers += activated(nn.Conv2d(channels, width, 3, padding=1, bias=False), "relu", "all")
        layers += activated(nn.Conv2d(width, width, 3, padding=1, bias=False), "relu", "all")
        layers += [nn.MaxPool2d(2)] if width < 32 else []
        channels = width
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * 7 * 7, DIM))


def create_decoder() -> nn.Module:
    """One linear layer and three deconvolutions, from a point on the sphere to the logits of 28×28 pixels."""
    return nn.Sequential(
        nn.Linear(DIM, 32 * 7 * 7),
        nn.ReLU(),
        nn.Unflatten(1, (32, 7, 7)),
        nn.ConvTranspose2d(32, 16, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.ConvTranspose2d(16, 8, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.ConvTranspose2d(8, 1, 3, padding=1),
    )

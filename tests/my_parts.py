"""A user's plugin file: parts of every kind, written as people write them, and some that are wrong."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import vmffl
from vmffl.benchmarks import Benchmark, Face, Pairs
from vmffl.losses import Margin

if TYPE_CHECKING:
    from vmffl.benchmarks import Location


class Plain(nn.Module):
    """Gives only a feature. It has a `view`, tied and unused weights, and a buffer that is not saved."""

    def __init__(self, input_shape, dim, depth):
        super().__init__()
        self.stem = nn.Conv2d(input_shape[0], 4, 16, 16)
        self.out = nn.Linear(4 * (input_shape[1] // 16) * (input_shape[2] // 16), dim)
        self.layers = nn.Sequential(*[nn.Linear(dim, dim)] * depth)
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.unused = nn.Parameter(torch.zeros(3))
        self.register_buffer("offset", torch.linspace(0, 0.1, dim), persistent=False)

    def forward(self, images):
        found = self.stem(images)
        feature = self.out(found.view(found.size(0), -1))
        return self.gain * feature + 0.1 * self.layers(feature) + self.offset


@vmffl.register_backbone("plain")
def plain(input_shape, dim: int = 12, depth: int = 2, blocks: str = "its own meaning") -> nn.Module:
    return Plain(input_shape, dim, depth)


@vmffl.register_backbone("tokens", preprocessing={"crop": {"color": "rgb"}, "mean": 0, "std": 255})
class Tokens(nn.Module):
    def __init__(self, input_shape, dim=8):
        super().__init__()
        self.patches = nn.Conv2d(input_shape[0], dim, 32, 32)

    def forward_features(self, images):
        return self.patches(images).flatten(2).transpose(1, 2)

    def forward(self, images):
        return self.forward_features(images).tanh().mean(1)


@vmffl.register_loss("proxy")
class Proxy(nn.Module):
    def __init__(
        self, in_features, num_classes, tau: float = 0.1, margin: float = 0.0, reduction: str = "mean"
    ):
        super().__init__()
        self.proxies = nn.Parameter(torch.randn(num_classes, in_features))
        self.tau = tau
        self.margin = margin
        self.reduction = reduction

    def forward(self, features, labels):
        cosines = F.normalize(features) @ F.normalize(self.proxies).T
        logits = (cosines - self.margin * F.one_hot(labels, len(self.proxies))) / self.tau
        return F.cross_entropy(logits, labels, reduction=self.reduction)


@vmffl.register_margin("shifted")
class Shifted(Margin):
    def __init__(self, shift: float = 0.1):
        super().__init__(shift)

    def forward(self, cosine, feature_norm, counted):
        return cosine - self.m


@vmffl.register_benchmark("neighbours")
def neighbours(location: Location, count: int = 4) -> Benchmark:
    """Each person's first image against their second, and against the previous person's first."""
    faces = [Face(f"p{person}/{number}.png") for person in range(count) for number in (0, 1)]
    first = 2 * np.arange(count)
    mated = first + 1
    non_mated = np.roll(first, 1)
    is_mated = np.arange(2 * count) < count
    pairs = Pairs(np.tile(first, 2), np.concatenate([mated, non_mated]), is_mated)
    return Benchmark("Neighbours", faces, location.root, folds=[pairs])


@vmffl.register_backbone("unflattened")
def unflattened(input_shape):
    return nn.Conv2d(input_shape[0], 2, 16, 16)


@vmffl.register_backbone("deaf")
def deaf(input_shape, dim: int = 8):
    return Plain(input_shape, 5, 1)


@vmffl.register_backbone("broken")
def broken(input_shape):
    return {}["oops"]

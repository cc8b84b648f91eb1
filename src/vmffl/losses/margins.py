"""Margins: what replaces a face's cosine with its own class before it is multiplied by κ."""

import math

import torch
from torch import Tensor, nn


class Margin(nn.Module):
    """Subclass this for a margin of your own. All three arguments of `forward` have shape (N,)."""

    def __init__(self, m: float) -> None:
        super().__init__()
        self.m = m

    def forward(self, cosine: Tensor, feature_norm: Tensor, counted: Tensor) -> Tensor:
        """`counted` is False for faces whose label is ignored."""
        raise NotImplementedError

    def extra_repr(self) -> str:
        return f"m={self.m}"


class TrueClassMultiplier(Margin):
    """m cos θ: Eq. 18 as written. With m > 1 it raises the true class's logit, and so eases the task."""

    def forward(self, cosine: Tensor, feature_norm: Tensor, counted: Tensor) -> Tensor:
        return self.m * cosine


class CosFace(Margin):
    """cos θ − m (Wang et al., 2018)."""

    def __init__(self, m: float = 0.35) -> None:
        super().__init__(m)

    def forward(self, cosine: Tensor, feature_norm: Tensor, counted: Tensor) -> Tensor:
        return cosine - self.m


class ArcFace(Margin):
    """cos(θ + m) (Deng et al., 2019); cos θ − m sin m past θ = π − m, where that would rise again."""

    def __init__(self, m: float = 0.5) -> None:
        super().__init__(m)

    def forward(self, cosine: Tensor, feature_norm: Tensor, counted: Tensor) -> Tensor:
        turned = (_angle(cosine) + self.m).cos()
        return torch.where(cosine > -math.cos(self.m), turned, cosine - self.m * math.sin(self.m))


class AdaFace(Margin):
    """A margin that moves from angular to additive as the feature's norm grows (Kim et al., 2022)."""

    norm_mean: Tensor
    norm_deviation: Tensor

    def __init__(self, m: float = 0.4, h: float = 0.333, momentum: float = 0.01) -> None:
        super().__init__(m)
        self.h, self.momentum = h, momentum
        self.register_buffer("norm_mean", torch.tensor(20.0))
        self.register_buffer("norm_deviation", torch.tensor(100.0))

    def forward(self, cosine: Tensor, feature_norm: Tensor, counted: Tensor) -> Tensor:
        norm = feature_norm.detach().clamp(1e-3, 100)
        if self.training:
            count = counted.sum()
            mean = (norm * counted).sum() / count
            deviation = (((norm - mean) * counted).square().sum() / (count - 1)).sqrt()
            for running, now in (self.norm_mean, mean), (self.norm_deviation, deviation):
                updated = running.lerp(now.to(running.dtype), self.momentum)
                running.copy_(torch.where((count > 1) & deviation.isfinite(), updated, running))
        quality = (self.h * (norm - self.norm_mean) / (self.norm_deviation + 1e-3)).clamp(-1, 1)
        return (_angle(cosine) - self.m * quality).clamp(0, math.pi).cos() - self.m * (1 + quality)


def _angle(cosine: Tensor) -> Tensor:
    inside = 1 - torch.finfo(cosine.dtype).eps  # acos has no derivative at ±1
    return cosine.clamp(-inside, inside).acos()

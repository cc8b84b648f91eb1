"""Margins: what replaces a face's cosine with its own class before it is multiplied by κ."""

import math

import torch
from torch import Tensor, nn

# AdaFace clips feature norms to this range, and adds the epsilon to their standard deviation.
_MIN_NORM = 1e-3
_MAX_NORM = 100
_DEVIATION_EPSILON = 1e-3


class Margin(nn.Module):
    """Subclass this for a margin of your own. All three arguments of `forward` have shape (N,)."""

    def __init__(self, m: float) -> None:
        super().__init__()
        self.m = m

    def forward(self, cosine: Tensor, feature_norm: Tensor, counted: Tensor) -> Tensor:
        """Return what replaces `cosine`. `counted` is False for faces whose label is ignored."""
        raise NotImplementedError

    def extra_repr(self) -> str:
        """Describe the margin for `repr`."""
        return f"m={self.m}"


class TrueClassMultiplier(Margin):
    """m cos θ: Eq. 18 as written. With m > 1 it raises the true class's logit, and so eases the task."""

    def forward(self, cosine: Tensor, feature_norm: Tensor, counted: Tensor) -> Tensor:
        """Return m cos θ."""
        return self.m * cosine


class CosFace(Margin):
    """cos θ − m (Wang et al., 2018)."""

    def __init__(self, m: float = 0.35) -> None:
        super().__init__(m)

    def forward(self, cosine: Tensor, feature_norm: Tensor, counted: Tensor) -> Tensor:
        """Return cos θ − m."""
        return cosine - self.m


class ArcFace(Margin):
    """cos(θ + m) (Deng et al., 2019); cos θ − m sin m past θ = π − m, where that would rise again."""

    def __init__(self, m: float = 0.5) -> None:
        super().__init__(m)

    def forward(self, cosine: Tensor, feature_norm: Tensor, counted: Tensor) -> Tensor:
        """Return cos(θ + m), or its continuation past θ = π − m."""
        turned = (_angle(cosine) + self.m).cos()
        return torch.where(cosine > -math.cos(self.m), turned, cosine - self.m * math.sin(self.m))


class AdaFace(Margin):
    """A margin that moves from angular to additive as the feature's norm grows (Kim et al., 2022).

    Args:
        m: the margin.
        h: scales a standardised norm to an image quality, which is then clipped to [-1, 1].
        momentum: the weight of each batch in the running mean and standard deviation of the norms.
    """

    norm_mean: Tensor
    norm_deviation: Tensor

    def __init__(self, m: float = 0.4, h: float = 0.333, momentum: float = 0.01) -> None:
        super().__init__(m)
        self.h = h
        self.momentum = momentum
        self.register_buffer("norm_mean", torch.tensor(20.0))
        self.register_buffer("norm_deviation", torch.tensor(100.0))

    def forward(self, cosine: Tensor, feature_norm: Tensor, counted: Tensor) -> Tensor:
        """Return the cosine with an angular and an additive margin, and update the statistics in training."""
        norm = feature_norm.detach().clamp(_MIN_NORM, _MAX_NORM)
        if self.training:
            self._update_statistics(norm, counted)
        quality = self.h * (norm - self.norm_mean) / (self.norm_deviation + _DEVIATION_EPSILON)
        quality = quality.clamp(-1, 1)
        angle = (_angle(cosine) - self.m * quality).clamp(0, math.pi)
        return angle.cos() - self.m * (1 + quality)

    def _update_statistics(self, norm: Tensor, counted: Tensor) -> None:
        count = counted.sum()
        mean = (norm * counted).sum() / count
        variance = ((norm - mean) * counted).square().sum() / (count - 1)
        deviation = variance.sqrt()
        for running, in_batch in (self.norm_mean, mean), (self.norm_deviation, deviation):
            updated = running.lerp(in_batch.to(running.dtype), self.momentum)
            is_usable = (count > 1) & deviation.isfinite()
            running.copy_(torch.where(is_usable, updated, running))


def _angle(cosine: Tensor) -> Tensor:
    inside = 1 - torch.finfo(cosine.dtype).eps  # acos has no derivative at ±1
    return cosine.clamp(-inside, inside).acos()

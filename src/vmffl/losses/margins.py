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

    def norm_regularizer(self, feature_norm: Tensor) -> Tensor | None:
        """Return a term (N,) that the loss adds to each face's cross-entropy, or None for no such term."""
        return None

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
    """cos(θ + m) (Deng et al., 2019); cos θ − m sin m past θ = π − m, where that would rise again.

    Args:
        m: the angular margin.
        straight_through: do as InsightFace's arcface_torch does. The value is cos(θ + m) at every angle, and
            the gradient is that of cos θ.
    """

    straight_through = False  # For a margin that was pickled before this option existed.

    def __init__(self, m: float = 0.5, straight_through: bool = False) -> None:
        super().__init__(m)
        self.straight_through = straight_through

    def forward(self, cosine: Tensor, feature_norm: Tensor, counted: Tensor) -> Tensor:
        """Return cos(θ + m), or its continuation past θ = π − m."""
        turned = (_angle(cosine) + self.m).cos()
        if self.straight_through:
            gradient_only = cosine - cosine.detach()  # Its value is zero.
            return turned.detach() + gradient_only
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


class MagFace(Margin):
    """An angular margin that grows with the feature's norm a, which thus learns quality (Meng et al., 2021).

    The margin rises linearly from `min_margin` at `min_norm` to `max_margin` at `max_norm`. The loss also
    gets λ (1/a + a / `max_norm`²), where λ is `regularizer_weight`. The gradient flows through a in both. As
    in the authors' code, a is first clamped to that range, so a norm outside it gets no gradient.
    """

    def __init__(
        self,
        min_norm: float = 10,
        max_norm: float = 110,
        min_margin: float = 0.45,
        max_margin: float = 0.8,
        regularizer_weight: float = 35,
    ) -> None:
        if not 0 < min_norm < max_norm:
            raise ValueError(
                f"min_norm must be above 0 and below max_norm, but they are {min_norm} and {max_norm}"
            )
        if min_margin > max_margin:
            raise ValueError(
                f"min_margin must not exceed max_margin, but they are {min_margin} and {max_margin}"
            )
        super().__init__(min_margin)
        self.min_norm = min_norm
        self.max_norm = max_norm
        self.max_margin = max_margin
        self.regularizer_weight = regularizer_weight

    def forward(self, cosine: Tensor, feature_norm: Tensor, counted: Tensor) -> Tensor:
        """Return cos(θ + m(a)), which continues past θ = π − m(a) as `ArcFace` does."""
        norm = feature_norm.clamp(self.min_norm, self.max_norm)
        position_in_range = (norm - self.min_norm) / (self.max_norm - self.min_norm)
        margin = self.m + (self.max_margin - self.m) * position_in_range
        turned = (_angle(cosine) + margin).cos()
        return torch.where(cosine > -margin.cos(), turned, cosine - margin * margin.sin())

    def norm_regularizer(self, feature_norm: Tensor) -> Tensor:
        """Return λ g(a), which is lowest at `max_norm`, and so pushes against the margin."""
        norm = feature_norm.clamp(self.min_norm, self.max_norm)
        return self.regularizer_weight * (1 / norm + norm / self.max_norm**2)

    def extra_repr(self) -> str:
        """Describe the margin for `repr`."""
        return f"m={self.m} to {self.max_margin}, for norms from {self.min_norm} to {self.max_norm}"


def _angle(cosine: Tensor) -> Tensor:
    inside = 1 - torch.finfo(cosine.dtype).eps  # acos has no derivative at ±1
    return cosine.clamp(-inside, inside).acos()

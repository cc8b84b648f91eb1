"""Margins. Each one changes the cosine of the true class before the loss multiplies it by κ."""

import math

import torch
from torch import Tensor, nn

# AdaFace clips feature norms to this range, and adds the epsilon to their standard deviation.
_MIN_NORM = 1e-3
_MAX_NORM = 100
_DEVIATION_EPSILON = 1e-3


class Margin(nn.Module):
    """The base class of the margins for `VMFMixtureLoss`.

    A margin replaces cos θ, the cosine between a feature and the direction of its true class, before the loss
    multiplies it by κ. It does not change the cosines of the other classes. To define a margin, subclass this
    and override `forward`, and optionally `norm_regularizer`. To use it in a config, register it with
    `vmffl.register_margin`.

    Args:
        m: The size of the margin, which is stored as the attribute `m`.

    Example:
        >>> import torch
        >>> from vmffl.losses import Margin, VMFMixtureLoss
        >>> class Squared(Margin):
        ...     def forward(self, cosine, feature_norm, counted):
        ...         return cosine - self.m * cosine.square()
        >>> loss = VMFMixtureLoss(128, 10, margin=Squared(0.3))
        >>> loss(torch.randn(4, 128), torch.tensor([0, 1, 2, 3])).shape
        torch.Size([])
    """

    def __init__(self, m: float) -> None:
        super().__init__()
        self.m = m

    def forward(self, cosine: Tensor, feature_norm: Tensor, counted: Tensor) -> Tensor:
        """Apply the margin. A subclass must override this method.

        Args:
            cosine: The cosine between each feature and the direction of its true class, (N,).
            feature_norm: The L2 norm of each feature before normalisation, (N,).
            counted: A boolean mask, (N,), which is False where the label is the loss's `ignore_index`. A
                margin that keeps statistics should leave those features out.

        Returns:
            The values that replace `cosine`, (N,).
        """
        raise NotImplementedError

    def norm_regularizer(self, feature_norm: Tensor) -> Tensor | None:
        """Compute an optional term that the loss adds to each feature's cross-entropy.

        Args:
            feature_norm: The L2 norm of each feature before normalisation, (N,).

        Returns:
            The term, (N,), or None if the margin has no such term. The base class returns None.
        """
        return None

    def extra_repr(self) -> str:
        """Describe the margin for `repr`."""
        return f"m={self.m}"


class TrueClassMultiplier(Margin):
    """The true class's cosine multiplied by a factor, m cos θ (Hasnat et al., 2017, Eq. 18).

    Args:
        m: The factor. Above 1, it raises a positive logit of the true class. That makes the training task
            easier, whereas the other margins make it harder.
    """

    def forward(self, cosine: Tensor, feature_norm: Tensor, counted: Tensor) -> Tensor:
        """Apply the factor.

        Args:
            cosine: The cosine of the true class, cos θ, (N,).
            feature_norm: Not used.
            counted: Not used.

        Returns:
            m cos θ, (N,).
        """
        return self.m * cosine


class CosFace(Margin):
    """CosFace, the additive cosine margin cos θ − m (Wang et al., 2018).

    Args:
        m: The margin, which is subtracted from the cosine of the true class.

    Example:
        >>> import torch
        >>> from vmffl.losses import CosFace, VMFMixtureLoss
        >>> loss = VMFMixtureLoss(512, 1000, kappa=64, margin=CosFace(0.35))
        >>> loss(torch.randn(8, 512), torch.randint(1000, (8,))).shape
        torch.Size([])
    """

    def __init__(self, m: float = 0.35) -> None:
        super().__init__(m)

    def forward(self, cosine: Tensor, feature_norm: Tensor, counted: Tensor) -> Tensor:
        """Apply the margin.

        Args:
            cosine: The cosine of the true class, cos θ, (N,).
            feature_norm: Not used.
            counted: Not used.

        Returns:
            cos θ − m, (N,).
        """
        return cosine - self.m


class ArcFace(Margin):
    """ArcFace, the additive angular margin cos(θ + m) (Deng et al., 2019).

    Beyond θ = π − m, where cos(θ + m) would rise again, the value is cos θ − m sin m.

    Args:
        m: The margin in radians, which is added to the angle to the true class.
        straight_through: Follow InsightFace's `arcface_torch`, in which the value is cos(θ + m) at every
            angle and the gradient is that of cos θ. With False, the gradient is exact.

    Example:
        >>> import torch
        >>> from vmffl.losses import ArcFace, VMFMixtureLoss
        >>> loss = VMFMixtureLoss(512, 1000, kappa=64, margin=ArcFace(0.5))
        >>> loss(torch.randn(8, 512), torch.randint(1000, (8,))).shape
        torch.Size([])
    """

    straight_through = False  # For a margin that was pickled before this option existed.

    def __init__(self, m: float = 0.5, straight_through: bool = False) -> None:
        super().__init__(m)
        self.straight_through = straight_through

    def forward(self, cosine: Tensor, feature_norm: Tensor, counted: Tensor) -> Tensor:
        """Apply the margin.

        Args:
            cosine: The cosine of the true class, cos θ, (N,).
            feature_norm: Not used.
            counted: Not used.

        Returns:
            cos(θ + m), or its continuation beyond θ = π − m, (N,).
        """
        turned = (_angle(cosine) + self.m).cos()
        if self.straight_through:
            gradient_only = cosine - cosine.detach()  # Its value is zero.
            return turned.detach() + gradient_only
        return torch.where(cosine > -math.cos(self.m), turned, cosine - self.m * math.sin(self.m))


class AdaFace(Margin):
    """AdaFace, a margin that adapts to the image quality (Kim et al., 2022).

    The value is cos(θ − mq) − m(1 + q), with the angle θ − mq clipped to [0, π]. The quality q is estimated
    from the feature norm a as h (a − mean) / (standard deviation), clipped to [−1, 1]. So the margin is
    angular, like ArcFace's, at q = −1, and additive, like CosFace's, at q = 0.

    The mean and the standard deviation are running statistics, which are updated in training mode. Norms are
    clipped to [0.001, 100], and no gradient flows through them.

    Args:
        m: The size of the margin.
        h: The factor that turns the standardised norm into the quality q.
        momentum: The weight of each new batch in the running statistics.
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
        """Apply the margin. In training mode, first update the running statistics.

        Args:
            cosine: The cosine of the true class, cos θ, (N,).
            feature_norm: The L2 norm of each feature before normalisation, (N,).
            counted: A boolean mask of the features that enter the statistics, (N,).

        Returns:
            cos(θ − mq) − m(1 + q), (N,).
        """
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
    """MagFace, an angular margin that grows with the feature norm (Meng et al., 2021).

    The value is cos(θ + m(a)), where a is the feature norm. The margin m(a) rises linearly from `min_margin`
    at `min_norm` to `max_margin` at `max_norm`. The loss also gets the regulariser λ (1/a + a/u²). The
    gradient flows through a in both terms, so the norm becomes a measure of image quality.

    The margin is applied at every angle, and continues beyond θ = π − m(a) as in `ArcFace`. The authors' code
    instead omits it beyond 90°. The defaults are those of the authors, who use them with κ = 64.

    Args:
        min_norm: The lower limit of the norm. As in the authors' code, a norm outside the limits is clamped,
            and gets no gradient.
        max_norm: The upper limit u of the norm.
        min_margin: The margin in radians at `min_norm`.
        max_margin: The margin in radians at `max_norm`.
        regularizer_weight: The weight λ of the regulariser.

    Raises:
        ValueError: `min_norm` is not between 0 and `max_norm`, or `min_margin` is above `max_margin`.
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
        """Apply the margin.

        Args:
            cosine: The cosine of the true class, cos θ, (N,).
            feature_norm: The L2 norm a of each feature before normalisation, (N,).
            counted: Not used.

        Returns:
            cos(θ + m(a)), or its continuation beyond θ = π − m(a), (N,).
        """
        norm = feature_norm.clamp(self.min_norm, self.max_norm)
        position_in_range = (norm - self.min_norm) / (self.max_norm - self.min_norm)
        margin = self.m + (self.max_margin - self.m) * position_in_range
        turned = (_angle(cosine) + margin).cos()
        return torch.where(cosine > -margin.cos(), turned, cosine - margin * margin.sin())

    def norm_regularizer(self, feature_norm: Tensor) -> Tensor:
        """Compute the regulariser, which rewards large norms and so counteracts the margin.

        Args:
            feature_norm: The L2 norm a of each feature before normalisation, (N,).

        Returns:
            λ (1/a + a/u²), (N,). It is smallest at a = u, which is `max_norm`.
        """
        norm = feature_norm.clamp(self.min_norm, self.max_norm)
        return self.regularizer_weight * (1 / norm + norm / self.max_norm**2)

    def extra_repr(self) -> str:
        """Describe the margin for `repr`."""
        return f"m={self.m} to {self.max_margin}, for norms from {self.min_norm} to {self.max_norm}"


def _angle(cosine: Tensor) -> Tensor:
    inside = 1 - torch.finfo(cosine.dtype).eps  # acos has no derivative at ±1.
    return cosine.clamp(-inside, inside).acos()

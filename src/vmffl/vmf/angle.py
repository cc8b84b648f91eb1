"""The angle θ between a vMF sample and its mean direction, drawn with a gradient in κ."""

import math
from functools import cache
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from vmffl.vmf.normalizer import mean_resultant_length

# Wood's proposal is accepted with probability above 0.65, so all rounds fail once in 10^16 samples.
# With a fixed number of rounds, the host need not wait for a GPU after each one.
_ROUNDS = 36
# The gradient is a Gauss-Legendre sum with this many points, over this many widths of the density.
_QUADRATURE_POINTS = 48
_TAIL_WIDTHS = 12


def _draw(kappa: Tensor, dim: int) -> Tensor:
    """Run Wood's (1994) rejection sampler, in terms of 1 − cos θ so that a large κ loses no digits."""
    m = dim - 1
    b = m / (2 * kappa + (4 * kappa**2 + m**2).sqrt())
    gamma = torch.distributions.Gamma(
        torch.full_like(kappa, m / 2), torch.ones_like(kappa), validate_args=False
    )
    angle = torch.zeros_like(kappa)
    accepted = torch.zeros_like(kappa, dtype=torch.bool)
    for _ in range(_ROUNDS):
        first, second = gamma.sample((2,))
        z = first / (first + second)  # Beta(m/2, m/2)
        denominator = 1 - z + b * z
        log_acceptance = 2 * kappa * b * (1 / (1 + b) - z / denominator)
        log_acceptance = log_acceptance + m * ((1 + b) / (2 * denominator)).log()
        # An element takes each round's proposal until one has been accepted.
        angle = torch.where(accepted, angle, 2 * torch.atan2((b * z).sqrt(), (1 - z).sqrt()))
        accepted |= torch.rand_like(kappa).log() <= log_acceptance
        if kappa.is_cpu and accepted.all():
            break
    return angle


@cache
def _quadrature() -> list[tuple[float, float]]:
    """Return the Gauss-Legendre nodes and weights for the interval [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(_QUADRATURE_POINTS)
    return list(zip(((nodes + 1) / 2).tolist(), (weights / 2).tolist(), strict=True))


def _slope(angle: Tensor, kappa: Tensor, dim: int) -> Tensor:
    """Return dθ/dκ at a fixed quantile (Figurnov et al., 2018): −∫₀^θ (cos t − A) p(t) dt / p(θ).

    The integral over all angles is zero, so it is taken over the tail on θ's side of the mean,
    where the integrand has one sign and dies away within a few widths of the density.
    """
    mean_cosine = mean_resultant_length(kappa, dim)
    reach = _TAIL_WIDTHS / (kappa + dim).sqrt()
    # The tail runs from θ to θ + span: towards 0 if θ is nearer to the mode than the mean is, or else to π.
    span = torch.where(
        angle.cos() > mean_cosine, -torch.minimum(reach, angle), torch.minimum(reach, math.pi - angle)
    )
    total = torch.zeros_like(angle)
    for node, weight in _quadrature():
        t = angle + node * span
        # This is log p(t) − log p(θ), with cos t − cos θ written as a product of sines.
        log_density_ratio = -2 * kappa * ((t + angle) / 2).sin() * (node * span / 2).sin()
        if dim > 2:
            log_density_ratio += (dim - 2) * (t.sin() / angle.sin()).log()
        total += weight * (t.cos() - mean_cosine) * log_density_ratio.exp()
    return torch.where(span == 0, 0, total * span)


class _Context(Protocol):
    """The part of autograd's context that `_Angle` uses."""

    saved_tensors: tuple[Tensor, ...]
    dim: int

    def save_for_backward(self, *tensors: Tensor) -> None:
        """Keep tensors for `saved_tensors`."""


class _Angle(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, kappa: Tensor, dim: int) -> Tensor:
        """Draw the angles."""
        angle = _draw(kappa, dim)
        ctx.save_for_backward(angle, kappa)
        ctx.dim = dim
        return angle

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor, None]:
        """Return the gradient of κ, by implicit reparameterisation."""
        angle, kappa = ctx.saved_tensors
        return grad * _slope(angle, kappa, ctx.dim), None


def sample_angle(kappa: Tensor, dim: int) -> Tensor:
    """Draw one float64 angle for each element of `kappa`."""
    return _Angle.apply(kappa.double().contiguous(), dim)

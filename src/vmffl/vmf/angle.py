"""The angle θ between a vMF sample and its mean direction, drawn with a gradient in κ."""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from vmffl.vmf.normalizer import mean_resultant_length

# Wood's proposal is accepted with probability above 0.65, so all of these fail once in 10^16 draws.
# A fixed number of rounds spares a GPU from reporting to the host after each.
_ROUNDS = 36
_QUADRATURE_POINTS = 48
_TAIL_WIDTHS = 12


def _draw(kappa: Tensor, dim: int) -> Tensor:
    """Wood's (1994) rejection sampler, in terms of 1 − cos θ so that large κ loses no digits."""
    m = dim - 1
    b = m / (2 * kappa + (4 * kappa**2 + m**2).sqrt())
    gamma = torch.distributions.Gamma(
        torch.full_like(kappa, m / 2), torch.ones_like(kappa), validate_args=False
    )
    angle, done = torch.zeros_like(kappa), torch.zeros_like(kappa, dtype=torch.bool)
    for _ in range(_ROUNDS):
        first, second = gamma.sample((2,))
        z = first / (first + second)  # Beta(m/2, m/2)
        denominator = 1 - z + b * z
        log_ratio = 2 * kappa * b * (1 / (1 + b) - z / denominator) + m * ((1 + b) / (2 * denominator)).log()
        angle = torch.where(done, angle, 2 * torch.atan2((b * z).sqrt(), (1 - z).sqrt()))
        done |= torch.rand_like(kappa).log() <= log_ratio
        if kappa.is_cpu and done.all():
            break
    return angle


@cache
def _quadrature() -> list[tuple[float, float]]:
    nodes, weights = np.polynomial.legendre.leggauss(_QUADRATURE_POINTS)
    return list(zip(((nodes + 1) / 2).tolist(), (weights / 2).tolist(), strict=True))


def _slope(angle: Tensor, kappa: Tensor, dim: int) -> Tensor:
    """dθ/dκ at a fixed quantile (Figurnov et al., 2018): −∫₀^θ (cos t − A) p(t) dt / p(θ).

    The integral over all angles is zero, so it is taken over the tail on θ's side of the mean,
    where the integrand has one sign and dies away within a few widths of the density.
    """
    mean = mean_resultant_length(kappa, dim)
    reach = _TAIL_WIDTHS / (kappa + dim).sqrt()
    span = torch.where(
        angle.cos() > mean, -torch.minimum(reach, angle), torch.minimum(reach, math.pi - angle)
    )
    total = torch.zeros_like(angle)
    for node, weight in _quadrature():
        t = angle + node * span
        log_density_ratio = -2 * kappa * ((t + angle) / 2).sin() * (node * span / 2).sin()
        if dim > 2:
            log_density_ratio += (dim - 2) * (t.sin() / angle.sin()).log()
        total += weight * (t.cos() - mean) * log_density_ratio.exp()
    return torch.where(span == 0, 0, total * span)


class _Angle(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kappa: Tensor, dim: int) -> Tensor:
        angle = _draw(kappa, dim)
        ctx.save_for_backward(angle, kappa)
        ctx.dim = dim
        return angle

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        angle, kappa = ctx.saved_tensors
        return grad * _slope(angle, kappa, ctx.dim), None


def sample_angle(kappa: Tensor, dim: int) -> Tensor:
    """One float64 angle for each element of `kappa`."""
    return _Angle.apply(kappa.double().contiguous(), dim)

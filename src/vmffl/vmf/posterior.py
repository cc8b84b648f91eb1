"""Comparing and fusing faces that are vMF distributions (HypersFace, appendices D and C)."""

import math

import torch
from torch import Tensor

from vmffl.vmf.normalizer import log_normalizer
from vmffl.vmf.sphere import split_direction

_SMALLEST_SQUARED_KAPPA = 1e-200  # This floor keeps the gradient finite for opposite faces.


def mutual_likelihood_score(
    mu1: Tensor, kappa1: Tensor | float, mu2: Tensor, kappa2: Tensor | float, radius: float = 64
) -> Tensor:
    """Return log p(z₁ = z₂) for two vMFs with unit means `mu` (..., d) and concentrations `kappa` (...).

    The arguments broadcast: `mu1[:, None], kappa1[:, None], mu2, kappa2` scores all pairs. The sphere's
    `radius` adds only the constant −d log r. The result is always float64, because scores lie near −1,000,
    where float32 would tie close ones.
    """
    mu1 = torch.as_tensor(mu1)
    mu2 = torch.as_tensor(mu2)
    if mu1.shape[-1] != mu2.shape[-1]:
        raise ValueError(f"mu1 has {mu1.shape[-1]} dimensions and mu2 has {mu2.shape[-1]}")
    cosine = torch.einsum("...d,...d->...", mu1.double(), mu2.double())
    return mutual_likelihood_from_cosine(cosine, kappa1, kappa2, mu1.shape[-1], radius)


def mutual_likelihood_from_cosine(
    cosine: Tensor, kappa1: Tensor | float, kappa2: Tensor | float, dim: int, radius: float = 64
) -> Tensor:
    """Return `mutual_likelihood_score` from μ₁ᵀμ₂, so that one matrix product can serve a block of pairs."""
    first = torch.as_tensor(kappa1, dtype=torch.float64, device=cosine.device)
    second = torch.as_tensor(kappa2, dtype=torch.float64, device=cosine.device)
    # The product of the two densities has the concentration ‖κ₁μ₁ + κ₂μ₂‖.
    squared_joint_kappa = (first - second).square() + 2 * first * second * (1 + cosine.double())
    joint_kappa = squared_joint_kappa.clamp_min(_SMALLEST_SQUARED_KAPPA).sqrt()
    separate = log_normalizer(first, dim) + log_normalizer(second, dim)
    return separate - log_normalizer(joint_kappa, dim) - dim * math.log(radius)


def fuse(mu: Tensor, kappa: Tensor) -> tuple[Tensor, Tensor]:
    """Fuse n observations of one identity into one vMF, and return its μ (..., d) and κ (...).

    `mu` is (..., n, d), and `kappa` is (..., n).

    The result can be fused again with further observations, and their order does not matter.
    Observations that cancel exactly give κ = 0 and the first one's direction.
    """
    mu = torch.as_tensor(mu)
    kappa = torch.as_tensor(kappa)
    if mu.dim() < 2 or mu.shape[:-1] != kappa.shape or mu.shape[-2] == 0:
        raise ValueError(
            f"expected mu (..., n, d) and kappa (..., n) with n ≥ 1, "
            f"not {tuple(mu.shape)} and {tuple(kappa.shape)}"
        )
    weighted_sum = (kappa.double().unsqueeze(-1) * mu.double()).sum(-2)
    direction, length = split_direction(weighted_sum)
    direction = torch.where(length.unsqueeze(-1) > 0, direction, mu[..., 0, :])
    return direction.to(mu.dtype), length.to(torch.promote_types(mu.dtype, torch.float32))

"""Comparing and fusing faces that are represented as vMF distributions (HypersFace, appendices D and C)."""

import math

import torch
from torch import Tensor

from vmffl.vmf.normalizer import log_normalizer
from vmffl.vmf.sphere import split_direction

_SMALLEST_SQUARED_KAPPA = 1e-200  # This floor keeps the gradient finite for opposite faces.


def mutual_likelihood_score(
    mu1: Tensor, kappa1: Tensor | float, mu2: Tensor, kappa2: Tensor | float, radius: float = 64
) -> Tensor:
    """Compute the mutual likelihood score (MLS) of two faces that are vMF distributions.

    The score is the log-likelihood that both faces have the same true embedding ("Hypersphere Face
    Uncertainty Learning", appendix D)::

        log C_d(κ₁) + log C_d(κ₂) − log C_d(‖κ₁μ₁ + κ₂μ₂‖) − d log r

    A higher score means a better match. The arguments are broadcast, so
    `mu1[:, None], kappa1[:, None], mu2, kappa2` scores all pairs.

    Args:
        mu1: The mean directions of the first faces, (..., d), of unit length.
        kappa1: Their concentrations, (...).
        mu2: The mean directions of the second faces, (..., d), of unit length.
        kappa2: Their concentrations, (...).
        radius: The radius r of the sphere. It only adds a constant to every score.

    Returns:
        The scores, (...). They are always float64, because typical scores lie near −1,000, where float32
        would round close ones to the same value.

    Raises:
        ValueError: `mu1` and `mu2` have different dimensions d.

    Example:
        >>> import torch
        >>> from vmffl.vmf import mutual_likelihood_score
        >>> mu, kappa = torch.eye(128)[:3], torch.full((3,), 200.0)
        >>> scores = mutual_likelihood_score(mu[:, None], kappa[:, None], mu, kappa)
        >>> scores.shape, scores.argmax(1).tolist()
        (torch.Size([3, 3]), [0, 1, 2])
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
    """Compute `mutual_likelihood_score` from the cosines of the mean directions.

    Use it when one matrix product has already given the cosines of many pairs. The first three arguments are
    broadcast.

    Args:
        cosine: The cosine μ₁ᵀμ₂ of each pair, (...).
        kappa1: The concentration of the first face of each pair, (...).
        kappa2: The concentration of the second face of each pair, (...).
        dim: The embedding dimension d.
        radius: The radius r of the sphere. It only adds the constant −d log r to every score.

    Returns:
        The scores, (...), in float64.

    Raises:
        ValueError: `dim` is below 2.
    """
    first = torch.as_tensor(kappa1, dtype=torch.float64, device=cosine.device)
    second = torch.as_tensor(kappa2, dtype=torch.float64, device=cosine.device)
    # The product of the two densities has the concentration ‖κ₁μ₁ + κ₂μ₂‖.
    squared_joint_kappa = (first - second).square() + 2 * first * second * (1 + cosine.double())
    joint_kappa = squared_joint_kappa.clamp_min(_SMALLEST_SQUARED_KAPPA).sqrt()
    separate = log_normalizer(first, dim) + log_normalizer(second, dim)
    return separate - log_normalizer(joint_kappa, dim) - dim * math.log(radius)


def fuse(mu: Tensor, kappa: Tensor) -> tuple[Tensor, Tensor]:
    """Fuse several observations of one identity into one vMF distribution.

    The result satisfies κμ = Σ κ_i μ_i ("Hypersphere Face Uncertainty Learning", appendix C), so an
    observation with a higher concentration has more weight. The result can be fused again with further
    observations, and their order does not matter.

    Args:
        mu: The mean directions of the n observations, (..., n, d), of unit length.
        kappa: Their concentrations, (..., n).

    Returns:
        The fused mean direction, (..., d), and its concentration, (...). Observations that cancel exactly
        give κ = 0 and the direction of the first one.

    Raises:
        ValueError: The shapes do not match, or n is 0.

    Example:
        >>> import torch
        >>> from vmffl.vmf import fuse
        >>> mu, kappa = fuse(torch.tensor([[1.0, 0.0], [0.0, 1.0]]), torch.tensor([30.0, 40.0]))
        >>> [round(value, 2) for value in mu.tolist()], round(kappa.item(), 2)
        ([0.6, 0.8], 50.0)
    """
    mu = torch.as_tensor(mu)
    kappa = torch.as_tensor(kappa)
    if mu.dim() < 2 or mu.shape[:-1] != kappa.shape or mu.shape[-2] == 0:
        raise ValueError(
            f"mu and kappa must have the shapes (..., n, d) and (..., n) with n ≥ 1, "
            f"not {tuple(mu.shape)} and {tuple(kappa.shape)}"
        )
    weighted_sum = (kappa.double().unsqueeze(-1) * mu.double()).sum(-2)
    direction, length = split_direction(weighted_sum)
    direction = torch.where(length.unsqueeze(-1) > 0, direction, mu[..., 0, :])
    return direction.to(mu.dtype), length.to(torch.promote_types(mu.dtype, torch.float32))

"""The loss that trains a κ head, which predicts a confidence for each face."""

import torch
from torch import Tensor

from vmffl.devices.hardware import has_float64
from vmffl.vmf.bessel import log_bessel_growth


def confidence_loss(kappa: Tensor, cosine: Tensor, dim: int) -> Tensor:
    """Compute the loss that trains a network to predict a concentration κ for each face.

    The loss is −κ μ_yᵀx − log C_d(κ) + log C_d(0) (Li et al., "Spherical Confidence Learning for Face
    Recognition", 2021). That is the negative log-likelihood of the identity's direction μ_y under a vMF
    distribution around the embedding x, relative to the uniform distribution. It is 0 at κ = 0, and smallest
    where the mean resultant length A_d(κ) equals the cosine.

    Args:
        kappa: The predicted concentration of each face, (N,).
        cosine: The cosine μ_yᵀx between each embedding and the mean direction of its identity, (N,).
        dim: The embedding dimension d.

    Returns:
        The loss of each face, (N,), in the dtype of `kappa`.

    Raises:
        ValueError: `dim` is below 2.
    """
    if dim < 2:
        raise ValueError(f"dim must be at least 2, not {dim}")
    # The form of the terms makes float32 enough, so a step need not leave a device that lacks float64.
    dtype = torch.float64 if has_float64(kappa.device) else torch.float32
    wide = kappa.to(dtype)
    loss = log_bessel_growth(wide, dim / 2 - 1) + wide * (1 - cosine.to(dtype))
    return loss.to(kappa.dtype)

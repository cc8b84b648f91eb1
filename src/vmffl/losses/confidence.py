"""The loss that trains a confidence head to predict each face's κ."""

from torch import Tensor

from vmffl.vmf import log_normalizer


def confidence_loss(kappa: Tensor, cosine: Tensor, dim: int) -> Tensor:
    """Return −log vMF(μ_y | x, κ) for each face (Li et al., "Spherical Confidence Learning", 2021).

    It is measured from the uniform distribution, so it is 0 at κ = 0, and smallest where A_d(κ) = cosine.

    Args:
        kappa: each face's predicted concentration, (N,).
        cosine: μ_yᵀx, each face's cosine with the mean direction of its identity, (N,).
        dim: the embedding dimension d.
    """
    kappa64 = kappa.double()
    loss = log_normalizer(0.0, dim) - log_normalizer(kappa64, dim) - kappa64 * cosine
    return loss.to(kappa.dtype)

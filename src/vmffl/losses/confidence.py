from torch import Tensor

from vmffl.vmf import log_normalizer


def confidence_loss(kappa: Tensor, cosine: Tensor, dim: int) -> Tensor:
    """−log vMF(μ_y | x, κ) per face, given cosine = μ_yᵀx (Li et al., "Spherical Confidence Learning", 2021).

    It is measured from the uniform distribution, so it is 0 at κ = 0, and least where A_d(κ) = cosine.
    """
    exact = kappa.double()
    return (log_normalizer(0.0, dim) - log_normalizer(exact, dim) - exact * cosine).to(kappa.dtype)

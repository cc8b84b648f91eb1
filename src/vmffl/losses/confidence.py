"""The loss that trains a κ head, which predicts a confidence for each face."""

from torch import Tensor

from vmffl.vmf import log_normalizer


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
    kappa64 = kappa.double()
    loss = log_normalizer(0.0, dim) - log_normalizer(kappa64, dim) - kappa64 * cosine
    return loss.to(kappa.dtype)

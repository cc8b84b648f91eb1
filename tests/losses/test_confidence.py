"""The loss of a κ head."""

import pytest
import torch

from vmffl.losses import confidence_loss
from vmffl.vmf import estimate_kappa


@pytest.mark.parametrize("dim", [3, 512])
def test_the_confidence_loss_is_least_at_the_maximum_likelihood_kappa(dim):
    cosine = torch.tensor([0.1, 0.6, 0.95], dtype=torch.float64)
    kappa = estimate_kappa(cosine, dim).requires_grad_()
    values = confidence_loss(kappa, cosine, dim)
    assert torch.autograd.grad(values.sum(), kappa)[0].abs().max() < 1e-10
    assert (values < confidence_loss(1.1 * kappa, cosine, dim)).all()

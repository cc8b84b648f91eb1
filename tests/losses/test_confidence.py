"""The loss of a κ head."""

import mpmath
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


@pytest.mark.parametrize("dim", [2, 3, 64, 512, 4096])
@pytest.mark.parametrize(("has_float64", "error"), [(True, 1e-7), (False, 5e-5)])
def test_the_confidence_loss_and_its_gradient_are_mpmaths(monkeypatch, dim, has_float64, error):
    monkeypatch.setattr("vmffl.losses.confidence.has_float64", lambda device: has_float64)
    kappa = torch.logspace(-2, 4, 13).requires_grad_()
    values = confidence_loss(kappa, torch.full((13,), 0.75), dim)
    (gradients,) = torch.autograd.grad(values.sum(), kappa)
    for one, value, gradient in zip(kappa.tolist(), values.tolist(), gradients.tolist(), strict=True):
        with mpmath.workdps(30):  # I_ν(κ) / κ^ν is proportional to this function.
            growth, next_growth = (
                mpmath.hyp0f1(dim / 2 + step, mpmath.mpf(one) ** 2 / 4, maxterms=10**5) for step in (0, 1)
            )
            assert value == pytest.approx(float(mpmath.log(growth) - 0.75 * one), rel=error, abs=error)
            assert gradient == pytest.approx(
                float(one / dim * next_growth / growth - 0.75), abs=error / 50 + 1e-7
            )

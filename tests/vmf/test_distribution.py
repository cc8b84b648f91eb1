import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch.distributions import kl_divergence

from vmffl.vmf import VonMisesFisher, mean_resultant_length


def direction(*shape):
    return torch.nn.functional.normalize(torch.randn(*shape, dtype=torch.float64), dim=-1)


@pytest.mark.parametrize(("dim", "kappa"), [(2, 0.5), (3, 10), (20, 300)])
def test_density_and_entropy_equal_scipy(dim, kappa):
    loc = direction(dim)
    points = direction(9, dim)
    ours = VonMisesFisher(loc, kappa)
    theirs = stats.vonmises_fisher(loc.numpy(), kappa)
    np.testing.assert_allclose(ours.log_prob(points), theirs.logpdf(points.numpy()), rtol=1e-10)
    assert ours.entropy().item() == pytest.approx(theirs.entropy(), rel=1e-10)


@pytest.mark.parametrize("kappa", [0, 0.3, 50, 1e9])
def test_samples_on_the_2_sphere_follow_the_closed_form(kappa, device):
    loc = direction(3).to(device)
    gap = ((VonMisesFisher(loc, kappa).sample((4000,)) - loc).square().sum(1) / 2).cpu().numpy()
    uniform = np.expm1(-kappa * gap) / math.expm1(-2 * kappa) if kappa else gap / 2
    assert stats.kstest(uniform, "uniform").pvalue > 0.001


@pytest.mark.parametrize(
    ("dim", "kappa"), [(2, 1.0), (5, 0.0), (5, 2.0), (3, 1e4), (512, 16.0), (512, 2000.0)]
)
def test_the_kappa_gradient_is_unbiased(dim, kappa):
    loc = direction(dim)
    each = torch.full((8000,), kappa, dtype=torch.float64, requires_grad=True)
    cosines = VonMisesFisher(loc, each).rsample() @ loc
    (found,) = torch.autograd.grad(cosines.sum(), each)
    mean = mean_resultant_length(each[:1], dim)
    (wanted,) = torch.autograd.grad(mean, each)
    for samples, truth in (cosines, mean), (found, wanted[0]):
        assert (samples.mean() - truth).abs() < 4 * samples.std() / len(samples) ** 0.5
    assert found.std() / len(found) ** 0.5 < 0.02 * wanted[0]  # so the bound above is a tight one


@pytest.mark.parametrize("dim", [2, 3, 8])
def test_the_direction_gradient_is_unbiased(dim):
    raw = direction(dim).requires_grad_()
    target = direction(dim)
    distribution = VonMisesFisher(raw / raw.norm(), 3.0)
    (found,) = torch.autograd.grad((distribution.rsample((40_000,)) @ target).mean(), raw, retain_graph=True)
    (wanted,) = torch.autograd.grad(distribution.mean @ target, raw)
    torch.testing.assert_close(found, wanted, atol=0.02, rtol=0)


def test_kl_and_entropy_equal_monte_carlo_at_512_dimensions():
    p = VonMisesFisher(direction(512), 400.0)
    q = VonMisesFisher(direction(512), 90.0)
    points = p.sample((4000,))
    for estimate, value in (
        (p.log_prob(points) - q.log_prob(points), kl_divergence(p, q)),
        (-p.log_prob(points), p.entropy()),
    ):
        assert (estimate.mean() - value).abs() < 4 * estimate.std() / 4000**0.5
    assert kl_divergence(p, p) == 0


def test_shapes_follow_torch():
    distribution = VonMisesFisher(direction(4, 1, 6).float(), torch.rand(3)).expand((2, 4, 3))
    sample = distribution.sample((5,))
    assert sample.shape == (5, 2, 4, 3, 6)
    assert sample.dtype == torch.float32
    assert distribution.log_prob(sample).shape == (5, 2, 4, 3)
    assert distribution.mode.shape == distribution.mean.shape == (2, 4, 3, 6)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="an older torch lacks a meta kernel")
def test_sampling_reads_nothing_on_the_host():
    kappa = torch.empty(3, device="meta", requires_grad=True)
    VonMisesFisher(torch.empty(3, 8, device="meta"), kappa, validate_args=False).rsample().sum().backward()
    assert kappa.grad.shape == (3,)


@pytest.mark.parametrize(("loc", "kappa"), [([2.0, 0.0], 1.0), ([1.0, 0.0], -1.0), ([1.0], 1.0)])
def test_bad_parameters_are_refused(loc, kappa):
    with pytest.raises(ValueError, match=r"loc|concentration"):
        VonMisesFisher(torch.tensor(loc), kappa, validate_args=True)

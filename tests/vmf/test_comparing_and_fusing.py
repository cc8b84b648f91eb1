import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from vmffl.vmf import fuse, mutual_likelihood_score


def directions(*shape):
    return torch.nn.functional.normalize(torch.randn(*shape, dtype=torch.float64), dim=-1)


@pytest.mark.parametrize("kappas", [(0.5, 3.0), (20.0, 8.0)])
def test_the_score_is_the_integral_of_both_densities(kappas):
    mu = directions(2, 3)
    polar, azimuth = np.meshgrid(np.linspace(0, math.pi, 401), np.linspace(0, 2 * math.pi, 401))
    points = np.stack(
        [np.sin(polar) * np.cos(azimuth), np.sin(polar) * np.sin(azimuth), np.cos(polar)], axis=-1
    )
    product = np.prod(
        [stats.vonmises_fisher(m.numpy(), k).pdf(points) for m, k in zip(mu, kappas, strict=True)], 0
    )
    integral = integrate.simpson(integrate.simpson(product * np.sin(polar), polar[0]), azimuth[:, 0])
    assert mutual_likelihood_score(mu[0], kappas[0], mu[1], kappas[1], radius=1) == pytest.approx(
        math.log(integral)
    )
    assert mutual_likelihood_score(mu[0], kappas[0], mu[1], kappas[1]) == pytest.approx(
        math.log(integral / 64**3)
    )


def test_float32_inputs_keep_their_ranking():
    angles = torch.linspace(1.0, 1.001, 500)
    others = torch.nn.functional.pad(torch.stack([angles.cos(), angles.sin()], dim=1), (0, 510))
    kappa = torch.full((500,), 10.0)
    scores = mutual_likelihood_score(torch.eye(512)[:2, None], kappa[:2, None], others, kappa)
    assert scores.shape == (2, 500)
    assert (scores[0].diff() < 0).all()


def test_opposite_faces_have_a_finite_gradient():
    kappa = torch.tensor(5.0, requires_grad=True)
    mutual_likelihood_score(torch.eye(4)[0], kappa, -torch.eye(4)[0], kappa).backward()
    assert kappa.grad.isfinite()


@given(st.permutations(range(6)))
def test_fusing_one_at_a_time_in_any_order_equals_fusing_at_once(order):
    mu = directions(6, 9)
    kappa = 100 * torch.rand(6, dtype=torch.float64)
    total = (kappa[:, None] * mu).sum(0)
    running = mu[order[0]], kappa[order[0]]
    for index in order[1:]:
        running = fuse(torch.stack([running[0], mu[index]]), torch.stack([running[1], kappa[index]]))
    torch.testing.assert_close(running, (total / total.norm(), total.norm()))
    torch.testing.assert_close(fuse(mu, kappa), running)


def test_observations_that_cancel():
    mu, kappa = fuse(torch.tensor([[1.0, 0], [-1, 0]]), torch.tensor([3.0, 3]))
    assert mu.norm() == 1
    assert kappa == 0

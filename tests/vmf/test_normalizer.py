import math

import mpmath
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vmffl.vmf import estimate_kappa, log_normalizer, mean_resultant_length

DIMS = [2, 3, 5, 16, 63, 64, 65, 66, 67, 128, 512, 4096]
KAPPAS = [0, 1e-8, 1e-3, 0.5, 2, 12.8, 30, 100, 700, 4000, 1e5, 1e7, 1e9]
dims = st.integers(2, 600)
kappas = st.floats(-6, 9).map(lambda power: 10.0**power)


def exact(kappa, dim):
    """log C, A and dA/dκ."""
    with mpmath.workdps(60):
        order = mpmath.mpf(dim) / 2 - 1
        kappa = mpmath.mpf(kappa)
        if kappa == 0:
            return float(mpmath.loggamma(order + 1) - mpmath.log(2 * mpmath.pi ** (order + 1))), 0.0, 1 / dim
        low, high = (mpmath.besseli(order + step, kappa, maxterms=10**6, maxprec=10**5) for step in (0, 1))
        log_c = order * mpmath.log(kappa) - (order + 1) * mpmath.log(2 * mpmath.pi) - mpmath.log(low)
        return float(log_c), float(high / low), float(1 - (high / low) ** 2 - (dim - 1) * high / low / kappa)


def error(found, wanted):
    return abs(found - wanted) / max(1, abs(wanted))


@pytest.mark.parametrize("dim", DIMS)
def test_values_and_two_derivatives_equal_mpmath(dim, device):
    kappa = torch.tensor(KAPPAS, dtype=torch.float64, device=device, requires_grad=True)
    log_c = log_normalizer(kappa, dim)
    (first,) = torch.autograd.grad(log_c.sum(), kappa, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), kappa)
    for index, value in enumerate(KAPPAS):
        wanted = exact(value, dim)
        assert error(log_c[index].item(), wanted[0]) < 1e-11
        assert mean_resultant_length(kappa, dim)[index].item() == pytest.approx(wanted[1], rel=1e-12, abs=0)
        assert -first[index].item() == pytest.approx(wanted[1], rel=1e-12, abs=0)
        assert -second[index].item() == pytest.approx(wanted[2], rel=1e-9, abs=0)


@given(dims, kappas)
def test_float32_is_as_exact_as_it_can_be(dim, kappa):
    narrow = torch.tensor(kappa, dtype=torch.float32)
    found = log_normalizer(narrow, dim), mean_resultant_length(narrow, dim)
    assert all(value.dtype == torch.float32 for value in found)
    assert all(
        error(value.item(), wanted) < 1e-6
        for value, wanted in zip(found, exact(narrow.item(), dim), strict=False)
    )


@pytest.mark.parametrize("dim", DIMS)
def test_the_inverse_makes_the_round_trip(dim, device):
    near_one = 1 - torch.logspace(-15, -1, 50, dtype=torch.float64)
    r_bar = torch.cat([torch.linspace(0, 0.99, 200, dtype=torch.float64), near_one]).to(device)
    assert (mean_resultant_length(estimate_kappa(r_bar, dim), dim) - r_bar).abs().max() < 1e-12


@pytest.mark.parametrize("function", [log_normalizer, mean_resultant_length, estimate_kappa])
@pytest.mark.parametrize("dim", [2, 5, 512])
def test_gradcheck(function, dim):
    values = torch.tensor([0.05, 0.4, 0.9], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: function(x, dim), values)
    assert torch.autograd.gradgradcheck(lambda x: function(x, dim), values)


def test_edges():
    assert estimate_kappa(1.0, 8) == math.inf
    assert estimate_kappa(0.0, 8) == 0
    assert mean_resultant_length(math.inf, 8) == 1
    assert log_normalizer(-1.0, 8).isnan()
    with pytest.raises(ValueError, match="at least 2"):
        log_normalizer(1.0, 1)


def test_large_strided_batches_equal_single_values():
    kappa = (100 * torch.rand(400, 300, dtype=torch.float64)).T
    assert log_normalizer(kappa, 9)[17, 399] == log_normalizer(kappa[17, 399], 9)


@pytest.mark.parametrize("function", [log_normalizer, mean_resultant_length, estimate_kappa])
def test_no_value_is_read_on_the_host(function):
    values = torch.empty(3, 4, device="meta", requires_grad=True)  # reading a meta tensor raises
    function(values, 16).sum().backward()
    assert values.grad.shape == (3, 4)

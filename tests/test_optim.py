import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vmffl.optim import Muon, SparseRowSGD, orthogonalised


@given(st.integers(1, 24), st.integers(1, 24), st.integers(-8, 8), st.integers(0, 99))
def test_singular_vectors_are_kept_and_the_values_levelled(rows, columns, exponent, seed):
    torch.manual_seed(seed)
    left, _, right = torch.linalg.svd(torch.randn(rows, columns, dtype=torch.float64), full_matrices=False)
    values = torch.logspace(exponent, exponent - 1, len(right), dtype=torch.float64)
    found = left.T @ orthogonalised(left * values @ right) @ right.T
    torch.testing.assert_close(found, found.diag().diag())
    assert 0.65 < found.diag().min() <= found.diag().max() < 1.25


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_convolution_moves_as_its_matrix_does_under_torchs_muon(layout, device):
    start = torch.randn(6, 4, 3, 3, device=device)
    kernel = torch.nn.Parameter(start.clone(memory_format=layout))
    matrix = torch.nn.Parameter(start.flatten(1).clone())
    settings = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.2}
    ours = Muon([kernel], **settings)
    theirs = torch.optim.Muon([matrix], ns_steps=4, **settings)
    for grad in torch.randn(5, *start.shape, device=device):
        kernel.grad = grad.clone(memory_format=layout)
        matrix.grad = grad.flatten(1)
        ours.step()
        theirs.step()
    torch.testing.assert_close(kernel.flatten(1), matrix, atol=5e-3, rtol=0)  # torch's works in bf16


@pytest.mark.parametrize("shape", [(4, 9), (9, 4)])
def test_a_step_is_the_polynomial_on_the_singular_values(shape):
    weight = torch.nn.Parameter(torch.randn(shape, dtype=torch.float64))
    optimizer = Muon([weight], 0.1, 0.8, 0.2)
    wanted = weight.detach().clone()
    velocity = 0
    optimizer.grad_scale = torch.tensor(1.0)
    for grad in torch.randn(3, *shape, dtype=torch.float64):
        weight.grad = grad * optimizer.grad_scale.mul_(4)
        optimizer.step()
        velocity = 0.8 * velocity + grad
        left, values, right = torch.linalg.svd(grad + 0.8 * velocity, full_matrices=False)
        values = values / values.norm()
        for _ in range(4):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        wanted = (1 - 0.1 * 0.2) * wanted - 0.1 * left * values @ right
    torch.testing.assert_close(weight.detach(), wanted)


def test_an_overflowed_step_changes_nothing_and_a_zero_gradient_only_decays():
    weight = torch.nn.Parameter(torch.ones(3, 4))
    optimizer = Muon([weight], lr=0.5, weight_decay=0.5)
    for grad, overflowed, expected in (torch.nan, 1.0, 1.0), (0.0, 0.0, 0.75):
        weight.grad = torch.full((3, 4), grad)
        optimizer.found_inf = torch.tensor(overflowed)
        optimizer.step()
        assert (weight == expected).all()


def test_a_bias_is_refused():
    with pytest.raises(ValueError, match="another optimiser"):
        Muon(torch.nn.Linear(2, 2).parameters(), lr=0.1)


def test_sparse_sgd_is_sgd_on_the_touched_rows_and_leaves_the_rest(device):
    weight = torch.randn(6, 3, device=device, requires_grad=True)
    rows = [row.clone().requires_grad_() for row in weight.detach()]
    settings = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}
    ours = SparseRowSGD([weight], **settings)
    theirs = torch.optim.SGD(rows, **settings)
    for passes in [[0, 1]], [[1, 2], [2, 3]], [[0]]:
        for touched in passes:
            torch.nn.functional.embedding(
                torch.tensor(touched, device=device), weight, sparse=True
            ).sin().sum().backward()
            torch.stack([rows[row] for row in touched]).sin().sum().backward()
        for optimizer in ours, theirs:
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(weight, torch.stack(rows))

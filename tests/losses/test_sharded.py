"""The sharded loss in one process. `sampled_ranks.py` runs it in several."""

import pytest
import torch
from helpers import naive_loss

from vmffl.losses import ShardedVMFMixtureLoss

LABELS = torch.tensor([29, 0, 11])


def test_a_sampled_step_is_the_plain_loss_over_the_sampled_classes(device):
    loss = ShardedVMFMixtureLoss(6, 100, 9.0, sample_rate=0.2).to(device)
    features = torch.randn(4, 6, device=device)
    labels = torch.tensor([99, 0, 41, 41], device=device)
    value = loss(features, labels)
    value.backward()
    grad = loss.weight.grad.coalesce()
    rows = grad.indices()[0]
    assert len(rows) == 20
    assert {0, 41, 99} <= set(rows.tolist())
    weight = loss.weight.detach()[rows].requires_grad_()
    wanted = naive_loss(features, weight, 9, torch.searchsorted(rows, labels))
    torch.testing.assert_close(value, wanted)
    torch.testing.assert_close(grad.values(), torch.autograd.grad(wanted, weight)[0])
    torch.testing.assert_close(loss.eval()(features, labels), naive_loss(features, loss.weight, 9, labels))


def hessian(function):
    return torch.func.jacrev(torch.func.grad(function))


def test_the_plain_path_has_the_second_derivatives_of_the_naive_formula():
    loss = ShardedVMFMixtureLoss(4, 30, 5.0, fused=False, label_smoothing=0.1)
    features = torch.randn(3, 4)
    found = hessian(lambda rows: loss(rows, LABELS))(features)
    wanted = hessian(lambda rows: naive_loss(rows, loss.weight, 5, LABELS, label_smoothing=0.1))
    torch.testing.assert_close(found, wanted(features))


def test_the_plain_path_is_the_naive_formula_over_the_sampled_classes():
    loss = ShardedVMFMixtureLoss(4, 30, 5.0, fused=False, sample_rate=0.3)
    features = torch.randn(3, 4)
    value = loss(features, LABELS)
    value.backward()
    rows = loss.weight.grad.coalesce().indices()[0]
    wanted = naive_loss(features, loss.weight[rows], 5, torch.searchsorted(rows, LABELS))
    torch.testing.assert_close(value, wanted)


@pytest.mark.parametrize("sample_rate", [0.3, 1])
def test_it_names_its_local_and_its_sparse_parameters(sample_rate):
    loss = ShardedVMFMixtureLoss(4, 30, learn_kappa=True, sample_rate=sample_rate)
    loss(torch.randn(3, 4), LABELS).backward()
    assert set(loss.local_parameters()) == {loss.weight}
    assert set(loss.sparse_parameters()) == {weight for weight in loss.parameters() if weight.grad.is_sparse}

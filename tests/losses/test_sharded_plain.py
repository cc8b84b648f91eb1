"""The sharded loss with `fused=False`, in one process. `sampled_ranks.py` runs it in several."""

import torch
from helpers import naive_loss

from vmffl.losses import ShardedVMFMixtureLoss

LABELS = torch.tensor([29, 0, 11])


def hessian(function):
    return torch.func.jacrev(torch.func.grad(function))


def test_it_has_the_second_derivatives_of_the_naive_formula():
    loss = ShardedVMFMixtureLoss(4, 30, 5.0, fused=False, label_smoothing=0.1)
    features = torch.randn(3, 4)
    found = hessian(lambda rows: loss(rows, LABELS))(features)
    wanted = hessian(lambda rows: naive_loss(rows, loss.weight, 5, LABELS, label_smoothing=0.1))
    torch.testing.assert_close(found, wanted(features))


def test_it_is_the_naive_formula_over_the_sampled_classes():
    loss = ShardedVMFMixtureLoss(4, 30, 5.0, fused=False, sample_rate=0.3)
    features = torch.randn(3, 4)
    value = loss(features, LABELS)
    value.backward()
    rows = loss.weight.grad.coalesce().indices()[0]
    wanted = naive_loss(features, loss.weight[rows], 5, torch.searchsorted(rows, LABELS))
    torch.testing.assert_close(value, wanted)

import pytest
import torch
from helpers import naive_loss

from vmffl.losses import ShardedVMFMixtureLoss, confidence_loss
from vmffl.optim import SparseRowSGD
from vmffl.vmf import estimate_kappa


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


@pytest.mark.parametrize("dim", [3, 512])
def test_the_confidence_loss_is_least_at_the_maximum_likelihood_kappa(dim):
    cosine = torch.tensor([0.1, 0.6, 0.95], dtype=torch.float64)
    kappa = estimate_kappa(cosine, dim).requires_grad_()
    values = confidence_loss(kappa, cosine, dim)
    assert torch.autograd.grad(values.sum(), kappa)[0].abs().max() < 1e-10
    assert (values < confidence_loss(1.1 * kappa, cosine, dim)).all()

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vmffl.losses import L2SoftmaxLoss, SoftmaxCenterLoss, SoftmaxLoss, TripletLoss


def naive_softmax(loss, features, labels):
    shares = (features @ loss.weight.T + loss.bias).exp()
    return -(shares[range(len(labels)), labels] / shares.sum(1)).log().mean()


@pytest.mark.parametrize("kappa", [None, 1, 16])
def test_the_softmax_forms(kappa):
    loss = (SoftmaxLoss(4, 6) if kappa is None else L2SoftmaxLoss(4, 6, kappa)).double()
    torch.nn.init.normal_(loss.bias)
    features = torch.randn(5, 4, dtype=torch.float64)
    labels = torch.tensor([0, 5, 5, 2, 1], dtype=torch.int32)
    scaled = features if kappa is None else kappa * features / features.norm(dim=1, keepdim=True)
    torch.testing.assert_close(loss(features, labels), naive_softmax(loss, scaled, labels))


def test_center_loss_has_the_value_of_eq_16_and_its_authors_update():
    loss = SoftmaxCenterLoss(4, 3, 0.1).double()
    labels = torch.tensor([0, 2, 2, 2])
    features = torch.randn(4, 4, dtype=torch.float64, requires_grad=True)
    wanted = (
        naive_softmax(loss, features, labels) + 0.1 * (features - loss.centers[labels]).square().sum() / 8
    )
    found = loss(features, labels)
    found.backward()
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(features.grad, torch.autograd.grad(wanted, features)[0])
    for identity, center in enumerate(loss.centers):
        own = features[labels == identity]
        torch.testing.assert_close(loss.centers.grad[identity], (center - own).sum(0) / (1 + len(own)))


@given(st.lists(st.integers(0, 3), min_size=1, max_size=9))
def test_triplet_loss_equals_a_search_of_every_triplet(labels):
    features = torch.randn(len(labels), 3, dtype=torch.float64, requires_grad=True)
    units = features / features.norm(dim=1, keepdim=True)
    terms = []
    for anchor, positive in itertools.permutations(range(len(labels)), 2):
        distances = (units - units[anchor]).square().sum(1)
        negatives = [distances[n] for n, label in enumerate(labels) if label != labels[anchor]]
        if labels[anchor] == labels[positive] and negatives:
            negative = min((d for d in negatives if d > distances[positive]), default=max(negatives))
            terms.append((distances[positive] - negative + 0.7).clamp_min(0))
    wanted = torch.stack(terms).mean() if terms else 0 * features.sum()
    found = TripletLoss(0.7)(features, torch.tensor(labels))
    torch.testing.assert_close(*((value, *torch.autograd.grad(value, features)) for value in (found, wanted)))

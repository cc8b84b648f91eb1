"""Storing a class prior, and fitting κ. `test_vmf_mixture.py` checks the loss's values with a prior."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from helpers import naive_loss
from scipy.optimize import minimize_scalar

from vmffl import VMFMixtureLoss
from vmffl.losses import ArcFace, ShardedVMFMixtureLoss, vmf_mixture
from vmffl.vmf import VonMisesFisher

COUNTS = torch.tensor([400, 100, 30, 10, 3, 1])


def drawn_from(loss, kappa, labels):
    return VonMisesFisher(F.normalize(loss.weight.detach()[labels]), kappa).sample()


def test_a_state_without_a_prior_loads_and_leaves_the_prior():
    saved = torch.nn.Sequential(VMFMixtureLoss(4, 6)).state_dict()
    assert list(saved) == ["0.weight", "0.raw_kappa"]
    loss = VMFMixtureLoss(4, 6, class_prior=COUNTS)
    torch.nn.Sequential(loss).load_state_dict(saved)
    assert loss.weight.equal(saved["0.weight"])
    torch.testing.assert_close(loss.log_prior.exp(), COUNTS / COUNTS.sum())
    assert list(saved) == ["0.weight", "0.raw_kappa"]


def test_a_saved_prior_replaces_the_present_one():
    loss = VMFMixtureLoss(4, 6, class_prior=[1] * 6)
    loss.load_state_dict(VMFMixtureLoss(4, 6, class_prior=COUNTS).state_dict())
    torch.testing.assert_close(loss.log_prior.exp(), COUNTS / COUNTS.sum())


def test_a_loss_that_was_pickled_before_priors_existed_still_runs():
    loss = VMFMixtureLoss(4, 6)
    del loss._buffers["log_prior"]
    features = torch.randn(6, 4)
    found = pickle.loads(pickle.dumps(loss))(features, torch.arange(6))
    torch.testing.assert_close(found, naive_loss(features, loss.weight, loss.kappa, torch.arange(6)))


@pytest.mark.parametrize("is_fused", [True, False])
def test_a_float64_prior_leaves_the_loss_in_float32_under_autocast(is_fused, device):
    loss = VMFMixtureLoss(8, 6, class_prior=COUNTS.double().numpy(), fused=is_fused).to(device)
    features = torch.randn(6, 8, device=device)
    labels = torch.arange(6, device=device)
    with torch.autocast(device, torch.bfloat16):
        found = loss(features, labels)
    wanted = naive_loss(features, loss.weight, loss.kappa, labels, log_prior=COUNTS.log().to(device))
    torch.testing.assert_close(found, wanted, atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("create", "options"),
    [
        (VMFMixtureLoss, {}),
        (VMFMixtureLoss, {"fused": False, "learn_kappa": True}),
        (VMFMixtureLoss, {"margin": ArcFace(), "label_smoothing": 0.3, "class_weight": COUNTS}),
        (VMFMixtureLoss, {"sub_centers": 2}),
        (ShardedVMFMixtureLoss, {"sample_rate": 0.3}),
    ],
)
@pytest.mark.parametrize("balanced", [False, True])
def test_kappa_is_the_maximum_that_scipy_finds(create, options, balanced, monkeypatch, device):
    monkeypatch.setattr(vmf_mixture, "_FIT_BLOCK_ROWS", 2)  # So that a sample would leave classes out.
    loss = create(5, 6, class_prior=COUNTS, **options)
    labels = torch.arange(30) % 6
    features = drawn_from(loss, 4.0, labels * loss.sub_centers)
    labels[0] = -100
    cosines = F.normalize(features).double() @ F.normalize(loss.weight.detach()).double().T
    log_prior = 0 if balanced else COUNTS.log()

    def cross_entropy(kappa):
        logits = (kappa * cosines).view(30, 6, -1).logsumexp(2)
        return F.cross_entropy(logits + log_prior, labels).item()

    wanted = minimize_scalar(cross_entropy, bounds=(0.01, 100)).x
    found = loss.to(device).fit_kappa(features.to(device), labels.to(device), balanced=balanced)
    assert found == pytest.approx(wanted, rel=3e-3)
    assert loss.kappa.item() == found
    assert loss.training


def test_it_recovers_the_kappa_of_a_long_tailed_mixture():
    loss = VMFMixtureLoss(16, 6, kappa=64, class_prior=COUNTS)
    labels = torch.multinomial(COUNTS.float(), 20_000, replacement=True)
    assert loss.fit_kappa(drawn_from(loss, 8.0, labels), labels) == pytest.approx(8, rel=0.04)


@pytest.mark.parametrize("count", [6, 6000])
def test_separated_classes_give_an_error_probability_that_falls_with_their_number(count):
    loss = VMFMixtureLoss(32, 6)
    labels = torch.arange(count) % 6
    features = drawn_from(loss, 1000.0, labels)
    loss.fit_kappa(features, labels)
    error_probability = 1 - loss.logits(features).double().softmax(1).amax(1).mean().item()
    assert error_probability == pytest.approx(1 / (2 * count), rel=0.1)


@pytest.mark.parametrize(
    ("features", "labels", "message"),
    [
        ([[1.0, 0], [torch.nan, 1]], [0, 1], "row 1 of the features is not finite"),
        ([[1.0, 0]], [-100], "at least one feature"),
        ([[1.0, 0]], [2], "label 2 is out of range"),
    ],
)
def test_bad_input_leaves_kappa_as_it_was(features, labels, message):
    loss = VMFMixtureLoss(2, 2, kappa=7)
    with pytest.raises(ValueError, match=message):
        loss.fit_kappa(torch.tensor(features), torch.tensor(labels))
    assert loss.kappa == 7

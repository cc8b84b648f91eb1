"""The loss with `label_noise=True`. `sampled_ranks.py` runs it in several processes."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import naive_loss
from scipy.special import expit, logit
from scipy.stats import norm

from vmffl import VMFMixtureLoss
from vmffl.losses import CosFace, ShardedVMFMixtureLoss
from vmffl.optim import SparseRowSGD


def noisy_set(counts, share, dim=32, spread=0.12):
    """Return inputs, their true classes, and labels of which about `share` are wrong."""
    classes = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    inputs = F.normalize(torch.randn(len(counts), dim))[classes] + spread * torch.randn(len(classes), dim)
    others = (classes + torch.randint(1, len(counts), classes.shape)) % len(counts)
    return inputs, classes, torch.where(torch.rand(classes.shape) < share, others, classes)


def fit(loss, inputs, labels, network=None, steps=150):
    network = network or torch.nn.Identity()
    if getattr(loss, "sample_rate", 1) < 1:
        optimizer = SparseRowSGD([loss.weight], 0.3)
    else:
        optimizer = torch.optim.Adam([*network.parameters(), *loss.parameters()], 0.01)
    for rows in torch.randint(len(labels), (steps, 64)):
        optimizer.zero_grad()
        loss(network(inputs[rows]), labels[rows]).backward()
        optimizer.step()
    return loss


@pytest.fixture
def trained():
    inputs, _, labels = noisy_set([30] * 10, 0.3)
    loss = fit(VMFMixtureLoss(32, 10, 16, label_noise=True), inputs, labels, steps=60)
    return loss, inputs[::5], labels[::5]


def test_every_step_equals_the_formulas_of_the_manual():
    inputs, classes, labels = noisy_set([40] * 7, 0.3, dim=8)
    labels[::9] = -100
    loss = VMFMixtureLoss(8, 7, 9, reduction="none", label_noise=True).double()
    inputs = inputs.double()
    loss.fit_directions(inputs, classes)
    cosines = (F.normalize(inputs) @ F.normalize(loss.weight.detach()).T).numpy()
    cosines -= cosines.mean(1, keepdims=True)
    plain = naive_loss(inputs, loss.weight, 9, labels, reduction="none").detach().numpy()

    # The history starts with a negligible example, of which a fifth is wrong.
    age, right, own, other = np.array([[1e-3], [0.8], [0], [0]])
    class_trust = np.zeros(7)
    for step, rows in enumerate(torch.randint(280, (25, 50)).numpy()):
        found = loss(inputs[rows], labels[rows]).detach().numpy()
        is_counted = labels[rows].numpy() >= 0
        rows = rows[is_counted]
        y = labels[rows].numpy()
        c = cosines[rows, y]
        right_mean = np.average(own, weights=age * right)
        wrong_mean = np.average(other, weights=age * right)
        deviation = max(np.cov(other, aweights=age * right, ddof=0), 1e-6) ** 0.5
        log_odds = norm.logpdf(c, right_mean, deviation) - norm.logpdf(c, wrong_mean, deviation)
        log_odds += logit(np.average(right, weights=age))
        trust = expit(log_odds / 2 - 2)
        for label in set(y):
            kept = math.exp(-np.sum(y == label) / 10)
            class_trust[label] = kept * class_trust[label] + (1 - kept) * trust[y == label].mean()
        weights = np.maximum(trust / class_trust[y], 1 - 10 * class_trust[y]).clip(max=1)
        np.testing.assert_allclose(found[is_counted], weights * plain[rows], rtol=1e-5, atol=1e-9)
        assert not found[~is_counted].any()

        age = np.append(age * math.exp(-len(rows) / 400), np.ones(len(rows)))
        right = np.append(right, expit(log_odds).clip(min=1e-4))
        own = np.append(own, c)
        other = np.append(other, cosines[rows, (y + 1 + step * 104_729 % 6) % 7])
        assert loss.noise_rate.item() == pytest.approx(1 - np.average(right, weights=age), rel=1e-5)
    assert weights.min() < 0.2


@pytest.mark.parametrize("share", [0, 0.4])
@pytest.mark.parametrize(
    ("create", "classes", "options"),
    [
        (VMFMixtureLoss, 20, {"margin": CosFace(0.25)}),
        (VMFMixtureLoss, 20, {}),
        (VMFMixtureLoss, 4, {"fused": False, "label_smoothing": 0.1}),
        (ShardedVMFMixtureLoss, 100, {"sample_rate": 0.7, "margin": CosFace(0.25)}),
    ],
)
def test_it_finds_the_rate_and_the_wrong_labels(create, classes, options, share):
    inputs, true_classes, labels = noisy_set([2000 // classes] * classes, share)
    loss = fit(create(32, classes, 16, label_noise=True, **options), inputs, labels, steps=250)
    is_wrong = labels != true_classes
    assert loss.noise_rate.item() == pytest.approx(is_wrong.float().mean().item(), abs=0.1)
    is_flagged = loss.wrong_label_probability(inputs, labels) > 0.5
    assert (is_flagged != is_wrong).float().mean() < 0.06


def test_a_network_does_not_memorise_the_wrong_labels():
    inputs, classes, labels = noisy_set([75] * 20, 0.4)
    memorised = {}
    for label_noise in False, True:
        network = torch.nn.Sequential(torch.nn.Linear(32, 128), torch.nn.ReLU(), torch.nn.Linear(128, 32))
        loss = VMFMixtureLoss(32, 20, 16, margin=CosFace(0.25), label_noise=label_noise)
        fit(loss, inputs, labels, network, steps=700)
        memorised[label_noise] = (loss.predict(network(inputs)) == labels)[labels != classes].float().mean()
    assert memorised[True] < memorised[False] / 2


def test_rare_classes_are_not_taken_for_wrong_labels():
    inputs, classes, labels = noisy_set([200] * 5 + [8] * 50, 0, spread=0.08)
    loss = fit(VMFMixtureLoss(32, 55, 16, label_noise=True), inputs, labels, steps=300)
    assert (loss.predict(inputs) == classes)[classes >= 5].float().mean() > 0.95
    assert loss.noise_rate < 0.02


def test_the_weights_have_no_gradient_and_suit_every_reduction(trained):
    loss, inputs, labels = trained
    inputs.requires_grad_()
    results = {}
    for reduction in "none", "sum", "mean":
        twin = copy.deepcopy(loss)
        twin.reduction = reduction
        results[reduction] = twin(inputs, labels)
    plain = naive_loss(inputs, loss.weight, 16, labels, reduction="none")
    wanted = (results["none"] / plain.clamp_min(1e-9)).detach() @ plain
    torch.testing.assert_close(results["sum"], len(labels) * results["mean"])
    found, wanted = (torch.autograd.grad(total, inputs)[0] for total in (results["sum"], wanted))
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-3)


def test_only_finite_training_examples_change_the_estimate(trained):
    loss, inputs, labels = trained
    before = copy.deepcopy(loss.noise_model)
    loss.wrong_label_probability(inputs, labels)
    loss(inputs * math.inf, labels)
    loss(inputs, torch.full_like(labels, -100))
    torch.testing.assert_close(loss.eval()(inputs, labels), naive_loss(inputs, loss.weight, 16, labels))
    assert loss.noise_model.sums.equal(before.sums)
    assert loss.noise_model.class_trust.equal(before.class_trust)


def test_small_batches_give_about_the_estimate_of_large_ones(trained):
    loss, inputs, labels = trained
    twin = copy.deepcopy(loss)
    for _ in range(10):
        loss(inputs, labels)
        for row in range(len(labels)):
            twin(inputs[row], labels[row])
    assert twin.noise_rate.item() == pytest.approx(loss.noise_rate.item(), abs=0.005)


def test_probabilities_keep_the_shape_and_are_zero_where_ignored(trained):
    loss, inputs, labels = trained
    flat = loss.wrong_label_probability(inputs, labels)
    labels[0] = -100
    found = loss.wrong_label_probability(inputs.view(6, 10, 32), labels.view(6, 10).numpy())
    torch.testing.assert_close(found, torch.cat([torch.zeros(1), flat[1:]]).view(6, 10))


def test_it_compiles_to_one_graph_and_works_under_autocast(trained, device):
    loss, inputs, labels = (part.to(device) for part in trained)
    torch.compiler.reset()
    twin, mixed = copy.deepcopy(loss), copy.deepcopy(loss)
    compiled = torch.compile(twin, fullgraph=True, backend="aot_eager")
    for _ in range(3):
        wanted = loss(inputs, labels)
        with torch._dynamo.config.patch(recompile_limit=1):
            torch.testing.assert_close(compiled(inputs, labels), wanted)
        with torch.autocast(device, torch.bfloat16):
            torch.testing.assert_close(mixed(inputs, labels), wanted, atol=0.01, rtol=0)
    torch.testing.assert_close(twin.state_dict(), loss.state_dict())
    torch.testing.assert_close(mixed.state_dict(), loss.state_dict())


def test_the_estimate_is_saved_and_a_state_without_one_loads(trained):
    loss, inputs, labels = trained
    loaded = VMFMixtureLoss(32, 10, label_noise=True)
    loaded.load_state_dict(loss.state_dict())
    assert pickle.loads(pickle.dumps(loss))(inputs, labels) == loaded(inputs, labels) == loss(inputs, labels)
    plain = VMFMixtureLoss(32, 10)
    loaded.load_state_dict(plain.state_dict())
    assert loaded.noise_rate == loss.noise_rate

    del plain.noise_model  # An earlier release pickled it like this.
    assert pickle.loads(pickle.dumps(plain)).noise_rate is None


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (
            lambda x: VMFMixtureLoss(4, 3, label_noise=True)(x, torch.eye(3)),
            ValueError,
            "class probabilities",
        ),
        (lambda x: VMFMixtureLoss(4, 1, label_noise=True), ValueError, "at least two classes"),
        (lambda x: VMFMixtureLoss(4, 3, label_noise=0.2), TypeError, "The rate is estimated"),
        (
            lambda x: VMFMixtureLoss(4, 3).wrong_label_probability(x, [0, 1, 2]),
            ValueError,
            "label_noise=True",
        ),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(use, error, message):
    with pytest.raises(error, match=message):
        use(torch.randn(3, 4))

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import naive_loss
from hypothesis import given, settings
from hypothesis import strategies as st

from vmffl import VMFMixtureLoss, parameter_groups
from vmffl.losses import AdaFace, ArcFace, CosFace, ShardedVMFMixtureLoss, TrueClassMultiplier

MARGINS = {
    "none": (None, lambda c: c),
    "multiplier": (TrueClassMultiplier(1.5), lambda c: 1.5 * c),
    "cosface": (CosFace(0.3), lambda c: c - 0.3),
    "arcface": (
        ArcFace(0.5),
        lambda c: torch.where(c.acos() < math.pi - 0.5, (c.acos() + 0.5).cos(), c - 0.5 * math.sin(0.5)),
    ),
}


def with_gradients(value, *inputs):
    weights = torch.arange(1, value.numel() + 1, device=value.device).view(value.shape)
    return value, *torch.autograd.grad((value * weights).sum(), inputs)


@given(
    faces=st.integers(1, 9),
    classes=st.integers(1, 12),
    chunk_size=st.none() | st.integers(1, 5),
    is_fused=st.booleans(),
    margin=st.sampled_from(list(MARGINS)),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    ignore_index=st.sampled_from([-100, 0]),
)
def test_values_and_gradients_equal_the_naive_formula(
    faces, classes, chunk_size, is_fused, margin, reduction, ignore_index
):
    options = {"reduction": reduction, "ignore_index": ignore_index}
    module, formula = MARGINS[margin]
    loss = VMFMixtureLoss(
        5, classes, 7.0, True, margin=module, fused=is_fused, chunk_size=chunk_size, **options
    ).double()
    features = torch.randn(faces, 5, dtype=torch.float64, requires_grad=True)
    labels = torch.randint(classes, (faces,))
    labels[1::3] = ignore_index
    inputs = features, loss.weight, loss.raw_kappa
    wanted = with_gradients(naive_loss(*inputs, labels, formula, **options), *inputs)
    torch.testing.assert_close(
        with_gradients(loss(features, labels), *inputs), wanted, atol=1e-12, rtol=1e-10, equal_nan=True
    )


def test_the_plain_path_has_second_derivatives():
    loss = VMFMixtureLoss(4, 5, fused=False).double()
    features = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: loss(x, torch.arange(3)), features)


def test_defaults_and_logits():
    loss = VMFMixtureLoss(512, 10)
    features = torch.randn(3, 512)
    assert loss.kappa == 16
    assert loss.weight.shape == (10, 512)
    assert len(list(loss.parameters())) == 1
    torch.testing.assert_close(
        loss.logits(features), 16 * torch.cosine_similarity(features[:, None], loss.weight, dim=-1)
    )


def test_adaface_equals_its_formula():
    loss = VMFMixtureLoss(6, 5, 20.0, margin=AdaFace(momentum=1.0)).double()
    features = 10 * torch.randn(9, 6, dtype=torch.float64)
    labels = torch.randint(5, (9,))
    norms = features.norm(dim=1, keepdim=True)
    quality = (0.333 * (norms - norms.mean()) / (norms.std() + 1e-3)).clamp(-1, 1)
    wanted = naive_loss(
        features,
        loss.weight,
        20,
        labels,
        lambda c: (c.acos() - 0.4 * quality).clamp(0, math.pi).cos() - 0.4 * quality - 0.4,
    )
    torch.testing.assert_close(loss(features, labels), wanted)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_and_grad_scaler(dtype, device):
    network = torch.nn.Linear(8, 16).to(device)
    loss = VMFMixtureLoss(16, 20, 8.0, learn_kappa=True).to(device)
    inputs = torch.randn(20, 8, device=device)
    labels = torch.arange(20, device=device)
    optimizer = torch.optim.SGD(parameter_groups(network, loss, lr=0.5))
    scaler = torch.amp.GradScaler(device)
    values = []
    for _ in range(40):
        with torch.autocast(device, dtype):
            value = loss(network(inputs), labels)
        torch.testing.assert_close(
            value, naive_loss(network(inputs), loss.weight, loss.kappa, labels), atol=0.03, rtol=0
        )
        optimizer.zero_grad()
        scaler.scale(value).backward()
        scaler.step(optimizer)
        scaler.update()
        values.append(value.item())
    assert values[-1] < values[0] / 4
    assert {tensor.dtype for tensor in (value, loss.weight, loss.weight.grad, loss.kappa)} == {torch.float32}


@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float16, 6e4), (torch.bfloat16, 1e30), (torch.float32, 1e30)]
)
def test_zero_and_huge_features(dtype, size, is_fused, device):
    loss = VMFMixtureLoss(512, 10, fused=is_fused).to(device)
    labels = torch.tensor([1, 2], device=device)
    signs = torch.randn(512, device=device).sign()
    features = torch.stack([0 * signs, size * signs]).to(dtype).requires_grad_()
    value = loss(features, labels)
    value.backward()
    torch.testing.assert_close(
        value, (math.log(10) + naive_loss(signs[None], loss.weight, 16, labels[1:])) / 2
    )
    assert features.grad.isfinite().all()
    assert features.grad.float().norm() < 2 * 16
    assert -features.grad[0].float() @ loss.weight[1] > 0  # a zero feature is drawn towards its class


@pytest.mark.parametrize("dtype", [torch.int32, torch.int16, torch.uint8])
def test_any_integer_labels(dtype):
    loss = VMFMixtureLoss(4, 200)
    features = torch.randn(3, 4)
    labels = torch.tensor([0, 156, 199])
    assert loss(features, labels.to(dtype)) == loss(features, labels)


@pytest.mark.parametrize(
    ("width", "labels", "error", "message"),
    [
        (4, [0, 3], ValueError, "label 3 is out of range"),
        (4, [0, -1], ValueError, "label -1 is out of range"),
        (4, [0.0, 1.0], TypeError, "labels must be integer"),
        (4, [[0], [1]], ValueError, "labels must have shape"),
        (5, [0, 1], ValueError, r"in_features=4\), not \(2, 5"),
    ],
)
def test_mistakes_are_named(width, labels, error, message):
    with pytest.raises(error, match=message):
        VMFMixtureLoss(4, 3)(torch.randn(2, width), torch.tensor(labels))


def test_kappa_has_its_own_group_and_stays_positive():
    network = torch.nn.Linear(2, 4)
    loss = VMFMixtureLoss(4, 3, learn_kappa=True)
    rest, kappa = torch.optim.SGD(parameter_groups(network, loss, lr=0.1), weight_decay=5e-4).param_groups
    assert len(rest["params"]) == 3
    assert rest["lr"] == 0.1
    assert rest["weight_decay"] == 5e-4
    assert kappa["params"] == [loss.raw_kappa]
    assert kappa["lr"] == pytest.approx(1e-2)
    assert kappa["weight_decay"] == 0
    for value in 0, -5:
        loss.raw_kappa.data.fill_(value)
        assert loss.kappa > 0


@pytest.mark.parametrize(
    ("margin", "spread", "low", "high"), [(None, 0.2, 10, 20), (None, 0, 9, 20), (CosFace(), 2, 7.5, 8.5)]
)
def test_kappa_learns_in_the_guides_loop_and_a_margin_does_not_collapse_it(margin, spread, low, high):
    network = torch.nn.Linear(32, 128)
    loss = VMFMixtureLoss(128, 100, learn_kappa=True, margin=margin)
    optimizer = torch.optim.SGD(parameter_groups(network, loss, lr=0.1), momentum=0.9)
    centres = torch.randn(100, 32) / 32**0.5
    for labels in torch.randint(100, (500, 32)):
        optimizer.zero_grad()
        loss(network(centres[labels] + spread * torch.randn(32, 32)), labels).backward()
        optimizer.step()
    assert low < loss.kappa < high


@pytest.mark.parametrize("create", [VMFMixtureLoss, ShardedVMFMixtureLoss])
def test_numpy_labels_work_and_other_types_are_named(create):
    loss = create(4, 3, kappa=torch.tensor(5.0))
    features = torch.randn(3, 4)
    wanted = naive_loss(features, loss.weight, 5, torch.tensor([2, 1, 0]))
    for labels in np.arange(3, dtype=np.uint8)[::-1], [2, 1, 0]:
        torch.testing.assert_close(loss(features, labels), wanted)
    with pytest.raises(TypeError, match="To number names"):
        loss(features, np.array(["a", "b", "a"]))
    with pytest.raises(TypeError, match=r"features must be a torch\.Tensor, not ndarray"):
        loss(features.numpy(), [2, 1, 0])
    for kappa in torch.ones(3), torch.nn.Parameter(torch.tensor(5.0)):
        with pytest.raises(TypeError, match=r"kappa must be one constant number.*learn_kappa=True"):
            create(4, 3, kappa=kappa)


def test_it_compiles_to_one_graph(device):
    loss = VMFMixtureLoss(8, 11, learn_kappa=True, margin=ArcFace(), chunk_size=6).to(device)
    features = torch.randn(5, 8, device=device, requires_grad=True)
    labels = torch.arange(5, device=device) * 2
    compiled = torch.compile(loss, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    inputs = features, loss.weight, loss.raw_kappa
    torch.testing.assert_close(
        *(with_gradients(form(features, labels), *inputs) for form in (compiled, loss))
    )


def test_importing_it_brings_only_torch():
    heavy = "cv2 sklearn scipy pydantic matplotlib torchvision yaml PIL".split()  # noqa: SIM905
    code = f"from vmffl import VMFMixtureLoss; import sys; print([m for m in {heavy} if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@given(
    shape=st.sampled_from([(), (5,), (2, 3)]),
    chunk_size=st.none() | st.integers(1, 4),
    kind=st.sampled_from(["fused", "plain", "sharded", "probabilities", "sub-centers"]),
    margin=st.sampled_from(list(MARGINS)),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    smoothing=st.sampled_from([0, 0.2, 1]),
    is_weighted=st.booleans(),
    has_prior=st.booleans(),
    ignore_index=st.sampled_from([-100, 2]),
)
@settings(max_examples=250)
def test_every_option_equals_cross_entropy(
    shape, chunk_size, kind, margin, reduction, smoothing, is_weighted, has_prior, ignore_index
):
    module, formula = MARGINS["none" if kind == "probabilities" else margin]
    centers = 3 if kind == "sub-centers" else 1
    weight = torch.rand(7, dtype=torch.float64) if is_weighted else None
    counts = 1 + 99 * torch.rand(7, dtype=torch.float64) if has_prior else None
    options = {
        "reduction": reduction,
        "label_smoothing": smoothing,
        "ignore_index": -100 if kind == "probabilities" else ignore_index,
    }
    loss = (ShardedVMFMixtureLoss if kind == "sharded" else VMFMixtureLoss)(
        4,
        7,
        9.0,
        True,
        margin=module,
        fused=kind != "plain",
        chunk_size=chunk_size,
        class_weight=weight,
        sub_centers=centers,
        class_prior=counts,
        **options,
    ).double()
    features = torch.randn(*shape, 4, dtype=torch.float64, requires_grad=True)
    labels = torch.randint(3, 7, shape)
    labels.view(-1)[1::3] = ignore_index
    targets = torch.randn(*shape, 7, dtype=torch.float64).softmax(-1) if kind == "probabilities" else labels

    cosines = torch.cosine_similarity(features.view(-1, 1, 1, 4), loss.weight.view(7, centers, 4), dim=-1)
    cosines = (loss.kappa * cosines).exp().mean(-1).log() / loss.kappa
    logits = loss.kappa * torch.where(labels.view(-1, 1) == torch.arange(7), formula(cosines), cosines)
    log_prior = counts.log() if has_prior else 0
    wanted = torch.nn.functional.cross_entropy(
        logits + log_prior, targets.view(-1, *targets.shape[len(shape) :]), weight, **options
    )
    inputs = features, loss.weight, loss.raw_kappa
    found = loss(features, targets)
    wanted = wanted.view(shape if reduction == "none" else ())
    torch.testing.assert_close(
        with_gradients(found, *inputs), with_gradients(wanted, *inputs), atol=1e-10, rtol=1e-8
    )
    assert torch.equal(loss.predict(features), cosines.argmax(1).view(shape))
    best_with_prior = (loss.kappa * cosines + log_prior).argmax(1)
    assert torch.equal(loss.predict(features, with_prior=True), best_with_prior.view(shape))


def test_directions_are_fitted_to_the_means_of_unit_features():
    loss = VMFMixtureLoss(3, 4)
    features = torch.tensor([[9.0, 0, 0], [0, 1, 0], [0, 0, 2], [5, 5, 5]])
    before = loss.weight.detach().clone()
    loss.fit_directions(features, torch.tensor([1, 1, 3, -100]))
    wanted = torch.stack([before[0], torch.tensor([1, 1, 0]) / 2**0.5, before[2], torch.tensor([0, 0, 1])])
    torch.testing.assert_close(loss.weight.detach(), wanted)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x, y: ShardedVMFMixtureLoss(4, 3, sub_centers=2), "sub_centers does not work with shard"),
        (
            lambda x, y: VMFMixtureLoss(4, 3, sub_centers=2).fit_directions(x, y),
            "fit_directions .* sub_centers",
        ),
        (
            lambda x, y: VMFMixtureLoss(4, 3, margin=CosFace())(x, torch.eye(3)),
            "a margin needs one true class",
        ),
        (lambda x, y: ShardedVMFMixtureLoss(4, 3)(x, torch.eye(3)), "probabilities do not work"),
        (lambda x, y: VMFMixtureLoss(4, 3)(x, torch.eye(3)[:, :2]), r"must have shape \(3, 3\)"),
        (lambda x, y: VMFMixtureLoss(4, 3, class_weight=[1, 2]), "class_weight must have shape"),
        (lambda x, y: VMFMixtureLoss(4, 3, class_prior=[1, 2]), "class_prior must have shape"),
        (lambda x, y: VMFMixtureLoss(4, 3, class_prior=[1, 0, 2]), "is 0 for class 1"),
        (lambda x, y: VMFMixtureLoss(4, 3, class_prior=[1, 2, math.inf]), "is inf for class 2"),
        (lambda x, y: VMFMixtureLoss(4, 3)(x, y, (y, y, y)), "Call it without a miner"),
        (lambda x, y: ShardedVMFMixtureLoss(4, 3)(x, y, (y, y, y)), "Call it without a miner"),
    ],
)
def test_what_does_not_go_together_is_refused_by_name(use, message):
    with pytest.raises(ValueError, match=message):
        use(torch.randn(3, 4), torch.arange(3))


def test_it_learns_in_pytorch_metric_learnings_trainer():
    from pytorch_metric_learning import losses, trainers

    labels = torch.arange(64) % 4
    inputs = torch.eye(4)[labels] + 0.1 * torch.randn(64, 4)
    network = torch.nn.Linear(4, 8)
    loss = VMFMixtureLoss(8, 4, 8)
    trainers.MetricLossOnly(
        {"trunk": network},
        {
            "trunk_optimizer": torch.optim.SGD(network.parameters(), 0.1),
            "metric_loss_optimizer": torch.optim.SGD(loss.parameters(), 0.1),
        },
        16,
        {"metric_loss": losses.MultipleLosses([loss, losses.ContrastiveLoss()])},
        torch.utils.data.TensorDataset(inputs, labels),
        data_device=torch.device("cpu"),
        dataloader_num_workers=0,
    ).train(num_epochs=5)
    assert torch.equal(loss.predict(network(inputs)), labels)


@pytest.mark.parametrize(
    "options",
    [{"label_smoothing": 0.1, "class_weight": [1, 2, 3], "class_prior": [9, 3, 1]}, {"sub_centers": 2}],
)
@pytest.mark.parametrize(
    "targets", [torch.tensor([[0, 2]]), torch.rand(1, 2, 3)], ids=["labels", "probabilities"]
)
def test_the_options_compile_to_one_graph(options, targets):
    torch.compiler.reset()
    loss = VMFMixtureLoss(4, 3, **options)
    features = torch.randn(1, 2, 4, requires_grad=True)
    forms = torch.compile(loss, fullgraph=True, backend="aot_eager"), loss
    torch.testing.assert_close(
        *(with_gradients(form(features, targets), features, loss.weight) for form in forms)
    )

import pytest
import torch

from vmffl.backbones import Res27
from vmffl.data.augment import AugmentSettings, augment, random_draws
from vmffl.training.batches import Part
from vmffl.training.config import LossSettings, OptimSettings, RunSettings
from vmffl.training.objective import Objective, create_loss
from vmffl.training.step import Stepper
from vmffl.training.world import World

LOSSES = [
    {},
    {"learn_kappa": True, "margin": "adaface"},
    {"sample_rate": 0.5, "margin": "arcface"},
    {"name": "center"},
    {"name": "triplet"},
]


def make(device, loss, precision, optimizer="sgd"):
    torch.manual_seed(0)
    objective = Objective(
        Res27(dim=8, width=2, blocks=(1, 1), downsample=4), create_loss(LossSettings(**loss), 8, 30)
    )
    stepper = Stepper(
        objective,
        OptimSettings(name=optimizer, lr=0.01),
        RunSettings(precision=precision),
        World.from_environment(device),
    )
    return stepper, Part(torch.randn(6, 1, 112, 96).to(device), torch.arange(6, device=device), [6])


def test_a_step_equals_plain_pytorch(device):
    (stepper, part), (plain, _) = (make(device, {"learn_kappa": True}, "fp32") for _ in range(2))
    network, loss = plain.objective.network.eval(), plain.objective.loss  # eval: torch's own PReLU
    loss.fused = False
    groups = [
        {"params": [*network.parameters(), loss.weight]},
        {"params": [loss.raw_kappa], "lr": 1e-5, "weight_decay": 0},
    ]
    optimizer = torch.optim.SGD(groups, lr=0.01, momentum=0.9, weight_decay=5e-4)
    for _ in range(3):
        stepper([part], 1.0)
        optimizer.zero_grad()
        loss(network(part.images), part.labels).backward()
        optimizer.step()
    torch.testing.assert_close(
        stepper.objective.state_dict(), plain.objective.state_dict(), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bit_steps_stay_close_to_fp32(precision, device):
    results = []
    for stepper, part in (make(device, {}, kind) for kind in (precision, "fp32")):
        results.append([stepper([part], 1.0).item() for _ in range(4)])
    assert results[0] == pytest.approx(results[1], abs=0.05)


@pytest.mark.parametrize(("loss", "optimizer"), [*((loss, "sgd") for loss in LOSSES), ({}, "muon")])
def test_no_value_is_read_on_the_host_in_a_step(loss, optimizer, device, monkeypatch):
    stepper, part = make(device, loss, "fp16", optimizer)
    draws = torch.from_numpy(random_draws(0, 0, 6)).to(device)
    stepper([part], 1.0)
    with monkeypatch.context() as patch:
        for method in "item", "tolist", "__bool__", "__float__", "__int__", "nonzero", "cpu":
            patch.setattr(
                torch.Tensor, method, lambda *_, name=method: pytest.fail(f"{name} waits for the device")
            )
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("error")
        try:
            images = augment(
                part.images, draws, AugmentSettings(shift=0.1, lighting=0.1, erase=0.5, degrade=0.5)
            )
            value = stepper([Part(images, part.labels, [6])] * 2, 1.0)
        finally:
            if device == "cuda":
                torch.cuda.set_sync_debug_mode("default")
    assert value.isfinite()

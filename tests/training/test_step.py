import helpers
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from vmffl.backbones import Res27
from vmffl.losses.factory import LossSettings, create_loss
from vmffl.model.preprocessing import to_input

LOSSES = [
    {},
    {"learn_kappa": True, "margin": "adaface"},
    {"sample_rate": 0.5, "margin": "arcface"},
    {"name": "center"},
    {"name": "triplet"},
]


def make(device, loss, precision, optimizer="sgd", augment=None, **optim):
    torch.manual_seed(0)
    network = Res27(dim=8, width=2, blocks=(1, 1), downsample=4)
    sections = {
        "optim": {"name": optimizer, "lr": 0.01, **optim},
        "run": {"precision": precision},
        "augment": augment or {"mirror": False},
    }
    return helpers.stepper(
        network, create_loss(LossSettings(**loss), 8, 30), device, **sections
    ), helpers.micro_batch(device)


@pytest.mark.parametrize("clip", [None, 0.5, 1e6])
def test_a_step_equals_plain_pytorch(device, clip):
    (stepper, part), (plain, _) = (make(device, {"learn_kappa": True}, "fp32", clip=clip) for _ in range(2))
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
        loss(network(to_input(part.pixels)), part.labels).backward()
        torch.nn.utils.clip_grad_norm_(plain.objective.parameters(), clip or 1e9)
        optimizer.step()
    torch.testing.assert_close(
        stepper.objective.state_dict(), plain.objective.state_dict(), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bit_steps_stay_close_to_fp32(precision, device):
    results = []
    for stepper, part in (make(device, {}, kind) for kind in (precision, "fp32")):
        with torch.autocast(device, enabled=False):  # as a caller's block would, this keeps autocast's cache
            results.append([stepper([part], 1.0).item() for _ in range(4)])
    assert results[0] == pytest.approx(results[1], abs=0.05)


class NoReading(TorchDispatchMode):
    """Fails on an operator whose result, or its shape, the host would have to wait for."""

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        if operator.overloadpacket in (torch.ops.aten.index, torch.ops.aten.index_put_):
            waits = any(index is not None and index.dtype == torch.bool for index in arguments[1])
        assert not waits, f"{operator} waits for the device"
        return operator(*arguments, **options or {})


@pytest.mark.parametrize(
    ("loss", "optimizer"), [*((loss, "sgd") for loss in LOSSES), ({}, "muon"), ({}, "adamw")]
)
def test_no_value_is_read_on_the_host_in_a_step(loss, optimizer, device, monkeypatch):
    augment = {"shift": 0.1, "lighting": 0.1, "erase": 0.5, "degrade": 0.5}
    stepper, part = make(device, loss, "fp16", optimizer, augment, clip=1)
    stepper([part], 1.0)
    with monkeypatch.context() as patch, NoReading():
        for method in "tolist", "numpy", "cpu":  # on a CPU these dispatch nothing
            patch.setattr(
                torch.Tensor, method, lambda *_, name=method: pytest.fail(f"{name} waits for the device")
            )
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("error")
        try:
            value = stepper([part] * 2, 1.0)
        finally:
            if device == "cuda":
                torch.cuda.set_sync_debug_mode("default")
    assert value.isfinite()

import copy
import math

import helpers
import pytest
import torch
import torch.distributed as dist
from helpers import tiny_run, weights
from torch._subclasses import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vmffl import InputError, VMFMixtureLoss
from vmffl.backbones import Res27
from vmffl.data.augment import AugmentSettings, augment, random_draws
from vmffl.devices.processes import Team
from vmffl.losses import ShardedVMFMixtureLoss
from vmffl.losses.factory import LossSettings, create_loss
from vmffl.model.encoder import Encoder
from vmffl.model.preprocessing import to_input
from vmffl.training import TrainConfig
from vmffl.training.models import _synchronise_batch_norm, starting_model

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
    stepper = helpers.stepper(network, create_loss(LossSettings(**loss), 8, 30), device, **sections)
    return stepper, helpers.micro_batch(device)


@pytest.mark.parametrize("clip", [None, 0.5, 1e6])
def test_a_step_equals_plain_pytorch(device, clip):
    stepper, part = make(device, {"learn_kappa": True}, "fp32", clip=clip)
    plain, _ = make(device, {"learn_kappa": True}, "fp32", clip=clip)
    network = plain.objective.network.eval()  # Evaluation mode selects torch's own PReLU.
    loss = plain.objective.loss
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
    for kind in precision, "fp32":
        stepper, part = make(device, {}, kind)
        with torch.autocast(device, enabled=False):  # as a caller's block would, this keeps autocast's cache
            results.append([stepper([part], 1.0).item() for _ in range(4)])
    assert results[0] == pytest.approx(results[1], abs=0.05)


def test_accumulation_gives_the_step_of_the_whole_batch(cli, crops):
    for passes in 1, 3:
        cli(
            *tiny_run(
                crops, "model.backbone.batch_norm=none", "optim.max_steps=2", f"optim.accumulate={passes}"
            ),
            "--output",
            passes,
        )
    torch.testing.assert_close(weights(1), weights(3), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_a_bad_step_changes_no_weight_momentum_or_statistic(optimizer, device):
    network = Res27(dim=8, width=2, blocks=(1,), downsample=4, batch_norm="all")
    step = helpers.stepper(
        network, VMFMixtureLoss(8, 6), device, optim={"name": optimizer}, run={"precision": "fp32"}
    )

    def state():
        tensors = {k: v for k, v in step.objective.state_dict().items() if "tracked" not in k}
        return copy.deepcopy([tensors, [trained.state for trained in step.optimizer.states()]])

    step([helpers.micro_batch(device)], 1.0)
    before = state()
    with network.body[1].register_forward_hook(lambda layer, inputs, output: output * math.inf):
        step([helpers.micro_batch(device)], 1.0)
    torch.testing.assert_close(state(), before, atol=0, rtol=0)
    assert step([helpers.micro_batch(device)], 1.0).isfinite()
    assert not torch.equal(state()[0]["network.body.1.weight"], before[0]["network.body.1.weight"])


def test_the_model_is_the_moving_average(cli, crops):
    average = None
    for step in 1, 2, 3:
        cli(*tiny_run(crops, "optim.ema=0.75", f"optim.max_steps={step}", "output=run"), "--resume")
        now = {
            k.replace("objective/network", "backbone"): v
            for k, v in weights("run").items()
            if k.startswith("objective/net") and v.is_floating_point()
        }
        average = now if average is None else {key: 0.75 * average[key] + 0.25 * now[key] for key in now}
    saved = weights("run", "model")
    torch.testing.assert_close({key: saved[key] for key in average}, average)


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
    stepper, part = make(device, loss, "fp16", optimizer, EVERYTHING, clip=1)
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


EVERYTHING = {"shift": 0.1, "rotate": 5, "lighting": 0.1, "erase": 0.5, "degrade": 0.5}


@pytest.mark.parametrize("loss", [*LOSSES[:2], {"shard": True, "label_smoothing": 0.1}])
def test_augmentation_network_and_loss_are_one_graph(loss, monkeypatch):
    graphs = []
    real_compile = torch.compile

    def keep_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(
        torch, "compile", lambda run, mode: real_compile(run, fullgraph=True, backend=keep_graph)
    )
    values = []
    for mode in "default", False:
        torch.manual_seed(0)
        parts = (
            Res27(dim=8, width=2, blocks=(1,), downsample=4, batch_norm="all"),
            create_loss(LossSettings(**loss), 8, 30),
        )
        stepper = helpers.stepper(
            *parts, "cpu", augment=EVERYTHING, run={"compile": mode, "precision": "fp32"}
        )
        values.append([stepper([helpers.micro_batch("cpu")], 1.0).item() for _ in range(3)])
    assert values[0] == pytest.approx(values[1], abs=1e-3)
    assert len(graphs) == 1
    assert "grid_sample" in graphs[0].code
    assert "logsigmoid" in graphs[0].code.replace("_", "")


def test_accumulating_compiles_without_cuda_graphs(monkeypatch, caplog):
    modes = []
    monkeypatch.setattr(torch, "compile", lambda run, mode: modes.append(mode))
    for passes in 1, 2:
        parts = Res27(dim=8, width=2, downsample=8), create_loss(LossSettings(), 8, 30)
        helpers.stepper(*parts, "cpu", run={"compile": "reduce-overhead"}, optim={"accumulate": passes})
    assert modes == ["reduce-overhead", "default"]
    assert "cannot use CUDA graphs" in caplog.text


class OnTheGPU(NoReading):
    """Also fails on an operator that touches a CPU tensor, and counts the collective operations."""

    collectives = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = super().__torch_dispatch__(operator, types, arguments, options)
        tensors = [leaf for leaf in tree_leaves((arguments, result)) if torch.is_tensor(leaf)]
        assert all(tensor.fake_device.type == "cuda" for tensor in tensors), f"{operator} touches the CPU"
        if operator.namespace == "c10d":
            self.collectives += 1
        return result


@pytest.mark.skipif(torch.__version__ < "2.14", reason="an older torch asks the driver about fake tensors")
@pytest.mark.parametrize("loss", [*LOSSES, {"shard": True, "label_smoothing": 0.1}, {"sub_centers": 2}])
def test_a_forward_pass_leaves_nothing_on_the_cpu(loss):
    """On fake CUDA tensors, in a group of two: NCCL alone could not exchange a CPU's tensor."""
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        module = create_loss(LossSettings(**loss), 8, 30)
        with FakeTensorMode(), torch.device("cuda"), torch.no_grad():
            network = Res27(dim=8, width=2, blocks=(1,), downsample=4, batch_norm="all")
            for name, real in [*module.named_parameters(), *module.named_buffers()]:  # as `.cuda()` would
                owner, _, key = name.rpartition(".")
                fake = torch.zeros(real.shape)
                setattr(
                    module.get_submodule(owner), key, torch.nn.Parameter(fake) if real.requires_grad else fake
                )
            pixels = torch.zeros(6, 112, 96, 1, dtype=torch.uint8)
            labels = torch.zeros(6, dtype=torch.long)
            draws = torch.rand(random_draws(0, 0, 6).shape)
            is_sharded = isinstance(module, ShardedVMFMixtureLoss)
            with torch.device("cpu"), OnTheGPU() as mode:
                features = network(augment(to_input(pixels), draws, AugmentSettings(**EVERYTHING)))
                value = module(features, labels, [6, 6]) if is_sharded else module(features, labels)
    finally:
        dist.destroy_process_group()
    assert value.device.type == "cuda"
    assert (mode.collectives > 0) == is_sharded


def test_batch_norm_is_synchronised_on_gpus_alone(monkeypatch):
    config = TrainConfig(
        output="run", model={"backbone": {"name": "timm/test_efficientnet"}}, run={"sync_batch_norm": True}
    )
    with pytest.raises(InputError, match="only on GPUs"):
        starting_model(config, None, torch.device("cpu"), Team(0, 2), False)
    encoder = Encoder(config.model).eval()
    images = torch.randn(2, 3, 112, 112)
    outputs_before = encoder(images)
    names_before = list(encoder.state_dict())
    _synchronise_batch_norm(encoder, torch.device("cuda"))
    assert {type(layer).__name__ for layer in encoder.modules() if hasattr(layer, "running_mean")} == {
        "SyncBatchNormAct"
    }
    torch.testing.assert_close(encoder.eval()(images), outputs_before)
    assert list(encoder.state_dict()) == names_before

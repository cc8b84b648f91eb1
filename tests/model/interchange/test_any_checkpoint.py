"""`vmffl import --backbone`. Every network here has random weights."""

from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import write
from networks import PIXELS, as_if_trained
from safetensors.torch import save_file

from vmffl import FaceModel
from vmffl.backbones import IResNet

SECTION = "{name: iresnet18, width: 2, blocks: [1, 1], dim: 6}"
PREPROCESSING = "{color: bgr, mean: 100, std: 50, mirror: none}"


def imported(cli, file, *flags, backbone=SECTION, code=0):
    flags = "--backbone", backbone, "--preprocessing", PREPROCESSING, "--output", "out.safetensors", *flags
    result = cli("import", file, *flags, code=code)
    assert Path("out.safetensors").exists() == (code == 0)
    return result.err if code else result.out


def assert_embeds_like(network):
    inputs = (torch.from_numpy(PIXELS).permute(0, 3, 1, 2).flip(1).float() - 100) / 50
    wanted = torch.nn.functional.normalize(network.eval()(inputs)).detach()
    found = FaceModel.load("out.safetensors", "cpu").embed(PIXELS, aligned=True).embeddings
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def small_network():
    network = IResNet(dim=6, width=2, blocks=(1, 1))
    as_if_trained(network)
    return network


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


@pytest.mark.parametrize(
    "saved_as",
    [
        lambda state: state,
        lambda state: prefixed("module._orig_mod.", state),
        lambda state: {name: tensor for name, tensor in state.items() if "num_batches" not in name},
        lambda state: {"epoch": 3, "optimizer": {"state": {0: {"step": torch.ones(1)}}}, **state},
        lambda state: {"state_dict": prefixed("net.", state) | {"head.weight": torch.ones(9, 6)}},
    ],
)
def test_a_checkpoint_is_found_however_it_was_saved(cli, saved_as):
    network = small_network()
    torch.save(saved_as(network.state_dict()), "weights.pt")
    imported(cli, "weights.pt")
    assert_embeds_like(network)


def test_a_timm_network_by_its_name_or_a_yaml_file(cli):
    network = timm.create_model("test_resnet", num_classes=0)
    as_if_trained(network)
    save_file(network.state_dict(), "weights.safetensors")
    for backbone in (
        "timm/test_resnet",
        write("backbone.yaml", ["name: timm/test_resnet", "pretrained: true"]),
    ):
        imported(cli, "weights.safetensors", backbone=backbone)
        assert_embeds_like(network)


def test_of_two_copies_the_user_chooses(cli):
    last = small_network()
    average = small_network()
    torch.save({"model": last.state_dict(), "ema": average.state_dict()}, "weights.pt")
    assert "--prefix model/ or --prefix ema/" in imported(cli, "weights.pt", code=2)
    assert "under 'ema/'" in imported(cli, "weights.pt", "--prefix", "ema/")
    assert_embeds_like(average)


def test_a_mismatch_lists_the_first_tensors_of_each_kind(cli):
    state = small_network().state_dict()
    del state["body.2.running_var"]
    state |= {f"extra.{number}": torch.ones(1) for number in range(5)}
    state["neck.2.bias"] = torch.ones(7)
    state["body.1.weight"] = state["body.1.weight"].to(torch.int8)
    torch.save({"state_dict": state}, "weights.pt")
    message = imported(cli, "weights.pt", code=2)
    assert "Missing: body.2.running_var." in message
    assert "Unexpected: extra.0, extra.1, extra.2, and 2 more." in message
    assert "body.1.weight is [2, 3, 3, 3] of torch.int8 instead of [2, 3, 3, 3]" in message
    assert "neck.2.bias is [7] instead of [6]" in message


@pytest.mark.parametrize(
    ("contents", "backbone", "message"),
    [
        ({"layer1.0.prelu.weight": torch.ones(2)}, SECTION, "imports without --backbone"),
        ({"model": {"other": torch.ones(2)}}, SECTION, "Unexpected: other."),
        ({}, SECTION, "Missing: body.1.weight"),
        ({}, "iresnet19", "there is no backbone 'iresnet19'"),
        ({}, "{name: iresnet18, dims: 3}", "no such option"),
        ({}, "{name: [", "--backbone"),
    ],
)
def test_other_mistakes_are_named(cli, contents, backbone, message):
    torch.save(contents, "weights.pt")
    assert message in imported(cli, "weights.pt", backbone=backbone, code=2)


def test_the_preprocessing_must_be_stated(cli):
    torch.save(small_network().state_dict(), "weights.pt")
    result = cli("import", "weights.pt", "--backbone", SECTION, "--output", "out.safetensors", code=2)
    assert "needs --preprocessing" in result.err

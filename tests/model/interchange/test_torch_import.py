"""Other projects' PyTorch files. Every network here has random weights."""

import argparse
import json
import os
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from networks import PIXELS, as_if_trained, conv, embeddings
from safetensors.torch import save_file
from torch import nn

from vmffl import FaceModel


def named(**layers):
    return nn.Sequential(OrderedDict(layers))


class Sum(nn.Module):
    """The first `count` layers in turn, plus the others in turn."""

    def __init__(self, count, **layers):
        super().__init__()
        self.count = count
        for name in sorted(layers):  # They are stored in a different order from that in which they run.
            self.add_module(name, layers[name])
        self.order = list(layers.values())

    def forward(self, inputs):
        return nn.Sequential(*self.order[: self.count])(inputs) + nn.Sequential(*self.order[self.count :])(
            inputs
        )


def iresnet(adaface, blocks=(1, 2, 11, 1)):
    stages = []
    channels = 2
    for number, count in enumerate(blocks):
        stages.append([])
        for stride in [2] + [1] * (count - 1):
            width = 2 << number
            branch = [
                nn.BatchNorm2d(channels),
                *conv(channels, width),
                nn.PReLU(width),
                *conv(width, width, 3, stride),
            ]
            shortcut = nn.Sequential(*conv(channels, width, 1, stride) if stride > 1 else [])
            if adaface:
                shortcut = nn.MaxPool2d(1, stride) if channels == width else shortcut
                stages[-1].append(Sum(1, res_layer=nn.Sequential(*branch), shortcut_layer=shortcut))
            else:
                parts = zip(("bn1", "conv1", "bn2", "prelu", "conv2", "bn3"), branch, strict=True)
                stages[-1].append(Sum(6, **dict(parts), downsample=shortcut))
            channels = width
    first = [*conv(3, 2), nn.PReLU(2)]
    last = [
        nn.BatchNorm2d(16),
        nn.Dropout(),
        nn.Flatten(),
        nn.Linear(16 * 49, 8),
        nn.BatchNorm1d(8, affine=not adaface),
    ]
    if adaface:
        return named(
            input_layer=nn.Sequential(*first),
            body=nn.Sequential(*(b for stage in stages for b in stage)),
            output_layer=nn.Sequential(*last),
        )
    names = (
        "conv1",
        "bn1",
        "prelu",
        "layer1",
        "layer2",
        "layer3",
        "layer4",
        "bn2",
        "dropout",
        "flat",
        "fc",
        "features",
    )
    return named(
        **dict(zip(names, [*first, *(nn.Sequential(*stage) for stage in stages), *last], strict=True))
    )


def mobilefacenet():
    def group(*layers):
        return named(layers=nn.Sequential(*layers))

    def activated(inputs, outputs, *options):
        return group(*conv(inputs, outputs, *options), nn.PReLU(outputs))

    def bottleneck(inputs, wide, outputs, stride):
        layers = (
            activated(inputs, wide, 1),
            activated(wide, wide, 3, stride, wide),
            group(*conv(wide, outputs, 1)),
        )
        return group(*layers) if stride > 1 else Sum(1, layers=nn.Sequential(*layers))

    layers = [activated(3, 4, 3, 2), activated(4, 4, 3, 1, 4)]
    for inputs, outputs, first, others, count in (
        (4, 4, 128, 128, 1),
        (4, 8, 256, 256, 2),
        (8, 8, 512, 256, 1),
    ):
        layers += [
            bottleneck(inputs, first, outputs, 2),
            group(*(bottleneck(outputs, others, outputs, 1) for _ in range(count))),
        ]
    whole = group(nn.Conv2d(512, 512, 7, groups=512, bias=False), nn.BatchNorm2d(512))
    neck = group(whole, nn.Flatten(), nn.Linear(512, 8, bias=False), nn.BatchNorm1d(8))
    return named(layers=nn.Sequential(*layers), conv_sep=activated(8, 512, 1), features=neck)


@pytest.mark.parametrize(
    ("create", "file", "prefix", "is_bgr", "words"),
    [
        (
            lambda: iresnet(False),
            "backbone.pth",
            "module.",
            False,
            "arcface_torch IResNet layout: iresnet50, blocks [1, 2, 11, 1]",
        ),
        (
            lambda: iresnet(True, (2, 2, 2, 2)),
            "ada.ckpt",
            "model.",
            True,
            "AdaFace IResNet layout: iresnet18",
        ),
        (lambda: iresnet(True), "model.safetensors", "model.net.", False, "RGB input (from config.json)"),
        (mobilefacenet, "model.pt", "", False, "mobilefacenet, blocks [1, 1, 2, 1], 8 dimensions"),
    ],
)
def test_published_layouts(cli, create, file, prefix, is_bgr, words):
    network = as_if_trained(create())
    state = {
        prefix + name: t.half() if t.is_floating_point() else t for name, t in network.state_dict().items()
    }
    if file.endswith("ckpt"):
        state = {
            "state_dict": state | {"head.kernel": torch.ones(8, 9)},
            "hparams": argparse.Namespace(m=0.4),
        }
    (save_file if file.endswith("safetensors") else torch.save)(state, file)
    Path("config.json").write_text(json.dumps({"conf": {"color_space": "RGB"}}))
    assert words in cli("import", file, "--output", "mine.safetensors").out
    wanted = embeddings(lambda images: network(images.flip(1) if is_bgr else images))
    np.testing.assert_allclose(
        FaceModel.load("mine.safetensors", "cpu").embed(PIXELS, aligned=True), wanted, atol=1e-4
    )


def save_under(prefix, network, section="state_dict"):
    torch.save({section: {prefix + name: tensor for name, tensor in network.state_dict().items()}}, "a.pt")


@pytest.mark.parametrize(
    ("prefix", "options"),
    [("features.module.", []), ("module.features.", ["--preprocessing", "{detector: yunet}"])],
)
def test_magface_takes_bgr_from_0_to_1_and_has_its_own_epsilon(cli, prefix, options):
    network = as_if_trained(iresnet(False, (1, 1, 1, 1)))
    for module in network.modules():
        module.eps = 2e-5
    network.bn1.running_var[0] = 1e-5  # The epsilon matters in a channel that hardly varies.
    network.bn1.weight[0] = 5e-3
    save_under(prefix, network)
    cli("import", "a.pt", "--output", "a.safetensors", *options)
    wanted = embeddings(lambda images: network((images.flip(1) + 1) / 2))
    np.testing.assert_allclose(
        FaceModel.load("a.safetensors", "cpu").embed(PIXELS, aligned=True), wanted, atol=1e-4
    )


@pytest.mark.parametrize(
    ("adaface", "prefix"),
    [
        (True, ""),
        (True, "module."),
        (True, "model.net."),
        (False, "encoder."),
        (False, ""),
        (False, "module."),
    ],
)
def test_an_unknown_publishers_preprocessing_must_be_stated(cli, adaface, prefix):
    save_under(prefix, iresnet(adaface, (1, 1, 1, 1)), section="model")
    command = "import", "a.pt", "--output", "a.safetensors"
    assert "specify its preprocessing" in cli(*command, code=2).err
    assert "RGB input (as you specified)" in cli(*command, "--preprocessing", "arcface").out


@pytest.mark.parametrize(
    ("given", "order"),
    [("{mirror: none}", "BGR"), ("arcface", "RGB"), ("{color: rgb}", "RGB"), ("{channel_order: rgb}", "RGB")],
)
def test_only_the_stated_keys_replace_the_publishers(cli, given, order):
    save_under("model.", iresnet(True, (1, 1, 1, 1)))
    assert (
        f"{order} input" in cli("import", "a.pt", "--output", "a.safetensors", "--preprocessing", given).out
    )


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (lambda: {"weights": MakesAFolder()}, "never runs code"),
        (lambda: nn.Linear(2, 2), "contains more than weights"),
        (lambda: nn.Linear(2, 2).state_dict(), "an unknown layout, with tensors such as weight, bias"),
        (
            lambda: iresnet(True).state_dict() | {"body.0.res_layer.se.weight": torch.ones(1)},
            "the AdaFace IResNet layout, but they do not fit",
        ),
    ],
)
def test_what_cannot_be_imported(cli, contents, message):
    torch.save(contents(), "a.pt")
    assert message in cli("import", "a.pt", "--output", "a.safetensors", code=2).err
    assert os.listdir() == ["a.pt"]  # noqa: PTH208

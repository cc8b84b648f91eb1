"""Other projects' models. Every network here has random weights."""

import argparse
import json
import os
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import pattern, read_json, records, weights
from safetensors.torch import save_file
from torch import nn

from vmffl import FaceModel, InputError

onnx = pytest.importorskip("onnx")
PIXELS = np.random.default_rng(0).integers(256, size=(3, 112, 112, 3), dtype=np.uint8)
IMAGES = torch.from_numpy(PIXELS).permute(0, 3, 1, 2).contiguous() / 127.5 - 1


def named(**layers):
    return nn.Sequential(OrderedDict(layers))


class Sum(nn.Module):
    """The first `count` layers in turn, plus the others in turn."""

    def __init__(self, count, **layers):
        super().__init__()
        self.count = count
        for name in sorted(layers):  # stored in another order than they run
            self.add_module(name, layers[name])
        self.order = list(layers.values())

    def forward(self, inputs):
        return nn.Sequential(*self.order[: self.count])(inputs) + nn.Sequential(*self.order[self.count :])(
            inputs
        )


def conv(inputs, outputs, size=3, stride=1, groups=1):
    return [
        nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False),
        nn.BatchNorm2d(outputs),
    ]


def iresnet(adaface, blocks=(1, 2, 11, 1)):
    stages, channels = [], 2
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
    first, last = (
        [*conv(3, 2), nn.PReLU(2)],
        [
            nn.BatchNorm2d(16),
            nn.Dropout(),
            nn.Flatten(),
            nn.Linear(16 * 49, 8),
            nn.BatchNorm1d(8, affine=not adaface),
        ],
    )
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


def as_if_trained(network):
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * (parameter.dim() == 1)
    for _ in range(3):
        network(IMAGES + torch.randn_like(IMAGES))
    return network.half().float().eval().requires_grad_(False)


def embeddings(network):
    units = [nn.functional.normalize(network(view)) for view in (IMAGES, IMAGES.flip(-1))]
    return nn.functional.normalize(sum(units))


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
        FaceModel.load("mine.safetensors", "cpu").embed_crops(PIXELS), wanted, atol=1e-4
    )


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (lambda: {"weights": MakesAFolder()}, "runs no code"),
        (lambda: nn.Linear(2, 2), "not a file of weights alone"),
        (lambda: nn.Linear(2, 2).state_dict(), "an unknown layout, with tensors such as weight, bias"),
        (
            lambda: iresnet(True).state_dict() | {"body.0.res_layer.se.weight": torch.ones(1)},
            "like AdaFace IResNet, but not",
        ),
    ],
)
def test_what_cannot_be_imported(cli, contents, message):
    torch.save(contents(), "a.pt")
    assert message in cli("import", "a.pt", "--output", "a.safetensors", code=2).err
    assert os.listdir() == ["a.pt"]  # noqa: PTH208


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            *conv(3, 4, 3, 4),
            nn.PReLU(4),
            nn.MaxPool2d(3, 2, 1),
            nn.ZeroPad2d((0, 1, 0, 1)),
            nn.Conv2d(4, 4, 2),
            nn.ReLU6(),
        )
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(4, 4, 1), nn.Hardsigmoid())
        self.rest = nn.Sequential(nn.BatchNorm2d(8), nn.LeakyReLU(0.2), nn.AvgPool2d(2), nn.Hardswish())
        self.neck = nn.Sequential(
            nn.Linear(8 * 49, 8),
            nn.BatchNorm1d(8),
            nn.PReLU(8),
            nn.LayerNorm(8),
            nn.GELU(),
            nn.Linear(8, 8, bias=False),
        )

    def forward(self, images):
        maps = self.stem(images)
        maps = self.rest(
            torch.cat([maps * self.gate(maps), maps.tanh() - maps.mean((2, 3), keepdim=True)], 1)
        )
        return self.neck(maps.view(maps.size(0), -1))


def export(network, example=IMAGES, **options):
    torch.onnx.export(network, (example,), "theirs.onnx", dynamo=False, opset_version=17, **options)


@pytest.mark.filterwarnings("ignore")
def test_an_imported_graph_trains_takes_a_head_and_exports(cli, crops):
    export(network := as_if_trained(Assorted()), input_names=["data"], dynamic_axes={"data": {0: "n"}})
    assert (
        "of onnxruntime"
        in cli("import", "theirs.onnx", "--output", "mine.safetensors", "--preprocessing", "arcface").out
    )
    model = FaceModel.load("mine.safetensors", "cpu")
    np.testing.assert_allclose(model.embed_crops(PIXELS), embeddings(network), atol=1e-4)
    assert model.encoder.traits.map_shape == (8, 7, 7)

    data = f"data.root={crops}", "data.aligned=true", "data.held_out_people=0.4", "optim.batch_size=8"
    cli("train", "--config", "finetune", "init=mine.safetensors", *data, "optim.max_steps=1", "output=run")
    before, after = weights(".", "mine"), weights("run", "model")
    for name, parameter in model.encoder.named_parameters():  # Adam's first step is its rate
        assert (after[name] - before[name]).abs().max() == pytest.approx(
            2e-3 * parameter.square().mean().sqrt().clamp_min(1e-3).item(), rel=0.05
        )
    assert all(torch.equal(before[name], after[name]) for name in before if "running" in name)
    cli("train", "--config", "confidence", "init=run", *data, "optim.max_steps=2", "output=sure")
    assert FaceModel.load("sure").export("sure.onnx") < 1e-4


def graph(text, **stored):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 15]> g {text}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.float32(value), name) for name, value in stored.items()
    )
    onnx.save(model, "theirs.onnx")


MEANS = "p = GlobalAveragePool(x) out = Flatten(p)"
RAW = "{mean: 0, std: 1}"
ODD = {
    "fixed batch": "(float[2,3,112,112] x) => (float[2,3] out) {" + MEANS + "}",
    "unused inputs": "(float[N,10] points, float[N,3,112,112] x, int64[1] n) => (float[N,3] out) {"
    + MEANS
    + "}",
    "NHWC bytes": "(uint8[N,112,112,3] b) => (float[N,3] out) "
    "{ f = Cast<to=1>(b) x = Transpose<perm=[0,3,1,2]>(f) " + MEANS + "}",
    "later output": "(float[N,3,112,112] x) => (float[N,3,112,112] map, float[N,3] logits, float[N,3] "
    "out) { map = Relu(x) " + MEANS + " logits = Neg(out) }",
}


@pytest.mark.parametrize("name", ODD)
def test_odd_graphs_run_and_import(cli, name):
    graph(ODD[name])
    cli("import", "theirs.onnx", "--output", "mine.safetensors", "--preprocessing", RAW)
    for model in FaceModel.load("theirs.onnx", "cpu", RAW), FaceModel.load("mine.safetensors", "cpu"):
        faces = model.embed_crops(PIXELS)
        np.testing.assert_allclose(faces.embeddings * faces.norms[:, None], PIXELS.mean((1, 2)), rtol=1e-4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "(float[N,3,112,112] raw) => (float[N,3] out) { x = Sub(raw, c) " + MEANS + "}",
            "would do it twice",
        ),
        (ODD["NHWC bytes"], "would do it twice"),
        ("(float[1,3,64,64] x) => (float[1,3,64,64] out) { out = Relu(x) }", "is it a detector?"),
        (
            "(float[1,3,112,112] y, float[1] points) => (float[1,3] out) { x = Add(y, points) " + MEANS + "}",
            "needs the input 'points'",
        ),
        (
            "(float[N,3,112,112] y) => (float[N,3] out) { x = Cos(y) " + MEANS + "}",
            "cannot import the operator Cos",
        ),
    ],
)
def test_graphs_that_are_refused(cli, text, message):
    graph(text, c=127.5)
    assert (
        message
        in cli("import", "theirs.onnx", "--output", "a.safetensors", "--preprocessing", "arcface", code=2).err
    )


@pytest.mark.filterwarnings("ignore")
def test_an_onnx_file_keeps_a_threshold_and_a_kappa_beside_it(cli, crops):
    export(nn.Sequential(nn.AvgPool2d(16), nn.Flatten()))
    before, options = Path("theirs.onnx").read_bytes(), ("--model", "theirs.onnx", "--aligned")
    cli(
        "eval",
        "folder",
        "--root",
        crops,
        *options,
        "--preprocessing",
        "arcface",
        "--store-threshold",
        "accuracy",
    )
    cli("calibrate", crops, *options)
    result = json.loads(cli("verify", crops / "p0/0.png", crops / "p0/1.png", *options, "--json").out)
    assert (result["same"], min(result["kappa"]) > 0, Path("theirs.onnx").read_bytes()) == (
        True,
        True,
        before,
    )
    for score in "cosine", "mls":
        cli("eval", "folder", "--root", crops, *options, "--score", score, "--json", score)
    assert read_json("mls")["auc"] >= read_json("cosine")["auc"] - 1e-3
    assert FaceModel.load("theirs.onnx", "cpu", "{color: bgr}").card.threshold is None
    export(nn.Sequential(nn.AvgPool2d(8), nn.Flatten()))
    with pytest.raises(InputError, match="state its preprocessing"):
        FaceModel.load("theirs.onnx", "cpu")


def test_anyones_module_embeds_and_exports_and_is_left_as_it_was():
    network = as_if_trained(Assorted())
    wanted = embeddings(network)
    network.train().neck.eval()
    model = FaceModel.from_module(network)
    np.testing.assert_allclose(model.embed(list(PIXELS), aligned=True), wanted, atol=1e-5)
    model.export("mine.onnx")
    np.testing.assert_allclose(FaceModel.load("mine.onnx", "cpu").embed_crops(PIXELS), wanted, atol=1e-4)
    assert (network.training, network.stem[1].training, network.neck[1].training) == (True, True, False)
    with pytest.raises(InputError, match="needs a registered backbone"):
        model.save("mine.safetensors")
    before = model.signature()
    network.neck[-1].weight.data[:4] *= -1
    assert np.abs(model.signature() - before).max() > 0.01


def test_a_registered_module_can_be_saved():
    from vmffl.backbones import Res27

    options = {"dim": 8, "width": 2, "downsample": 4}
    model = FaceModel.from_module(
        Res27(**options), {"template": "112x96", "color": "grey"}, {"name": "res27", **options}
    )
    model.save("mine.safetensors")
    np.testing.assert_allclose(
        *(m.embed(pattern(0), aligned=True) for m in (model, FaceModel.load("mine.safetensors"))), atol=1e-5
    )


def test_fine_tuning_starts_at_the_class_means_and_says_when_it_harms(cli, trained):
    arguments = (
        "train",
        "--config",
        "finetune",
        f"init={trained}",
        "data.root=demo:train",
        "run.log_every=1",
        "optim.epochs=1",
    )
    losses = []
    for fit in "true", "false":
        result = cli(*arguments, f"optim.fit_directions={fit}", "optim.lr=3", f"output={fit}")
        losses.append(next(record["loss"] for record in records(fit) if "loss" in record))
    assert losses[0] < losses[1] / 2
    assert "training made things worse" in result.err
    before, best = weights(trained.parent, "model"), weights("false", "best")
    assert all(torch.equal(before[name], best[name]) for name in before if name != "trained_on")

"""Other projects' ONNX graphs, with random weights."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import read_json, weights
from networks import IMAGES, PIXELS, Assorted, as_if_trained, embeddings
from torch import nn

from vmffl import FaceModel, InputError

onnx = pytest.importorskip("onnx")


def export(network, example=IMAGES, **options):
    torch.onnx.export(network, (example,), "theirs.onnx", dynamo=False, opset_version=17, **options)


@pytest.mark.filterwarnings("ignore")
def test_an_imported_graph_trains_takes_a_head_and_exports(cli, crops):
    export(network := as_if_trained(Assorted()), input_names=["data"], dynamic_axes={"data": {0: "n"}})
    assert (
        "relative difference from onnxruntime"
        in cli("import", "theirs.onnx", "--output", "mine.safetensors", "--preprocessing", "arcface").out
    )
    model = FaceModel.load("mine.safetensors", "cpu")
    np.testing.assert_allclose(model.embed(PIXELS, aligned=True), embeddings(network), atol=1e-4)
    assert model.encoder.traits.map_shape == (8, 7, 7)

    data = f"data.root={crops}", "data.aligned=true", "data.held_out_people=0.4", "optim.batch_size=8"
    cli("train", "--config", "finetune", "init=mine.safetensors", *data, "optim.max_steps=1", "output=run")
    before = weights(".", "mine")
    after = weights("run", "model")
    for name, parameter in model.encoder.named_parameters():  # Adam's first step is its learning rate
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
        faces = model.embed(PIXELS, aligned=True)
        np.testing.assert_allclose(faces.embeddings * faces.norms[:, None], PIXELS.mean((1, 2)), rtol=1e-4)


@pytest.mark.parametrize(("first", "second"), [("a", "b"), ("feature", "embedding"), ("score", "logits")])
def test_an_ambiguous_output_must_be_named_unless_an_earlier_release_chose_it(cli, first, second):
    means = PIXELS.mean((1, 2))
    nodes = f"p = GlobalAveragePool(x) {first} = Flatten(p) {second} = Concat<axis=1>({first}, {first})"
    graph(f"(float[N,3,112,112] x) => (float[N,3] {first}, float[N,6] {second}) {{ {nodes} }}")
    importing = "import", "theirs.onnx", "--output", "a.safetensors", "--preprocessing", RAW
    assert f"""--preprocessing '{{output: "{first}"}}'""" in cli(*importing, code=2).err
    with pytest.raises(InputError, match=rf"'{first}' \(3 numbers\), '{second}' \(6 numbers\)"):
        FaceModel.load("theirs.onnx", "cpu", RAW)

    model = FaceModel.load("theirs.onnx", "cpu", f"{{mean: 0, std: 1, output: {first}}}")
    faces = model.embed(PIXELS, aligned=True)
    np.testing.assert_allclose(faces.embeddings * faces.norms[:, None], means, rtol=1e-4)
    model.store_card("theirs.onnx")
    assert len(FaceModel.load("theirs.onnx", "cpu").signature()) == 3

    sidecar = read_json("theirs.onnx.vmffl.json")
    sidecar["contents"]["model"]["output"] = None
    Path("theirs.onnx.vmffl.json").write_text(json.dumps(sidecar))
    assert len(FaceModel.load("theirs.onnx", "cpu").signature()) == 6


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "(float[N,3,112,112] raw) => (float[N,3] out) { x = Sub(raw, c) " + MEANS + "}",
            "would normalise them twice",
        ),
        (ODD["NHWC bytes"], "would normalise them twice"),
        ("(float[1,3,64,64] x) => (float[1,3,64,64] out) { out = Relu(x) }", "not a detector"),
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
    before = Path("theirs.onnx").read_bytes()
    options = ("--model", "theirs.onnx", "--aligned")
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
    assert result["same"] is True
    assert min(result["kappa"]) > 0
    assert Path("theirs.onnx").read_bytes() == before
    for score in "cosine", "mls":
        cli("eval", "folder", "--root", crops, *options, "--score", score, "--json", score)
    assert read_json("mls")["auc"] >= read_json("cosine")["auc"] - 1e-3
    assert FaceModel.load("theirs.onnx", "cpu", "{color: bgr}").card.threshold is None
    export(nn.Sequential(nn.AvgPool2d(8), nn.Flatten()))
    with pytest.raises(InputError, match="specify its preprocessing"):
        FaceModel.load("theirs.onnx", "cpu")

"""Files from other exporters give their publisher's embeddings, and keep what was stored beside them."""

from pathlib import Path

import numpy as np
import pytest
import torch
from networks import PIXELS, embeddings
from torch import nn
from torch.nn.functional import pad, prelu

from vmffl import FaceModel, InputError
from vmffl.embeddings import Threshold
from vmffl.files import published
from vmffl.model.files import write_model
from vmffl.model.interchange.importing import import_model

onnx = pytest.importorskip("onnx")

RANDOM = torch.Generator().manual_seed(0)
KERNEL = torch.randn(4, 3, 28, 28, generator=RANDOM) / 50
MATRIX = torch.randn(64, 8, generator=RANDOM)
SLOPES = torch.tensor([0.1, 0.5, 2.0])
STORED = {"kernel": KERNEL, "matrix": MATRIX, "slopes": SLOPES}
CONVOLVE = "m = Conv<strides=[28,28]>(y, kernel) "
REST = CONVOLVE + "f = Flatten(m) out = MatMul(f, matrix)"
PLAIN = "y = Identity(x) " + REST
THEIRS = Path("theirs.onnx")


def rest(images):
    return torch.conv2d(images, KERNEL, stride=28).flatten(1) @ MATRIX


def write_graph(nodes, opset=19, rows="N", half=False, stored=STORED, **save_options):
    kind = "float16" if half else "float"
    ports = f"({kind}[N,3,112,112] x) => ({kind}[{rows},8] out)"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}]> g {ports} {{ {nodes} }}')
    for name, tensor in stored.items():
        values = tensor.half() if half else tensor
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.numpy(), name))
    onnx.save(model, THEIRS, **save_options)


def constant(name, values):
    return f"{name} = Constant<value_ints={values}>() "


GRAPHS = {
    "nodes out of order": (rest, {"nodes": REST + " h = Cast<to=10>(x) y = Cast<to=1>(h)"}),
    "float16": (rest, {"nodes": PLAIN, "half": True}),
    "traced on one image": (
        rest,
        {"nodes": constant("s", [1, -1]) + PLAIN.replace("Flatten(m)", "Reshape(m, s)")},
    ),
    "traced on two images": (
        rest,
        {"nodes": constant("s", [2, -1]) + PLAIN.replace("Flatten(m)", "Reshape(m, s)"), "rows": 2},
    ),
    "MXNet's batch norm": (
        lambda x: rest(nn.functional.batch_norm(x, SLOPES, SLOPES, SLOPES, SLOPES)),
        {"nodes": "y = BatchNormalization<spatial=0>(x, slopes, slopes, slopes, slopes) " + REST, "opset": 8},
    ),
    "MXNet's PReLU": (lambda x: rest(prelu(x, SLOPES)), {"nodes": "y = PRelu(x, slopes) " + REST}),
    "reflected border": (
        lambda x: rest(pad(x, (2, 1, 9, 0), "reflect")),
        {"nodes": constant("p", [0, 0, 9, 2, 0, 0, 0, 1]) + 'y = Pad<mode="reflect">(x, p) ' + REST},
    ),
    "repeated border on one axis": (
        lambda x: rest(pad(x, (9, 0, 0, 0), "replicate")),
        {"nodes": constant("p", [9, 0]) + constant("a", [-1]) + 'y = Pad<mode="edge">(x, p, "", a) ' + REST},
    ),
    "wrapped border": (
        lambda x: rest(pad(x, (0, 0, 9, 0), "circular")),
        {"nodes": constant("p", [0, 0, 9, 0, 0, 0, 0, 0]) + 'y = Pad<mode="wrap">(x, p) ' + REST},
    ),
    "reduction without axes": (
        lambda x: rest(torch.stack([image - 50 * image.mean() for image in x])),
        {
            "nodes": "c = Constant<value_float=50.0>() a = ReduceMean<keepdims=0>(x) b = Mul(a, c) "
            "y = Sub(x, b) " + REST
        },
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_runs_and_imports_as_its_exporter_meant(cli, name):
    network, options = GRAPHS[name]
    write_graph(**options)
    cli("import", THEIRS, "--preprocessing", "arcface", "--output", "mine.safetensors")
    for model in FaceModel.load(THEIRS, "cpu", "arcface"), FaceModel.load("mine.safetensors", "cpu"):
        np.testing.assert_allclose(model.embed(PIXELS, aligned=True), embeddings(network), atol=3e-3)


def test_the_weights_of_a_float16_graph_are_trainable():
    write_graph(PLAIN, half=True)
    _, encoder, _ = import_model(THEIRS, "arcface")
    assert sum(parameter.numel() for parameter in encoder.parameters()) == KERNEL.numel() + MATRIX.numel()


EXTERNAL = {"save_as_external_data": True, "location": "theirs.onnx.data"}


def test_a_missing_or_short_data_file_is_named():
    write_graph(PLAIN, **EXTERNAL)
    Path("theirs.onnx.data").write_bytes(b"short")
    with pytest.raises(InputError, match=r"theirs\.onnx\.data cannot be read"):
        FaceModel.load(THEIRS, "cpu", "arcface")
    Path("theirs.onnx.data").unlink()
    with pytest.raises(InputError, match=r"theirs\.onnx\.data, which is missing"):
        FaceModel.load(THEIRS, "cpu", "arcface")


def store_threshold(path, preprocessing=None, detector=None):
    model = FaceModel.load(path, "cpu", preprocessing, detector)
    threshold = Threshold(value=0.125, score="cosine", pool="mean", origin="a test")
    model.card = model.card.model_copy(update={"threshold": threshold})
    model.store_card(path)


def test_a_threshold_is_dropped_when_the_external_weights_change():
    write_graph(PLAIN, **EXTERNAL)
    store_threshold(THEIRS, "arcface")
    assert FaceModel.load(THEIRS, "cpu").card.threshold.value == 0.125
    data = Path("theirs.onnx.data")
    (-np.fromfile(data, np.float32)).tofile(data)
    assert FaceModel.load(THEIRS, "cpu", "arcface").card.threshold is None


@pytest.mark.parametrize(
    ("stored", "given", "used"),
    [
        ("mtcnn", "{detector: yunet}", "yunet"),
        ("yunet", "{detector: mtcnn}", "mtcnn"),
        ("yunet", "arcface", "yunet"),
    ],
)
def test_a_stated_detector_replaces_the_stored_one(stored, given, used):
    write_graph(PLAIN)
    store_threshold(THEIRS, "arcface", stored)
    assert FaceModel.load(THEIRS, "cpu", given).card.model.crop.detector == used
    assert import_model(THEIRS, given)[0].model.crop.detector == used


def test_an_imported_copy_of_sface_has_the_threshold_beside_it(stand_in):
    store_threshold(stand_in)
    assert import_model(stand_in, None)[0].threshold.value == 0.125


def test_an_exported_module_opens_with_its_sidecar():
    FaceModel.from_module(nn.Sequential(nn.AvgPool2d(56), nn.Flatten())).export(THEIRS)
    store_threshold(THEIRS)
    assert FaceModel.load(THEIRS, "cpu").card.threshold.value == 0.125
    with pytest.raises(InputError, match="carries its own preprocessing"):
        FaceModel.load(THEIRS, "cpu", "arcface")


@pytest.mark.parametrize(("best_scale", "warns"), [(1, False), (2, True)])
def test_a_runs_folder_names_a_best_model_with_other_weights(caplog, best_scale, warns):
    Path("run").mkdir()
    for name, scale in ("model", 1), ("best", best_scale):
        write_graph(PLAIN, stored=STORED | {"matrix": scale * MATRIX})
        card, encoder, _ = import_model(THEIRS, "arcface")
        write_model(Path(f"run/{name}.safetensors"), card, encoder, [])
    store_threshold("run/model.safetensors")
    FaceModel.load("run", "cpu")
    assert ("best.safetensors" in caplog.text) == warns


def test_a_damaged_download_is_replaced(stand_in, monkeypatch):
    cached = Path(stand_in.name)
    cached.write_bytes(b"cut short")

    def download(repository, file, force_download=False):
        if force_download:
            cached.write_bytes(stand_in.read_bytes())
        return str(cached)

    monkeypatch.delenv("VMFFL_MODELS")
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: str(cached))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert published.published_file("sface").read_bytes() == stand_in.read_bytes()

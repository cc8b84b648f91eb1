import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import read_json

from vmffl import FaceModel, InputError
from vmffl.model import ModelSettings
from vmffl.model.encoder import Encoder
from vmffl.model.runners import TorchRunner
from vmffl.model.spec import ModelCard

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
SMALL = {"width": 2, "dim": 8}
MODELS = {
    "res27": {"backbone": {**SMALL, "blocks": [1, 0, 1, 0]}, "mirror": "max"},
    "caffe": {
        "backbone": {**SMALL, "blocks": [0, 1, 0], "padding": "caffe", "downsample": 2, "batch_norm": "all"},
        "mirror": "none",
    },
    "ensemble": {"backbone": {**SMALL, "blocks": [0, 1, 0], "strided": 2, "dropout": 0.3}, "members": 2},
    "casianet": {"backbone": {**SMALL, "name": "casianet"}, "mirror": "mean"},
    "iresnet": {"backbone": {**SMALL, "name": "iresnet18"}},
}


@pytest.mark.parametrize("name", MODELS)
def test_onnxruntime_equals_torch_at_any_batch_size(name):
    card = ModelCard(model=ModelSettings(**MODELS[name]), has_head=True)
    encoder = Encoder(card.model, has_head=True).eval()
    torch.nn.init.normal_(encoder.head.layers[-1].weight)
    FaceModel(card, TorchRunner(encoder)).export("model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    height, width, channels = card.model.crop.shape
    for count in 1, 2, 7:
        images = 2 * torch.rand(count, channels, height, width) - 1
        found = session.run(["embedding", "norm", "kappa"], {"images": images.numpy()})
        torch.testing.assert_close(
            list(map(torch.tensor, found)), list(encoder(images)), atol=1e-4, rtol=1e-4
        )
    stated = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    assert (stated["mean"], stated["std"], stated["color"]) == (127.5, 127.5, card.model.crop.color)
    assert b"site-packages" not in Path("model.onnx").read_bytes()


def test_an_exported_model_evaluates_like_its_source(cli, confident, orl):
    cli("export", "--model", confident, "--output", "model.onnx")
    for name, model in ("torch", confident), ("onnx", "model.onnx"):
        cli("eval", "folder", "--root", orl / "test", "--model", model, "--score", "mls", "--json", name)
    assert read_json("onnx")["auc"] == pytest.approx(read_json("torch")["auc"], abs=1e-5)
    cli("embed", "--model", confident, orl / "test/s31", "--output", "gallery.npz")
    assert (
        FaceModel.load("model.onnx").identify(orl / "test/s31/1.pgm", "gallery.npz")[0].matches[0].person
        == "1"
    )
    red = np.full((112, 96, 3), (255, 0, 0), np.uint8)
    np.testing.assert_allclose(
        *(FaceModel.load(path).embed(red, aligned=True) for path in (confident, "model.onnx")), atol=1e-4
    )
    Path("cut.onnx").write_bytes(Path("model.onnx").read_bytes()[:5000])
    with pytest.raises(InputError, match=r"cut\.onnx: truncated"):
        FaceModel.load("cut.onnx")


@pytest.mark.parametrize("batch", [1, "N"])
def test_another_projects_model_gets_the_stated_preprocessing(batch):
    text = f"g (float[{batch},3,112,112] data) => (float[{batch},3] out)"
    text += "{ p = GlobalAveragePool(data) out = Flatten(p) }"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 15]> {text}'), "means.onnx")
    red = [np.full((112, 112, 3), (255, 0, 0), np.uint8)] * 3
    for preprocessing, wanted in ("arcface", [1, -1, -1]), ("{color: bgr, mean: 0, std: 1}", [0, 0, 255]):
        faces = FaceModel.load("means.onnx", preprocessing=preprocessing).embed(red, aligned=True)
        np.testing.assert_allclose(faces.embeddings * faces.norms[:, None], [wanted] * 3, atol=1e-3)
    for preprocessing, message in (
        (None, "state its preprocessing"),
        ("{template: 112x96}", "takes input of shape"),
    ):
        with pytest.raises(InputError, match=message):
            FaceModel.load("means.onnx", preprocessing=preprocessing)

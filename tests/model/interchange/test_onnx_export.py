import json
from pathlib import Path

import numpy as np
import pytest
from helpers import REPOSITORY, read_json

from vmffl import FaceModel, InputError

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def test_an_exported_model_evaluates_like_its_source(cli, confident, orl):
    cli("export", "--model", confident, "--output", "model.onnx")
    stated = onnxruntime.InferenceSession("model.onnx").get_modelmeta().custom_metadata_map["preprocessing"]
    assert json.loads(stated) == {
        "template": "112x96",
        "color": "grey",
        "mean": 127.5,
        "std": 127.5,
        "mirror": "none",
    }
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
    for preprocessing, wanted in ("arcface", [1, -1, -1]), ("{color: BGR, mean: 0, std: 1}", [0, 0, 255]):
        faces = FaceModel.load("means.onnx", preprocessing=preprocessing).embed(red, aligned=True)
        np.testing.assert_allclose(faces.embeddings * faces.norms[:, None], [wanted] * 3, atol=1e-3)
    for preprocessing, message in (
        (None, "specify its preprocessing"),
        ("{template: 112x96}", "takes input of shape"),
    ):
        with pytest.raises(InputError, match=message):
            FaceModel.load("means.onnx", preprocessing=preprocessing)


def test_auto_precision_means_fp32_even_if_the_hardware_has_16_bits(monkeypatch):
    path = REPOSITORY / "tests/stored/2a69c62/model.onnx"
    monkeypatch.setattr("vmffl.devices.hardware.cpu_supports_bfloat16", lambda: True)
    signature = FaceModel.load(path, "cpu").signature()
    np.testing.assert_array_equal(FaceModel.load(path, "cpu", precision="auto").signature(), signature)
    with pytest.raises(InputError, match="cannot be changed"):
        FaceModel.load(path, "cpu", precision="bf16")

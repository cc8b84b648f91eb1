"""`vmffl export --with-detector`, against vmffl's own pipeline, in which OpenCV runs the detector."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from blob_detector import blobs
from helpers import photograph

from vmffl import FaceModel, InputError
from vmffl.align import Aligner, Face
from vmffl.embeddings import Threshold
from vmffl.model.interchange import detector_export as export

REAL = Path(os.environ.get("VMFFL_MODELS", "nowhere")).absolute()

# The central face, the largest and the most confident are three different ones. The last is unlikely.
GROUP = blobs(
    (900, 1200), (600, 450, 40, 0.8), (250, 250, 380, 0.7), (1000, 700, 100, 1), (900, 200, 100, 0.17)
)
IMAGES = {
    "small": blobs((240, 300), (150, 120, 56, 1)),
    "at the edge": blobs((200, 310), (290, 30, 40, 1)),
    "settled at the first size": blobs((800, 1000), (500, 400, 170, 0.8)),
    "large": blobs((2003, 3301), (1600, 1000, 1100, 1)),
    "small in a large image": blobs((2000, 3000), (700, 500, 56, 1)),
    "small and central": blobs((1200, 1600), (300, 300, 280, 1), (804, 604, 26, 1)),
    "panorama": blobs((300, 2400), (1200, 150, 170, 1)),
    "close-up": blobs((320, 320), (160, 160, 224, 1)),
    "group": GROUP,
}


def faces_in(session, image, max_faces=None):
    inputs = {"image": image} if max_faces is None else {"image": image, "max_faces": np.array(max_faces)}
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))


def assert_first_row_is_vmffls(faces, model, image):
    (crop,) = Aligner(model.card.model.crop, "cpu").crops([Face("image", image)])
    expected = model.embed(crop.pixels, aligned=True)
    np.testing.assert_allclose(faces["box"][0], crop.box, atol=0.2)
    np.testing.assert_allclose(faces["landmarks"][0], crop.landmarks, atol=0.2)
    assert faces["confidence"][0] == pytest.approx(crop.confidence, abs=1e-3)
    np.testing.assert_allclose(faces["embedding"][:1], expected.embeddings, atol=5e-3)
    np.testing.assert_allclose(faces["norm"][:1], expected.norms, rtol=5e-3)
    assert ("kappa" in faces) == model.card.has_kappa
    if model.card.has_kappa:
        np.testing.assert_allclose(faces["kappa"][:1], expected.kappa, rtol=2e-2)


def small_model(preprocessing="arcface"):
    network = torch.nn.Sequential(
        torch.nn.Conv2d(3, 4, 16, 16), torch.nn.PReLU(4), torch.nn.Flatten(), torch.nn.Linear(196, 8)
    )
    return FaceModel.from_module(network, preprocessing)


@pytest.fixture(scope="module")
def session(exported):
    return onnxruntime.InferenceSession(exported.graph)


@pytest.mark.parametrize("name", IMAGES)
def test_the_first_row_is_vmffls_face_whatever_max_faces_is(session, exported, blob_yunet, name):
    model = FaceModel.load(exported.model, "cpu", detector="yunet")
    for max_faces in 1, None:
        assert_first_row_is_vmffls(faces_in(session, IMAGES[name], max_faces), model, IMAGES[name])


@pytest.mark.cuda
@pytest.mark.skipif(
    "CUDAExecutionProvider" not in onnxruntime.get_available_providers(), reason="needs onnxruntime-gpu"
)
def test_the_graph_runs_on_a_gpu(session, exported):
    on_gpu = onnxruntime.InferenceSession(
        exported.graph, providers=[("CUDAExecutionProvider", {"use_tf32": 0})]
    )
    for image in GROUP, IMAGES["large"], blobs((9, 9)):
        expected = faces_in(session, image)["embedding"]
        np.testing.assert_allclose(faces_in(on_gpu, image)["embedding"], expected, atol=5e-3)


def test_the_likely_faces_come_in_the_order_of_choice(session, exported, blob_yunet):
    expected = FaceModel.load(exported.model, "cpu", detector="yunet").embed(GROUP, face="all")
    from_left_to_right = [1, 0, 2]
    faces = faces_in(session, GROUP)
    np.testing.assert_allclose(faces["box"], expected.boxes[from_left_to_right], atol=0.2)
    np.testing.assert_allclose(faces["embedding"], expected.embeddings[from_left_to_right], atol=5e-3)
    for max_faces, count in (0, 0), (2, 2), (9, 3), (-1, 3):
        for name, rows in faces_in(session, GROUP, max_faces).items():
            np.testing.assert_array_equal(rows, faces[name][:count])


def test_small_faces_are_searched_for_even_when_the_chosen_face_is_settled(session):
    image = blobs((1200, 1600), (800, 600, 280, 1), (204, 204, 26, 1))
    assert len(faces_in(session, image)["box"]) == 2


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (33, 31), (1, 5000), (1601, 2), (1700, 1700)])
def test_an_image_without_a_face_gives_no_rows(session, size):
    shapes = {name: rows.shape for name, rows in faces_in(session, blobs(size)).items()}
    assert shapes == {
        "embedding": (0, 16),
        "norm": (0,),
        "kappa": (0,),
        "box": (0, 4),
        "landmarks": (0, 5, 2),
        "confidence": (0,),
    }


def nodes_of(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_of(attribute.g)


def test_the_file_is_standard_onnx_and_describes_itself(exported):
    model = onnx.load(exported.graph)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in nodes_of(model.graph)} == {""}
    assert [opset.domain for opset in model.opset_import] == [""]
    assert not model.functions
    assert b".py" not in exported.graph.read_bytes()

    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    card = FaceModel.load(exported.model, "cpu", detector="yunet").card
    assert metadata["vmffl"]["contents"] == card.without_program()
    assert metadata["vmffl_detector"]["licence"] == "blob terms"


def test_the_command_exports_a_kappa_head(cli, confident, blob_yunet):
    result = cli("export", "--model", confident, "--with-detector", "--output", "faces.onnx")
    assert "wrote faces.onnx" in result.out
    assert "MTCNN" not in result.err
    faces = faces_in(onnxruntime.InferenceSession("faces.onnx"), GROUP)
    assert_first_row_is_vmffls(faces, FaceModel.load(confident, "cpu", detector="yunet"), GROUP)


@pytest.mark.parametrize(("choice", "fitted_with"), [("largest", "mtcnn"), ("confident", "yunet")])
def test_a_colour_model_keeps_its_choice_of_face_and_warns_of_mtcnns_threshold(
    blob_yunet, caplog, choice, fitted_with
):
    model = small_model({"color": "bgr", "face": choice, "detector": "yunet"})
    threshold = Threshold(value=0.3, score="cosine", pool="mean", origin="made up", detector=fitted_with)
    model.card = model.card.model_copy(update={"threshold": threshold})
    model.export_with_detector("faces.onnx")
    assert ("--detector yunet --store-threshold" in caplog.text) == (fitted_with == "mtcnn")
    session = onnxruntime.InferenceSession("faces.onnx")
    for image in GROUP, IMAGES["settled at the first size"]:
        assert_first_row_is_vmffls(faces_in(session, image, max_faces=1), model, image)


def test_a_graph_that_differs_from_vmffl_is_not_written(blob_yunet, monkeypatch):
    monkeypatch.setattr(export, "HALF_WHITE", 50)
    Path("faces.onnx").write_text("an earlier file")
    with pytest.raises(InputError, match=r"faces\.onnx was not written"):
        small_model().export_with_detector("faces.onnx")
    assert Path("faces.onnx").read_text() == "an earlier file"


def test_a_model_of_whole_images_is_refused():
    with pytest.raises(InputError, match="does not use a face detector"):
        small_model({"template": "resize"}).export_with_detector("faces.onnx")


def test_vmffl_says_what_the_file_is_when_it_is_given_as_a_model(cli, exported):
    for command in ["verify", "a", "b", "--model"], ["import", "--output", "mine.safetensors"]:
        assert "is from `vmffl export --with-detector`" in cli(*command, exported.graph, code=2).err


@pytest.mark.skipif(len(list(REAL.glob("face_*.onnx"))) < 2, reason="needs SFace and YuNet in VMFFL_MODELS")
def test_the_real_sface_and_yunet(orl, monkeypatch):
    monkeypatch.setenv("VMFFL_MODELS", str(REAL))
    model = FaceModel.load("sface", "cpu", detector="yunet")
    assert model.export_with_detector("faces.onnx") > 0.999
    session = onnxruntime.InferenceSession("faces.onnx")
    for image in photograph(orl), photograph(orl, size=(3000, 4000), scale=15):
        assert faces_in(session, image)["embedding"][0] @ model.embed(image).embeddings[0] > 0.999

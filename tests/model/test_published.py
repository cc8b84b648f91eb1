"""Models by name.

A stand-in with a checksum of its own plays SFace; the real files are used where they are.
"""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import pattern, photograph

from vmffl import FaceModel
from vmffl.align import Aligner, CropSettings, Face
from vmffl.files import published

REAL = Path(os.environ.get("VMFFL_MODELS", "nowhere")).absolute()


def test_by_name_by_checksum_and_imported_it_is_one_model(cli, stand_in, crops):
    Path("renamed.onnx").write_bytes(stand_in.read_bytes())
    cli("import", "sface", "--output", "mine.safetensors")
    verify = "verify", crops / "p0/0.png", crops / "p1/0.png", "--aligned", "--model"
    answers = {cli(*verify, model).out for model in ("sface", "SFace", "renamed.onnx", "mine.safetensors")}
    assert len(answers) == 1
    assert all(text in min(answers) for text in ("decision:", "0.3630", "κ:"))
    store = "eval", "folder", "--root", crops, "--aligned", "--store-threshold", "accuracy", "--model"
    assert "vmffl import sface --output" in cli(*store, "sface", code=2).err
    cli(*store, "renamed.onnx")
    assert "best balanced accuracy" in cli(*verify, "renamed.onnx").out
    cli(
        "train", "--config", "finetune", f"data.root={crops}", "data.aligned=true", "data.held_out_people=0.4"
    )
    card = FaceModel.load("runs/finetune/model.safetensors").card
    assert "Apache-2.0" in card.licence
    assert card.threshold is None
    assert card.length_kappa is None
    stand_in.write_bytes(stand_in.read_bytes()[:-1] + b"?")
    assert "second.onnx: its checksum" in cli(*verify, "sface", code=2).err


def test_once_it_is_converted_it_runs_without_the_onnx_package(stand_in, monkeypatch):
    wanted = FaceModel.load("sface", "cpu").signature()
    monkeypatch.setitem(sys.modules, "onnx", None)  # It is slow to import.
    np.testing.assert_array_equal(FaceModel.load("sface", "cpu").signature(), wanted)


def test_it_is_fetched_once_from_a_hub(stand_in):
    data = stand_in.read_bytes()
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            found = self.path == "/some/one/resolve/main/first.onnx"
            self.send_response(200 if found else 404)
            for key, value in {
                "X-Repo-Commit": "a" * 40,
                "ETag": '"b"',
                "Content-Length": len(data) * found,
            }.items():
                self.send_header(key, str(value))
            self.end_headers()
            return found

        def do_GET(self):
            self.wfile.write(data * self.do_HEAD())

    code = (
        f"from vmffl.files.published import *; PUBLISHED['sface'] = {published.PUBLISHED['sface']!r}\n"
        "for _ in range(2): print(published_file('sface').name, flush=True)"
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": "hub",
            "HF_HOME": "home",
            "VMFFL_MODELS": "",
            "no_proxy": "127.0.0.1",
            "HF_HUB_OFFLINE": "0",
        }
        found = subprocess.check_output([sys.executable, "-c", code], env=os.environ | environment, text=True)
        server.shutdown()
    assert found.split() == ["first.onnx"] * 2
    assert asked.count("/some/one/resolve/main/first.onnx") == 2  # HEAD and GET


def test_a_failed_download_takes_no_other_file_and_says_what_else_to_do(cli, monkeypatch):
    asked = set()

    def unreachable(repository, file, **options):
        asked.add(file)
        raise ConnectionError("no route")

    monkeypatch.delenv("VMFFL_MODELS", raising=False)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda repository, file: asked.add(file))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", unreachable)
    message = cli("verify", "--model", "sface", "a", "b", code=2).err
    assert all(
        text in message for text in ("no route", "face_recognition_sface_2021dec.onnx", "VMFFL_MODELS")
    )
    assert asked == {"face_recognition_sface_2021dec.onnx"}
    assert "is a face detector" in cli("verify", "--model", "yunet", "a", "b", code=2).err


def test_a_damaged_download_is_repeated(stand_in, monkeypatch):
    Path("damaged.onnx").write_bytes(stand_in.read_bytes()[:-1])
    monkeypatch.delenv("VMFFL_MODELS")
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: "damaged.onnx")
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda *_, force_download: stand_in if force_download else None
    )
    assert published.published_file("sface") == stand_in


def test_yunets_points_are_brought_back_from_a_reduced_image(monkeypatch):
    class Network:
        """Finds the bright square, and puts its five points at fixed places in it."""

        def setInputSize(self, size):
            assert max(size) <= 320

        def detect(self, bgr):
            rows, columns = np.nonzero(bgr[..., 2] > 127)
            corner = np.array([columns.min(), rows.min()])
            side = np.ptp(rows) + 1
            return 1, np.array([[*corner, side, side, *(corner + side * points - 0.5).ravel(), 0.95]])

    points = np.array([[0.3, 0.4], [0.7, 0.4], [0.5, 0.6], [0.3, 0.75], [0.7, 0.75]])
    monkeypatch.setattr("vmffl.align.yunet.published_file", str)
    monkeypatch.setattr("vmffl.align.yunet._network", lambda *_: Network())
    image = np.zeros((2400, 3200, 3), np.uint8)
    image[700:1700, 1100:2100, 0] = 255
    (crop,) = Aligner(CropSettings(detector="yunet"), "cpu").crops([Face("x", image)])
    np.testing.assert_allclose(crop.landmarks, (1100, 700) + 1000 * points - 0.5, atol=0.01)


@pytest.mark.skipif(len(list(REAL.glob("face_*.onnx"))) < 2, reason="needs SFace and YuNet in VMFFL_MODELS")
@pytest.mark.parametrize("detector", ["mtcnn", "yunet"])
def test_the_real_files_tell_people_apart(orl, detector, monkeypatch):
    monkeypatch.setenv("VMFFL_MODELS", str(REAL))
    model = FaceModel.load("sface", detector=detector)
    first = photograph(orl, 33, 1)
    large = photograph(orl, 33, 2, size=(3000, 4000), scale=15)
    assert [model.verify(first, other).same for other in (large, np.rot90(first), photograph(orl, 35))] == [
        True,
        True,
        False,
    ]


@pytest.mark.skipif(not any(REAL.glob("*sface*.onnx")), reason="needs SFace's file in VMFFL_MODELS")
@pytest.mark.parametrize(("bits", "is_sface"), [(8, True), (5, False)])
def test_sface_with_rounded_weights_is_sface_unless_they_are_too_coarse(monkeypatch, bits, is_sface):
    monkeypatch.setenv("VMFFL_MODELS", str(REAL))
    model = FaceModel.load("sface", "cpu")
    faces = model.embed(pattern(0), aligned=True)
    for weight in model.encoder.parameters():
        if weight.ndim > 1:
            step = 2 * weight.data.flatten(1).abs().amax(1) / 2**bits
            noise = torch.rand(weight.shape) - 0.5
            weight.data += (noise.flatten(1) * step[:, None]).view_as(weight) / 2
    assert np.abs(model.signature() - faces.signature).max() > 0.004
    assert model.has_made(faces) == is_sface

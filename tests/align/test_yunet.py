"""The correction of YuNet's landmarks for a tilted head."""

import os
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import pytest
from helpers import photograph
from PIL import Image

from vmffl import FaceModel
from vmffl.align import Aligner, CropSettings, Face

REAL = Path(os.environ.get("VMFFL_MODELS", "nowhere")).absolute()
LANDMARKS = np.array([-17 - 20j, 17 - 20j, 0, -14 + 20j, 14 + 20j])  # As x + iy, from the centre of the face.


class TooUpright:
    """Finds a red and a green eye. Like YuNet, it reports only the first 12° of their roll."""

    def setInputSize(self, size):
        pass

    def detect(self, bgr):
        eyes = [np.argwhere(bgr[..., channel] > 127) for channel in (2, 1)]
        if not all(map(len, eyes)):
            return 0, None
        left, right = (eye.mean(0) @ [1j, 1] for eye in eyes)
        similarity = (right - left) / (LANDMARKS[1] - LANDMARKS[0])
        centre = left - similarity * LANDMARKS[0]
        roll = np.angle(similarity, deg=True)
        if abs(roll) > 60:
            return 0, None
        points = centre + abs(similarity) * np.exp(1j * np.radians(np.clip(roll, -12, 12))) * LANDMARKS
        half = 45 * abs(similarity)
        box = centre.real - half, centre.imag - half, 2 * half, 2 * half
        return 1, np.array([[*box, *np.c_[points.real, points.imag].ravel(), 0.94 - abs(roll) / 1000]])


@pytest.mark.parametrize("tilt", [0, 8, -25, 30, 45, -45, 90, 120, -130])
@pytest.mark.parametrize("choice", ["central", "all"])
def test_the_landmarks_follow_a_tilted_head(blob_yunet, monkeypatch, tilt, choice):
    monkeypatch.setattr("vmffl.align.yunet._network", lambda *_: TooUpright())
    points = 150 + 110j + 1.5 * np.exp(1j * np.radians(tilt)) * LANDMARKS
    image = np.zeros((240, 300, 3), np.uint8)
    for eye, colour in (points[0], (255, 0, 0)), (points[1], (0, 255, 0)):
        cv2.circle(image, (round(eye.real), round(eye.imag)), 9, colour, thickness=-1)
    (crop,) = Aligner(CropSettings(detector="yunet"), "cpu").crops([Face("a", image)], choice)
    np.testing.assert_allclose(crop.landmarks, np.c_[points.real, points.imag], atol=2.5)


@pytest.mark.skipif(len(list(REAL.glob("face_*.onnx"))) < 2, reason="needs SFace and YuNet in VMFFL_MODELS")
def test_a_real_head_matches_at_45_degrees_in_vmffl_and_in_the_graph(monkeypatch, orl):
    monkeypatch.setenv("VMFFL_MODELS", str(REAL))
    model = FaceModel.load("sface", "cpu")
    model.export_with_detector("faces.onnx")
    graph = onnxruntime.InferenceSession("faces.onnx")
    for person, tilt in (31, 45), (32, -45), (33, 30):
        upright = Image.fromarray(np.pad(photograph(orl, person), ((40, 40), (40, 40), (0, 0))))
        tilted = upright.rotate(tilt, Image.Resampling.BICUBIC)
        wanted, by_vmffl = model.embed([upright, tilted]).embeddings
        (by_graph,) = graph.run(["embedding"], {"image": np.asarray(tilted)})
        assert min(by_vmffl @ wanted, by_graph[0] @ wanted) > 0.8

"""The graph's resizing and warp, against OpenCV's."""

from functools import cache

import cv2
import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx.inliner import inline_local_functions

from vmffl.align import CropSettings
from vmffl.align.warp import GEOMETRIES
from vmffl.model.interchange.detector_export import _settings
from vmffl.model.interchange.detector_graph import shrunk, warp

# Any aliasing or shift shows in noise.
NOISE = np.random.default_rng(0).integers(256, size=(700, 900, 3), dtype=np.uint8)


@cache
def session_of(script):
    model = inline_local_functions(script.to_model_proto(ir_version=9))
    model.graph.ClearField("value_info")
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.ClearField("shape")
    return onnxruntime.InferenceSession(model.SerializeToString())


def run(script, **arguments):
    return session_of(script).run(None, arguments)[0]


@given(full_size=st.tuples(st.integers(1, 200), st.integers(1, 200)), scale=st.floats(0.02, 1))
def test_shrinking_is_opencvs_area_interpolation(full_size, scale):
    image = NOISE[: full_size[1], : full_size[0]]
    size = np.maximum(np.rint(scale * np.float32(full_size)), 1)
    result = run(shrunk, image=image, size=size, factors=np.float32(full_size) / size)
    expected = cv2.resize(image, size.astype(int).tolist(), interpolation=cv2.INTER_AREA)
    np.testing.assert_allclose(result.astype(int), expected, atol=1)


@pytest.mark.parametrize("template", GEOMETRIES)
@given(
    scale=st.floats(0.2, 9),
    angle=st.floats(-3, 3),
    centre=st.tuples(st.integers(-100, 1000), st.integers(-100, 800)),
)
def test_the_warp_is_vmffls_even_for_a_large_face_or_one_outside_the_image(template, scale, angle, centre):
    geometry = GEOMETRIES[template]
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    # The two ways of fitting differ only for landmarks that are unlike the template.
    points = geometry.points - geometry.points.mean(axis=0) + np.random.default_rng(1).normal(0, 6, (5, 2))
    landmarks = (scale * points @ rotation + centre).astype(np.float32)
    settings = _settings(CropSettings(template=template), dim=1)
    fixed = {key: settings[key] for key in ("template", "crop_points", "fits_backwards")}
    crop = run(warp, image=NOISE, landmarks=landmarks, **fixed).reshape(3, geometry.height, geometry.width)
    expected = geometry.warp(NOISE, geometry.from_landmarks(landmarks))
    # OpenCV 4 interpolates at 32nds of a pixel.
    assert np.abs(crop.transpose(1, 2, 0) - expected).max() <= 8

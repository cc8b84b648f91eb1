import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vmffl.align.warp import GEOMETRIES

OURS = GEOMETRIES["112x96"]
ARCFACE = GEOMETRIES["arcface"]


def least_squares(source, target):
    """The 3×3 similarity, from the linear system that MATLAB's cp2tform solves."""
    system = np.array([row for x, y in source for row in ([x, -y, 1, 0], [y, x, 0, 1])])
    a, b, x, y = np.linalg.lstsq(system, target.ravel(), rcond=None)[0]
    return np.array([[a, -b, x], [b, a, y], [0, 0, 1]])


@given(st.integers(0, 1000))
def test_each_template_fits_in_its_own_direction(seed):
    landmarks = 1.7 * OURS.points + 40 + np.random.default_rng(seed).normal(scale=6, size=(5, 2))
    np.testing.assert_allclose(
        OURS.from_landmarks(landmarks), np.linalg.inv(least_squares(OURS.points, landmarks))[:2]
    )
    np.testing.assert_allclose(
        ARCFACE.from_landmarks(landmarks), least_squares(landmarks, ARCFACE.points)[:2]
    )


def test_the_templates_count_from_zero():
    assert OURS.points[0] == pytest.approx([29.2946, 50.6963])
    assert ARCFACE.points[0] == pytest.approx([38.2946, 51.6963])


def test_two_landmarks_suffice_and_one_does_not():
    landmarks = 2 * OURS.points
    landmarks[2:] = np.nan
    np.testing.assert_allclose(OURS.from_landmarks(landmarks), [[0.5, 0, 0], [0, 0.5, 0]], atol=1e-12)
    landmarks[1] = landmarks[0]
    assert OURS.from_landmarks(landmarks) is None


def test_an_arcface_crop_is_moved_not_squeezed():
    image = np.random.default_rng(0).integers(256, size=(200, 200, 3), dtype=np.uint8)
    landmarks = OURS.points + 30
    ours, arcface = (template.warp(image, template.from_landmarks(landmarks)) for template in (OURS, ARCFACE))
    np.testing.assert_array_equal(OURS.from_crop(arcface, ARCFACE)[:-1], ours[:-1])


def test_a_large_face_is_averaged_in_place():
    rows, columns = np.indices((800, 800))
    image = (columns // 5 + 90 * ((rows + columns) % 2)).astype(np.uint8)  # a ramp under a fine checkerboard
    crop = OURS.warp(image, OURS.from_landmarks(6 * OURS.points + 20))
    np.testing.assert_allclose(crop, np.tile((6 * np.arange(96) + 20) / 5 + 44.6, (112, 1)), atol=1.5)

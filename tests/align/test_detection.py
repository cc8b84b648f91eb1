import cv2
import numpy as np
import pytest

from vmffl.align.detection import Confidences, Detection, find_faces
from vmffl.align.yunet import YuNet


class SquareDetector:
    """Takes each white square of at least 20 pixels for a face, and also any part of one."""

    confidences = Confidences(
        unlikely=0.9, sure=0.98, upright=0.99, certain=0.999, rotated=0.99, doubt_ratio=10
    )

    def __init__(self):
        self.longest_side = 0

    def detect(self, images, smallest):
        return [self._squares(image) for image in images]

    def straightened(self, image, face):
        return face

    def confidences_if_rotated(self, images, faces):
        return [0.0] * len(faces)

    def _squares(self, image):
        self.longest_side = max(self.longest_side, *image.shape)
        outlines, _ = cv2.findContours(image[..., 0] // 128, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        points = np.array([[0.3, 0.4], [0.7, 0.4], [0.5, 0.6], [0.3, 0.75], [0.7, 0.75]])
        return [
            Detection(np.array([x, y, x + width, y + height], float), points * (width, height) + (x, y), 1.0)
            for x, y, width, height in map(cv2.boundingRect, outlines)
            if min(width, height) >= 20
        ]


def image_with(boxes, size):
    image = np.zeros((*size, 3), np.uint8)
    for left, top, right, bottom in boxes:
        image[top:bottom, left:right] = 255
    return image


def test_every_face_of_a_large_image_is_found_once_wherever_the_tiles_are_cut():
    small = [(x, x // 2, x + 45, x // 2 + 45) for x in range(0, 4750, 53)]
    boxes = [*small, (3000, 100, 3600, 700), (200, 2000, 320, 2120)]
    detector = SquareDetector()
    (found,) = find_faces(detector, [image_with(boxes, (2500, 4900))], "all")
    seen = sorted(face.box.tolist() for face in (found.face, *found.others))
    np.testing.assert_allclose(seen, sorted(boxes), atol=4)
    assert detector.longest_side <= 1600


@pytest.mark.parametrize("side", [24, 210])
def test_the_only_face_of_a_panorama_is_found(side):
    box = (9000, 100, 9000 + side, 100 + side)
    (found,) = find_faces(SquareDetector(), [image_with([box], (400, 20_000))], "central")
    np.testing.assert_allclose(found.face.box, box, atol=5)


def test_a_small_face_does_not_displace_the_subject_of_a_large_image():
    subject = (100, 100, 400, 400)
    image = image_with([subject, (1990, 240, 2020, 270)], (500, 4000))
    (found,) = find_faces(SquareDetector(), [image], "central")
    np.testing.assert_allclose(found.face.box, subject, atol=4)


class RotationDetector:
    """Sees a face in every rotation of an image, with a confidence that depends on its bright corner."""

    confidences = SquareDetector.confidences

    def __init__(self, by_corner):
        self._by_corner = by_corner

    def _confidence(self, image):
        return self._by_corner[np.argmax([np.rot90(image, turns)[0, 0, 0] for turns in range(4)])]

    def detect(self, images, smallest):
        box = np.array([10.0, 10, 90, 90])
        faces = [Detection(box, np.zeros((5, 2)), self._confidence(image)) for image in images]
        return [[face] if face.confidence else [] for face in faces]

    def straightened(self, image, face):
        return face

    def confidences_if_rotated(self, images, faces):
        return [max(self._confidence(np.rot90(image, turns)) for turns in (1, 2, 3)) for image in images]


@pytest.mark.parametrize(
    ("as_given", "upside_down", "turns"),
    [(0.997, 0.9995, 2), (0.985, 0.9989, 2), (0.995, 0.997, 0), (0.9992, 0.9999, 0)],
)
def test_a_rotation_wins_with_a_certain_or_a_far_more_confident_face(as_given, upside_down, turns):
    detector = RotationDetector([as_given, 0.7, upside_down, 0.7])
    (found,) = find_faces(detector, [image_with([(0, 0, 1, 1)], (100, 100))], "central")
    assert found.turns == turns


@pytest.mark.parametrize(("upside_down", "turns"), [(0.88, 2), (0.84, 0)])
def test_a_rotation_can_win_at_a_confidence_that_is_low_for_an_upright_yunet_face(upside_down, turns):
    detector = RotationDetector([0.78, 0, upside_down, 0])
    detector.confidences = YuNet.confidences
    detector.confidences_if_rotated = lambda images, faces: [0.0] * len(faces)
    (found,) = find_faces(detector, [image_with([(0, 0, 1, 1)], (100, 100))], "central")
    assert found.turns == turns


def test_each_image_of_a_batch_is_checked_for_rotation_on_its_own():
    upright = image_with([(0, 0, 1, 1)], (100, 100))
    images = [np.rot90(upright, -turns).copy() for turns in (0, 2, 0, 1, 3)]
    results = find_faces(RotationDetector([0.9995, 0.995, 0.997, 0]), images, "central")
    assert [found.turns for found in results] == [0, 2, 0, 1, 3]


def test_a_rotated_image_that_shows_no_face_is_searched_without_padding_first():
    detector = RotationDetector([0, 0, 0.9995, 0])
    (found,) = find_faces(detector, [image_with([(0, 0, 1, 1)], (100, 100))], "central")
    np.testing.assert_array_equal(found.face.box, [9, 9, 89, 89])

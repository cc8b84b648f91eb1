"""Checking an exported graph against vmffl's own pipeline, on a drawing of a face."""

from pathlib import Path

import cv2
import numpy as np
import torch

from vmffl.align import Face
from vmffl.model.embedder import Embedder
from vmffl.model.onnx_file import load_onnx
from vmffl.model.onnx_graph import open_session

# The first needs no resizing. The second is reduced for the detector, and its face is reduced for the warp.
_IMAGE_WIDTHS = (300, 1800)
_DRAWING_SIZE = (300, 240)
# The centre, the half axes and the RGB colour of each ellipse.
_DRAWING = [
    ((150, 100), (54, 62), (50, 35, 25)),  # Hair.
    ((150, 215), (24, 50), (190, 140, 115)),  # Neck.
    ((150, 122), (46, 62), (225, 175, 145)),  # Skin.
    ((130, 96), (13, 3), (70, 50, 35)),  # Eyebrows.
    ((170, 96), (13, 3), (70, 50, 35)),
    ((130, 108), (10, 5), (235, 230, 225)),  # Eyes.
    ((170, 108), (10, 5), (235, 230, 225)),
    ((130, 108), (5, 5), (40, 30, 25)),
    ((170, 108), (5, 5), (40, 30, 25)),
    ((150, 135), (9, 4), (170, 115, 95)),  # Nose.
    ((150, 155), (17, 5), (165, 75, 75)),  # Mouth.
]


def lowest_cosine(path: Path, model: Embedder) -> float:
    """Return the lowest cosine between the graph's embedding and the model's. It is 0 if a face is missed."""
    session = open_session(path, load_onnx(path), torch.device("cpu"))
    cosines = []
    for width in _IMAGE_WIDTHS:
        image = drawn_face(width)
        (by_graph,) = session.run(["embedding"], {"image": image})
        by_vmffl = list(model.embed_faces([Face("the test image", image)], unusable=lambda crop: None))
        if not (len(by_graph) and by_vmffl):
            return 0.0
        cosines.append(by_graph[0] @ by_vmffl[0].embeddings[0])
    return float(np.min(cosines))


def drawn_face(width: int) -> np.ndarray:
    """Return an RGB image of this width with a slightly tilted face, which shows no real person."""
    image = np.full((*_DRAWING_SIZE[::-1], 3), (90, 110, 130), np.uint8)
    for centre, half_axes, colour in _DRAWING:
        cv2.ellipse(image, centre, half_axes, 0, 0, 360, colour, thickness=-1, lineType=cv2.LINE_AA)
    tilt = cv2.getRotationMatrix2D((150, 120), angle=8, scale=1)
    tilted = cv2.warpAffine(cv2.blur(image, (3, 3)), tilt, _DRAWING_SIZE, borderMode=cv2.BORDER_REPLICATE)
    scale = width / _DRAWING_SIZE[0]
    return cv2.resize(tilted, None, fx=scale, fy=scale)

"""The search of `vmffl.align.search`, without its rotations and tiles, in ONNX Script.

Faces are (N, 15), as `yunet.py` describes. A `choice` is a position in `CHOICES`.
"""

from typing import get_args

import numpy as np
from onnxscript import BOOL, FLOAT, INT64, UINT8

from vmffl.align.description import FaceChoice
from vmffl.align.detector import DUPLICATE_OVERLAP
from vmffl.align.search import LONGEST_SIDE, PADDING, PASSES
from vmffl.align.yunet import LONGER_SIDES, SMALLEST_FACE, YuNet
from vmffl.model.detector_graph.opsets import graph_part, op
from vmffl.model.detector_graph.resizing import shrunk, size_of
from vmffl.model.detector_graph.yunet import confidences_of, detect_at_scale, moved

CHOICES = get_args(FaceChoice)
_CENTRAL = CHOICES.index("central")
_LARGEST = CHOICES.index("largest")

_NO_FACES = np.zeros((0, 15), np.float32)
_SIDES = np.array(LONGER_SIDES, np.float32)
_SIDE_COUNT = len(LONGER_SIDES)
_PASSES = np.array(PASSES, np.float32)
_SURE = YuNet.confidences.sure
_UNLIKELY = YuNet.confidences.unlikely


@graph_part
def _any(flags: BOOL) -> BOOL:
    """Return whether any flag is set, along the last axis. That axis may be empty."""
    return op.ReduceSum(op.Cast(flags, to=FLOAT.dtype), [-1], keepdims=0) > 0.0


@graph_part
def _sizes(faces: FLOAT) -> FLOAT:
    return faces[:, 2:4] - faces[:, :2]


@graph_part
def _area(sizes: FLOAT) -> FLOAT:
    return op.Gather(sizes, 0, axis=-1) * op.Gather(sizes, 1, axis=-1)


@graph_part
def _distances_from_centre(faces: FLOAT, image_size: FLOAT) -> FLOAT:
    return op.ReduceL2((faces[:, :2] + faces[:, 2:4] - image_size) / 2.0, [1], keepdims=0)


@graph_part
def _are_duplicates(faces: FLOAT, others: FLOAT) -> BOOL:
    """Return whether each of N faces and each of M others are one face, as (N, M)."""
    top_left = op.Max(op.Unsqueeze(faces[:, :2], [1]), others[:, :2])
    bottom_right = op.Min(op.Unsqueeze(faces[:, 2:4], [1]), others[:, 2:4])
    intersection = _area(op.Relu(bottom_right - top_left + 1.0))
    smaller_area = op.Min(op.Unsqueeze(_area(_sizes(faces) + 1.0), [1]), _area(_sizes(others) + 1.0))
    return intersection > smaller_area * DUPLICATE_OVERLAP


@graph_part
def _sorted_by(faces: FLOAT, keys: FLOAT) -> FLOAT:
    _, order = op.TopK(keys, op.Shape(keys), largest=0)
    return op.Gather(faces, order)


@graph_part
def _without_duplicates(faces: FLOAT) -> FLOAT:
    """Drop each face that mostly overlaps a more confident one."""
    by_confidence = _sorted_by(faces, -confidences_of(faces))
    ranks = op.Range(0, op.Gather(op.Shape(faces), 0), 1)
    is_more_confident = ranks < op.Unsqueeze(ranks, [1])
    is_duplicate = _any(_are_duplicates(by_confidence, by_confidence) & is_more_confident)
    return op.Compress(by_confidence, op.Not(is_duplicate), axis=0)


@graph_part
def _in_order_of_choice(faces: FLOAT, image_size: FLOAT, choice: INT64) -> FLOAT:
    keys = op.Where(choice == _LARGEST, -_area(_sizes(faces)), -confidences_of(faces))
    return _sorted_by(faces, op.Where(choice == _CENTRAL, _distances_from_centre(faces, image_size), keys))


@graph_part
def _is_settled(chosen: FLOAT, image_size: FLOAT, choice: INT64) -> BOOL:
    """Return whether there is a chosen face, and no smaller face could be chosen instead."""
    radius = op.ReduceMin(_sizes(chosen), [1], keepdims=0) / 2.0
    covers_centre = _distances_from_centre(chosen, image_size) < radius
    is_best = (choice == _LARGEST) | ((choice == _CENTRAL) & covers_centre)
    return _any(is_best & (confidences_of(chosen) >= _SURE))


@graph_part
def _search(image: UINT8, choice: INT64, wants_one: BOOL) -> FLOAT:
    """Return the chosen face and then the likely others. The image is searched at ever larger sizes."""
    size = size_of(image)
    smallest_faces = op.ReduceMin(size, keepdims=0) * _PASSES
    faces = op.Identity(_NO_FACES)
    chosen = op.Identity(_NO_FACES)
    is_settled = op.Identity(False)
    previous_scale = op.Identity(0.0)
    for index in range(_SIDE_COUNT):
        scale = op.Min(op.Gather(_SIDES, index) / op.ReduceMax(size, keepdims=0), 1.0)
        faces = _without_duplicates(op.Concat(faces, detect_at_scale(image, scale), axis=0))
        # A settled face is never replaced, so the first row does not depend on `wants_one`.
        if op.Not(is_settled):
            ordered = _in_order_of_choice(faces, size, choice)
            chosen = ordered[:1]
            # A pass ends at the first scale that shows its smallest face.
            was_too_small = smallest_faces * previous_scale < SMALLEST_FACE
            ends_a_pass = _any(was_too_small & (smallest_faces * scale >= SMALLEST_FACE))
            is_settled = ends_a_pass & _is_settled(chosen, size, choice)
        previous_scale = op.Identity(scale)
        is_done = (scale >= 1.0) | (is_settled & wants_one)
        if is_done:
            break
    is_other = op.Not(_any(_are_duplicates(faces, chosen))) & (confidences_of(faces) >= _UNLIKELY)
    others = _in_order_of_choice(op.Compress(faces, is_other, axis=0), size, choice)
    return op.Concat(chosen, others, axis=0)


@graph_part
def find_faces(image: UINT8, choice: INT64, wants_one: BOOL) -> FLOAT:
    """Return the faces in an image of any size, with the chosen one first."""
    full_size = size_of(image)
    step = op.Ceil(op.ReduceMax(full_size, keepdims=0) / LONGEST_SIDE)
    steps = step * [1.0, 1.0]
    reduced = shrunk(image, op.Max(op.Round(full_size / step), 1.0), steps)

    faces = op.Identity(_NO_FACES)
    margin = op.Identity(0.0)
    # If there is no face, a second attempt adds a border, which lets a close-up be detected.
    for _attempt in range(2):
        on_each_side = op.Expand(op.Cast(margin, to=INT64.dtype), [4])
        padded = op.Pad(reduced, on_each_side, None, [0, 1])
        in_padded = _search(padded, choice, wants_one)
        faces = moved(in_padded, steps, (step - 1.0) / 2.0 - margin * step)
        margin = op.Floor(op.ReduceMin(size_of(reduced), keepdims=0) * PADDING)
        has_faces = op.Size(faces) > 0
        if has_faces:
            break
    return faces

"""Detection and alignment in ONNX Script. They repeat `vmffl.align`, without its rotations and tiles.

A script can call only those above it, so the entry points, `find_faces`, `warp` and `straightened`, follow
their parts.

An image is (height, width, 3) uint8. Sizes and points are floats, with x before y.

Faces are (N, 15), where N may be 0. A row has the box's left, top, right and bottom, then x and y of each of
the five landmarks, and last the confidence. A `choice` is a position in `CHOICES`.
"""

from typing import get_args

import numpy as np
from onnxscript import BOOL, FLOAT, INT64, UINT8, opset20, script
from onnxscript.onnx_types import TensorType
from onnxscript.values import Opset

from vmffl.align.detection import DUPLICATE_OVERLAP, LONGEST_SIDE, PADDING, PASSES
from vmffl.align.faces import FaceChoice
from vmffl.align.yunet import (
    CLEAR,
    LONGER_SIDES,
    MARGIN,
    PATCH_FACE,
    PATCH_SIDE,
    ROLL_PENALTY,
    SMALLEST_FACE,
    THRESHOLD,
    TILTS,
    YuNet,
)

CHOICES = get_args(FaceChoice)
_CENTRAL = CHOICES.index("central")
_LARGEST = CHOICES.index("largest")

_NO_FACES = np.zeros((0, 15), np.float32)
_SIDES = np.array(LONGER_SIDES, np.float32)
_SIDE_COUNT = len(LONGER_SIDES)
_PASSES = np.array(PASSES, np.float32)
_SURE = YuNet.confidences.sure
_UNLIKELY = YuNet.confidences.unlikely

# Non-maximum suppression has OpenCV's defaults.
_LARGEST_OVERLAP = 0.3
_MOST_FACES = 5000
_COARSEST_STRIDE = 32.0  # Each side of the network's input is a multiple of this.
_QUARTER_TURN = np.array([[0, 1], [-1, 0]], np.float32)

_LEFT_TILT, _RIGHT_TILT = np.radians(TILTS).tolist()
_NO_TURN = np.eye(2, dtype=np.float32)
_PATCH_CENTRE = (PATCH_SIDE - 1) / 2
_PATCH_SHAPE = np.array([3, PATCH_SIDE, PATCH_SIDE], np.int64)
_PATCH_POINTS = np.array(
    [(x - _PATCH_CENTRE, y - _PATCH_CENTRE, 1) for y, x in np.ndindex(PATCH_SIDE, PATCH_SIDE)], np.float32
)
_PENALTY_PER_RADIAN = float(np.degrees(ROLL_PENALTY))

op = opset20
"""ONNX's standard operators."""

parts = Opset("vmffl", 1)
"""The scripts and the two networks. They are all inlined, so a file has only standard operators."""

graph_part = script(parts, default_opset=op)
"""The decorator that compiles a script."""


@graph_part
def size_of(image: UINT8) -> FLOAT:
    """Return the width and the height."""
    return op.Cast(op.Gather(op.Shape(image), [1, 0]), to=FLOAT.dtype)


@graph_part
def _shrink_rows(image: TensorType, count: FLOAT, factor: FLOAT) -> FLOAT:
    """Return `count` rows. Each is the mean of `factor` rows of the image, which may be a fraction."""
    starts = op.Range(op.Constant(value_float=0.0), count, 1.0) * factor
    ends = starts + factor
    most_rows = op.ReduceMax(op.Ceil(ends) - op.Floor(starts), keepdims=0)
    last_row = op.Gather(op.Shape(image), 0) - 1
    mean = op.Constant(value_float=0.0)
    # Taking one row for each mean at a time avoids a float copy of the whole image.
    for offset in range(op.Cast(most_rows, to=INT64.dtype)):
        rows = op.Floor(starts) + op.Cast(offset, to=FLOAT.dtype)
        weights = op.Relu(op.Min(rows + 1.0, ends) - op.Max(rows, starts)) / factor
        pixels = op.Gather(image, op.Min(op.Cast(rows, to=INT64.dtype), last_row))
        mean = mean + op.Cast(pixels, to=FLOAT.dtype) * op.Unsqueeze(weights, [1, 2])
    return mean


@graph_part
def shrunk(image: UINT8, size: FLOAT, factors: FLOAT) -> UINT8:
    """Return an image of this size. Each pixel is the mean of an area whose sides are the two `factors`."""
    if op.ReduceMax(factors, keepdims=0) > 1.0:
        rows = _shrink_rows(image, size[1], factors[1])
        columns = _shrink_rows(op.Transpose(rows, perm=[1, 0, 2]), size[0], factors[0])
        result = op.Transpose(op.Cast(op.Round(columns), to=UINT8.dtype), perm=[1, 0, 2])
    else:
        result = op.Identity(image)
    return result


@graph_part
def as_batch(image: UINT8) -> FLOAT:
    """Return the image as (1, 3, height, width) floats."""
    return op.Cast(op.Unsqueeze(op.Transpose(image, perm=[2, 0, 1]), [0]), to=FLOAT.dtype)


@graph_part
def confidences_of(faces: FLOAT) -> FLOAT:
    """Return the (N,) confidences of the faces."""
    return op.Gather(faces, 14, axis=1)


@graph_part
def moved(faces: FLOAT, factors: FLOAT, shift: FLOAT) -> FLOAT:
    """Return the faces with their points multiplied by the x and y of `factors`, and then shifted."""
    return op.Concat(faces[:, :14] * op.Tile(factors, [7]) + shift, faces[:, 14:], axis=1)


@graph_part
def _decode(
    classes: FLOAT, objects: FLOAT, boxes: FLOAT, landmarks: FLOAT, width: FLOAT, stride: float
) -> FLOAT:
    """Return the faces in one of the network's three grids, whose cells are `stride` pixels apart."""
    confidences = op.Reshape(op.Sqrt(classes * objects), [-1])
    cells = op.Squeeze(op.NonZero(confidences >= THRESHOLD), [0])
    columns = op.Cast(width / stride, to=INT64.dtype)
    cell_numbers = op.Unsqueeze(cells, [1])
    positions = op.Cast(op.Concat(cell_numbers % columns, cell_numbers / columns, axis=1), to=FLOAT.dtype)
    box = op.Gather(op.Squeeze(boxes, [0]), cells)
    centres = positions + box[:, :2]
    half_sizes = op.Exp(box[:, 2:]) / 2.0
    points = op.Tile(positions, [1, 5]) + op.Gather(op.Squeeze(landmarks, [0]), cells)
    coordinates = op.Concat(centres - half_sizes, centres + half_sizes, points, axis=1)
    return op.Concat(coordinates * stride, op.Gather(confidences, cell_numbers), axis=1)


@graph_part
def _suppress_overlapping(faces: FLOAT) -> FLOAT:
    boxes = op.Unsqueeze(faces[:, :4], [0])
    confidences = op.Unsqueeze(confidences_of(faces), [0, 1])
    kept = op.NonMaxSuppression(boxes, confidences, _MOST_FACES, _LARGEST_OVERLAP)
    return op.Gather(faces, op.Gather(kept, 2, axis=1))


@graph_part
def detect_at_scale(image: UINT8, scale: FLOAT) -> FLOAT:
    """Return the faces that YuNet finds in the image at this scale, in the image's own coordinates."""
    full_size = size_of(image)
    size = op.Max(op.Round(scale * full_size), 1.0)
    enlargement = full_size / size
    bgr = op.Gather(as_batch(shrunk(image, size, enlargement)), [2, 1, 0], axis=1)
    padded_size = op.Ceil(size / _COARSEST_STRIDE) * _COARSEST_STRIDE
    right_and_bottom = op.Cast(padded_size - size, to=INT64.dtype)
    padded = op.Pad(bgr, op.Concat([0, 0], right_and_bottom, axis=0), None, [3, 2])

    cls_8, cls_16, cls_32, obj_8, obj_16, obj_32, box_8, box_16, box_32, kps_8, kps_16, kps_32 = parts.yunet(
        padded
    )
    width = padded_size[0]
    candidates = op.Concat(
        _decode(cls_8, obj_8, box_8, kps_8, width, stride=8.0),
        _decode(cls_16, obj_16, box_16, kps_16, width, stride=16.0),
        _decode(cls_32, obj_32, box_32, kps_32, width, stride=32.0),
        axis=0,
    )
    faces = _suppress_overlapping(candidates)
    # Landmarks count from the first pixel's centre, but scaling is about its corner.
    shift = op.Concat([0.0, 0.0, 0.0, 0.0], op.Tile((enlargement - 1.0) / 2.0, [5]), axis=0)
    return moved(faces, enlargement, shift)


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


@graph_part
def _fit_similarity(template: FLOAT, landmarks: FLOAT, fits_backwards: BOOL) -> FLOAT:
    """Return the 2×2 rotation and scale from the template to the landmarks. Both have their mean at 0."""
    products = op.Transpose(template) @ landmarks
    rotation = products + op.Transpose(_QUARTER_TURN) @ products @ _QUARTER_TURN
    backwards = rotation / op.ReduceSumSquare(template)
    inverse_of_forwards = rotation * 2.0 * op.ReduceSumSquare(landmarks) / op.ReduceSumSquare(rotation)
    return op.Where(fits_backwards, backwards, inverse_of_forwards)


@graph_part
def _mapped(points: FLOAT, linear: FLOAT, shift: FLOAT) -> FLOAT:
    """Apply an affine map to points whose third coordinate is 1. One product is faster than two steps."""
    return points @ op.Concat(linear, shift, axis=0)


@graph_part
def _sampled(image: UINT8, similarity: FLOAT, centre: FLOAT, crop_points: FLOAT) -> FLOAT:
    """Return the RGB values of the image at `crop_points @ similarity + centre`, shaped as by `warp`."""
    reduction = op.Sqrt(op.ReduceSumSquare(similarity, keepdims=0) / 2.0)
    # Bilinear sampling alone would skip pixels of a large face and alias, so blocks are averaged first.
    step = op.Clip(op.Floor(reduction), 1.0, op.ReduceMin(size_of(image), keepdims=0))
    to_blocks = similarity / step
    centre_in_blocks = (centre - (step - 1.0) / 2.0) / step

    # Only the blocks under the crop are averaged, and at least one even if the crop is outside the image.
    points = _mapped(crop_points, to_blocks, centre_in_blocks)
    block_count = op.Floor(size_of(image) / step)
    lowest = op.Floor(op.ReduceMin(points, [0], keepdims=0))
    highest = op.Ceil(op.ReduceMax(points, [0], keepdims=0))
    start = op.Min(op.Max(lowest, 0.0), block_count - 1.0)
    end = op.Min(op.Max(highest, start) + 1.0, block_count)
    size = end - start
    start_pixel = op.Cast(start * step, to=INT64.dtype)
    end_pixel = op.Cast(end * step, to=INT64.dtype)
    region = op.Slice(image, start_pixel, end_pixel, [1, 0])
    blocks = shrunk(region, size, step * [1.0, 1.0])

    # GridSample's coordinates run from -1 to 1, between the outer edges of its input.
    to_grid = 2.0 * to_blocks / size
    centre_in_grid = (2.0 * (centre_in_blocks - start) + 1.0) / size - 1.0
    grid = _mapped(crop_points, to_grid, centre_in_grid)
    return op.Round(op.GridSample(as_batch(blocks), op.Unsqueeze(grid, [0, 1])))


@graph_part
def warp(image: UINT8, landmarks: FLOAT, template: FLOAT, crop_points: FLOAT, fits_backwards: BOOL) -> FLOAT:
    """Return the (1, 3, 1, height × width) RGB crop of the face with these (5, 2) landmarks.

    `template` has the landmarks of an ideal crop. `crop_points` is (height × width, 3), with the x and y of
    each pixel of a crop and then a 1. Both are counted from the mean of the template.
    """
    centre = op.ReduceMean(landmarks, [0])
    similarity = _fit_similarity(template, landmarks - centre, fits_backwards)
    return _sampled(image, similarity, centre, crop_points)


@graph_part
def _clarities(faces: FLOAT) -> FLOAT:
    """Return each face's confidence, less a penalty for the slope of its eyes and its mouth."""
    across = faces[:, 6:8] - faces[:, 4:6] + faces[:, 12:14] - faces[:, 10:12]
    cosines = op.Gather(across, 0, axis=1) / op.ReduceL2(across, [1], keepdims=0)
    rolls = op.Acos(op.Clip(cosines, -1.0, 1.0))
    return confidences_of(faces) - rolls * _PENALTY_PER_RADIAN


@graph_part
def _in_patch(image: UINT8, face: FLOAT, angle: FLOAT) -> tuple[FLOAT, FLOAT]:
    """Return a face's clarity in a patch that is turned by this angle, or 0, and its (5, 2) landmarks."""
    centre = (face[:, :2] + face[:, 2:4]) / 2.0
    reduction = op.ReduceMax(_sizes(face), keepdims=0) / PATCH_FACE
    to_image = (op.Cos(angle) * _NO_TURN + op.Sin(angle) * _QUARTER_TURN) * reduction
    values = op.Reshape(_sampled(image, to_image, centre, _PATCH_POINTS), _PATCH_SHAPE)
    patch = op.Cast(op.Transpose(values, perm=[1, 2, 0]), to=UINT8.dtype)
    found = detect_at_scale(patch, op.Constant(value_float=1.0))
    is_aside = _any((found[:, :2] >= _PATCH_CENTRE) | (found[:, 2:4] <= _PATCH_CENTRE))
    central = op.Compress(found, op.Not(is_aside), axis=0)
    if op.Size(central) > 0:
        ordered = _sorted_by(central, -_clarities(central))
        best = ordered[:1]
        clarity = op.Squeeze(_clarities(best))
        landmarks = (op.Reshape(best[:, 4:14], [5, 2]) - _PATCH_CENTRE) @ to_image + centre
    else:
        clarity = op.Constant(value_float=0.0)
        landmarks = op.Reshape(face[:, 4:14], [5, 2])
    return clarity, landmarks


@graph_part
def straightened(image: UINT8, face: FLOAT) -> FLOAT:
    """Return the (5, 2) landmarks of a (1, 15) face, from a turned patch if it is clearer in one."""
    landmarks = op.Reshape(face[:, 4:14], [5, 2])
    clarity = op.Squeeze(_clarities(face))
    if clarity < CLEAR:
        left = op.Constant(value_float=_LEFT_TILT)
        right = op.Constant(value_float=_RIGHT_TILT)
        in_left, left_landmarks = _in_patch(image, face, left)
        in_right, right_landmarks = _in_patch(image, face, right)
        in_patch = op.Max(in_left, in_right)
        if in_patch > clarity + MARGIN:
            is_left = in_left >= in_right
            in_between, between = _in_patch(image, face, op.Where(is_left, left, right) / 2.0)
            turned = op.Where(is_left, left_landmarks, right_landmarks)
            landmarks = op.Where(in_patch > in_between + MARGIN, turned, between)
    return landmarks

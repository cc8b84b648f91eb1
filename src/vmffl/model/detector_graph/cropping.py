"""The five-point similarity warp of `vmffl.align.warp`, in ONNX Script."""

import numpy as np
from onnxscript import BOOL, FLOAT, INT64, UINT8

from vmffl.model.detector_graph.opsets import graph_part, op, parts
from vmffl.model.detector_graph.resizing import as_batch, shrunk, size_of

_QUARTER_TURN = np.array([[0, 1], [-1, 0]], np.float32)


@graph_part
def _fit_similarity(template: FLOAT, landmarks: FLOAT, fits_backwards: BOOL) -> FLOAT:
    """Return the 2×2 rotation and scale from the template to the landmarks. Both have their mean at 0."""
    products = op.Transpose(template) @ landmarks
    rotation = products + op.Transpose(_QUARTER_TURN) @ products @ _QUARTER_TURN
    backwards = rotation / op.ReduceSumSquare(template)
    inverse_of_forwards = rotation * 2.0 * op.ReduceSumSquare(landmarks) / op.ReduceSumSquare(rotation)
    return op.Where(fits_backwards, backwards, inverse_of_forwards)


@graph_part
def _sample(image: UINT8, points: FLOAT, step: FLOAT) -> FLOAT:
    """Interpolate the image at (1, height, width, 2) points, after averaging blocks of `step` pixels."""
    in_blocks = (points - (step - 1.0) / 2.0) / step
    block_count = op.Floor(size_of(image) / step)
    # Only the blocks under the crop are averaged, and at least one even if the crop is outside the image.
    lowest = op.Floor(op.ReduceMin(in_blocks, [0, 1, 2], keepdims=0))
    highest = op.Ceil(op.ReduceMax(in_blocks, [0, 1, 2], keepdims=0))
    start = op.Min(op.Max(lowest, 0.0), block_count - 1.0)
    end = op.Min(op.Max(highest, start) + 1.0, block_count)
    first_pixel = op.Cast(start * step, to=INT64.dtype)
    end_pixel = op.Cast(end * step, to=INT64.dtype)
    region = op.Slice(image, first_pixel, end_pixel, [1, 0])
    blocks = shrunk(region, end - start, step * [1.0, 1.0])
    # GridSample's coordinates run from -1 to 1, between the outer edges of its input.
    grid = (2.0 * (in_blocks - start) + 1.0) / (end - start) - 1.0
    return op.Round(op.GridSample(as_batch(blocks), grid))


@graph_part
def warp(image: UINT8, landmarks: FLOAT, template: FLOAT, crop_points: FLOAT, fits_backwards: BOOL) -> FLOAT:
    """Return the (1, 3, height, width) RGB crop of the face with these (5, 2) landmarks.

    `template` has the landmarks of an ideal crop, and `crop_points` the position of each pixel of a crop.
    Both are counted from the mean of those landmarks.
    """
    centre = op.ReduceMean(landmarks, [0])
    matrix = _fit_similarity(template, landmarks - centre, fits_backwards)
    reduction = op.Sqrt(op.ReduceSumSquare(matrix, keepdims=0) / 2.0)
    # Bilinear sampling alone would skip pixels of a large face and alias.
    step = op.Clip(op.Floor(reduction), 1.0, op.ReduceMin(size_of(image), keepdims=0))
    return _sample(image, crop_points @ matrix + centre, step)

"""The five-point similarity warp of `vmffl.align.warp`, in ONNX Script."""

import numpy as np
from onnxscript import BOOL, FLOAT, INT64, UINT8

from vmffl.model.detector_graph.opsets import graph_part, op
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
def _mapped(points: FLOAT, linear: FLOAT, shift: FLOAT) -> FLOAT:
    """Apply an affine map to points whose third coordinate is 1. One product is faster than two steps."""
    return points @ op.Concat(linear, shift, axis=0)


@graph_part
def warp(image: UINT8, landmarks: FLOAT, template: FLOAT, crop_points: FLOAT, fits_backwards: BOOL) -> FLOAT:
    """Return the (1, 3, 1, height × width) RGB crop of the face with these (5, 2) landmarks.

    `template` has the landmarks of an ideal crop. `crop_points` is (height × width, 3), with the x and y of
    each pixel of a crop and then a 1. Both are counted from the mean of the template.
    """
    centre = op.ReduceMean(landmarks, [0])
    similarity = _fit_similarity(template, landmarks - centre, fits_backwards)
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

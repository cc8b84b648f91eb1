"""Shrinking an image as OpenCV's INTER_AREA does, in ONNX Script.

An image is (height, width, 3) uint8. Sizes and points are floats, with x before y.
"""

from onnxscript import FLOAT, INT64, UINT8
from onnxscript.onnx_types import TensorType

from vmffl.model.detector_graph.opsets import graph_part, op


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

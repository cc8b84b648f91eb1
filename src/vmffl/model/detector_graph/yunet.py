"""What OpenCV's `FaceDetectorYN` does around YuNet's network, in ONNX Script.

Faces are (N, 15), where N may be 0. A row has the box's left, top, right and bottom, then x and y of each of
the five landmarks, and last the confidence.
"""

from onnxscript import FLOAT, INT64, UINT8

from vmffl.align.yunet import THRESHOLD
from vmffl.model.detector_graph.opsets import graph_part, op, parts
from vmffl.model.detector_graph.resizing import as_batch, shrunk, size_of

# Non-maximum suppression has OpenCV's defaults.
_LARGEST_OVERLAP = 0.3
_MOST_FACES = 5000
_COARSEST_STRIDE = 32.0  # Each side of the network's input is a multiple of this.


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

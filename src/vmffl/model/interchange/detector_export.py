"""The file of `vmffl export --with-detector`, which takes a photograph and gives its faces' embeddings."""

import json
import logging
from pathlib import Path

import cv2
import numpy as np
import onnx
import torch
from onnx import FunctionProto, GraphProto, ModelProto, helper, numpy_helper
from onnx.inliner import inline_local_functions
from onnxscript import BOOL, FLOAT, INT64, UINT8
from onnxscript.optimizer import fold_constants, remove_unused_nodes
from torch import Tensor, nn

from vmffl.align import Aligner, CropSettings, Face
from vmffl.align.warp import GEOMETRIES
from vmffl.embeddings.calibration import LengthKappa
from vmffl.errors import InputError
from vmffl.files.published import PUBLISHED, checksum, published_file
from vmffl.files.writing import replacing
from vmffl.model.card import ModelCard
from vmffl.model.encoder import Encoder
from vmffl.model.interchange.detector_graph import (
    CHOICES,
    confidences_of,
    find_faces,
    graph_part,
    op,
    parts,
    straightened,
    warp,
)
from vmffl.model.interchange.onnx_card import header_of
from vmffl.model.interchange.onnx_export import exportable_copy, traced
from vmffl.model.interchange.onnx_graph import DETECTOR_KEY, load_onnx, open_session, read_graph
from vmffl.model.interchange.onnx_rewrites import write_prelus_as_convolutions
from vmffl.model.network import run_in_torch
from vmffl.model.preprocessing import HALF_WHITE

logger = logging.getLogger(__name__)

_IR_VERSION = 9  # The oldest that has this opset, so that the most runtimes can open the file.
_NO_VALUES = np.zeros(0, np.float32)
_NO_LANDMARKS = np.zeros((0, 5, 2), np.float32)
_EVERY_FACE = -1  # As `max_faces`.
_LOWEST_COSINE = 0.99  # The lowest accepted cosine between the graph's embedding and vmffl's.
_GREY_WEIGHTS = (0.299, 0.587, 0.114)  # Of red, green and blue, as in OpenCV.

# The widths of the test images. The first needs no resizing. The second is reduced for the detector,
# and its face is reduced for the warp.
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


def export_with_detector(encoder: Encoder, card: ModelCard, path: Path) -> float:
    """Write the graph. Return the lowest cosine between its embeddings of test images and vmffl's."""
    if not card.model.crop.has_faces:
        raise InputError(
            "this model takes whole images (its template is `resize`), so it does not use a face detector. "
            "Export it without a detector"
        )
    card = card.with_detector("yunet")
    yunet_file = published_file("yunet")
    encoder = exportable_copy(encoder)
    height, width, _ = card.model.crop.shape
    network = traced(
        _CropNetwork(encoder, card.length_kappa).eval(),
        torch.zeros(1, 3, height, width, dtype=torch.float32),
        card,
        opset_version=op.version,
    )
    model = assemble(read_graph(yunet_file), network.model_proto, card.model.crop)
    detector = {"name": "yunet", "licence": PUBLISHED["yunet"].licence, "sha256": checksum(yunet_file)}
    onnx.helper.set_model_props(
        model, {"vmffl": json.dumps(header_of(card)), DETECTOR_KEY: json.dumps(detector)}
    )

    with replacing(path) as partial:
        partial.write_bytes(model.SerializeToString())
        cosine = lowest_cosine(partial, card, encoder)
        if not cosine >= _LOWEST_COSINE:  # This rejects NaN too.
            raise InputError(
                f"{path} was not written: on a test image, the cosine between the exported graph's embedding "
                f"and vmffl's is only {cosine:.3f}"
            )
    if card.threshold is not None and card.threshold.detector == "mtcnn":
        logger.warning(
            "the model's threshold was fitted on faces that MTCNN found, but this graph uses YuNet, so its "
            "error rates may differ. To refit the threshold, run `vmffl eval folder --model MODEL --root DIR "
            "--detector yunet --store-threshold accuracy` (or `far=0.001`), and export again"
        )
    return cosine


class _CropNetwork(nn.Module):
    """From (N, 3, height, width) RGB crops between 0 and 255 to embeddings, norms and any κ."""

    def __init__(self, encoder: Encoder, length_kappa: LengthKappa | None) -> None:
        super().__init__()
        self.encoder = encoder
        self.length_kappa = length_kappa

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        if self.encoder.crop.color == "grey":
            weights = pixels.new_tensor(_GREY_WEIGHTS).view(3, 1, 1)
            pixels = (pixels * weights).sum(1, keepdim=True).round()
        embeddings, norms, *from_head = self.encoder((pixels - HALF_WHITE) / HALF_WHITE)
        if self.length_kappa is not None:
            return embeddings, norms, self.length_kappa.formula(norms)
        return embeddings, norms, *from_head


@graph_part
def _photograph_to_embeddings(
    image: UINT8,
    max_faces: INT64,
    choice: INT64,
    template: FLOAT,
    crop_points: FLOAT,
    fits_backwards: BOOL,
    crop_shape: INT64,
    no_embeddings: FLOAT,
) -> tuple[FLOAT, FLOAT, FLOAT, FLOAT, FLOAT, FLOAT]:
    every_face = find_faces(image, choice, max_faces == 1)
    found = op.Gather(op.Shape(every_face), 0)
    count = op.Where(max_faces < 0, found, op.Min(max_faces, found))
    faces = op.Gather(every_face, op.Range(0, count, 1))
    box = faces[:, :4]
    confidence = confidences_of(faces)

    embeddings = op.Identity(no_embeddings)
    norms = op.Identity(_NO_VALUES)
    kappas = op.Identity(_NO_VALUES)
    points = op.Identity(_NO_LANDMARKS)
    # One face at a time needs the same memory for a crowd, and never gives the network an empty batch.
    for index in range(count):
        face = op.Gather(faces, op.Unsqueeze(index, [0]))
        # vmffl rounds landmarks to two decimals before it aligns, as in its manifests.
        face_points = op.Round(straightened(image, face) * 100.0) / 100.0
        points = op.Concat(points, op.Unsqueeze(face_points, [0]), axis=0)
        crop = warp(image, face_points, template, crop_points, fits_backwards)
        # onnxruntime fuses more of the network's operators when it knows the shape of their input.
        face_embedding, face_norm, face_kappa = parts.network(op.Reshape(crop, crop_shape))
        embeddings = op.Concat(embeddings, face_embedding, axis=0)
        norms = op.Concat(norms, face_norm, axis=0)
        kappas = op.Concat(kappas, face_kappa, axis=0)
    # The graph's outputs are named after these variables, each of which must be assigned only once.
    embedding = op.Identity(embeddings)
    norm = op.Identity(norms)
    kappa = op.Identity(kappas)
    landmarks = op.Identity(points)
    return embedding, norm, kappa, box, landmarks, confidence


def assemble(yunet: ModelProto, network: ModelProto, crop: CropSettings) -> ModelProto:
    """Return the graph from a photograph to embeddings. The two networks are changed in place.

    `network` takes one (1, 3, height, width) RGB crop from 0 to 255, and gives its embedding, its norm and
    any κ.
    """
    has_kappa = len(network.graph.output) == 3
    if not has_kappa:  # The script needs three results. This one is removed again with the unused nodes.
        network.graph.node.append(helper.make_node("Identity", [network.graph.output[1].name], ["no_kappa"]))
        network.graph.output.add(name="no_kappa")
    # The weights of YuNet's int8 variant become floats, because restoring them needs a newer opset.
    fold_constants(yunet, should_fold=lambda node: True)
    remove_unused_nodes(yunet)
    write_prelus_as_convolutions(network)

    model = _photograph_to_embeddings.to_model_proto(ir_version=_IR_VERSION, producer_name="vmffl")
    model.functions.extend([_as_part("yunet", yunet), _as_part("network", network)])
    model = inline_local_functions(model)
    model.ClearField("opset_import")
    model.opset_import.append(helper.make_opsetid(op.domain, op.version))

    dim = network.graph.output[0].type.tensor_type.shape.dim[1].dim_value
    for name, value in _settings(crop, dim).items():
        model.graph.initializer.append(numpy_helper.from_array(value, name))
    _declare_ports(model.graph, dim, has_kappa)
    model.graph.ClearField("value_info")  # It has the script's annotations, which give no shapes.
    fold_constants(model, onnx_shape_inference=True)
    remove_unused_nodes(model)
    return model


def _declare_ports(graph: GraphProto, dim: int, has_kappa: bool) -> None:
    """Replace the script's arguments and results by the inputs and outputs that a program sees."""
    graph.ClearField("input")
    graph.input.append(helper.make_tensor_value_info("image", UINT8.dtype, ["height", "width", 3]))
    # This input is optional, because an initializer has its name.
    graph.input.append(helper.make_tensor_value_info("max_faces", INT64.dtype, []))

    shapes = {"embedding": [dim], "norm": [], "kappa": [], "box": [4], "landmarks": [5, 2], "confidence": []}
    if not has_kappa:
        del shapes["kappa"]
    graph.ClearField("output")
    for name, shape in shapes.items():
        graph.output.append(helper.make_tensor_value_info(name, FLOAT.dtype, ["faces", *shape]))


def _settings(crop: CropSettings, dim: int) -> dict[str, np.ndarray]:
    """Return the values of the script's arguments, apart from the image."""
    assert crop.template != "resize"
    geometry = GEOMETRIES[crop.template]
    centre = geometry.points.mean(axis=0)
    y, x = np.indices((geometry.height, geometry.width)).reshape(2, -1)
    return {
        "max_faces": np.array(_EVERY_FACE, np.int64),
        "choice": np.array(CHOICES.index(crop.face), np.int64),
        "template": (geometry.points - centre).astype(np.float32),
        "crop_points": np.column_stack([x - centre[0], y - centre[1], np.ones_like(x)]).astype(np.float32),
        "fits_backwards": np.array(geometry.fits_backwards),
        "crop_shape": np.array([1, 3, geometry.height, geometry.width], np.int64),
        "no_embeddings": np.zeros((0, dim), np.float32),
    }


def _as_part(name: str, network: ModelProto) -> FunctionProto:
    """Return a network as a function that the scripts can call. A function declares no input size."""
    graph = network.graph
    weights = [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in graph.initializer]
    return helper.make_function(
        parts.domain,
        name,
        inputs=[value.name for value in graph.input],
        outputs=[value.name for value in graph.output],
        nodes=[*weights, *graph.node],
        opset_imports=[helper.make_opsetid(op.domain, op.version)],
    )


def lowest_cosine(path: Path, card: ModelCard, encoder: Encoder) -> float:
    """Return the lowest cosine between the graph's embedding and vmffl's. It is 0 if a face is missed."""
    session = open_session(path, load_onnx(path).SerializeToString(), torch.device("cpu"))
    aligner = Aligner(card.model.crop, "cpu")
    cosines = []
    for width in _IMAGE_WIDTHS:
        image = drawn_face(width)
        (by_graph,) = session.run(["embedding"], {"image": image})
        (crop,) = aligner.crops([Face("the test image", image)])
        if not len(by_graph) or crop.problem:
            return 0.0
        cosines.append(by_graph[0] @ run_in_torch(encoder, np.array([crop.pixels])).embeddings[0])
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

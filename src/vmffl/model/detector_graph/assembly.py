"""Joining the scripts, YuNet and a model's network into one ONNX model."""

import numpy as np
from onnx import FunctionProto, GraphProto, ModelProto, helper, numpy_helper
from onnx.inliner import inline_local_functions
from onnxscript import BOOL, FLOAT, INT64, UINT8
from onnxscript.optimizer import fold_constants, remove_unused_nodes

from vmffl.align import CropSettings
from vmffl.align.warp import GEOMETRIES
from vmffl.model.detector_graph.cropping import warp
from vmffl.model.detector_graph.opsets import graph_part, op, parts
from vmffl.model.detector_graph.search import CHOICES, find_faces
from vmffl.model.detector_graph.yunet import confidences_of
from vmffl.model.onnx_speed import write_prelus_as_convolutions

_IR_VERSION = 9  # The oldest that has this opset, so that the most runtimes can open the file.
_NO_VALUES = np.zeros(0, np.float32)
_EVERY_FACE = -1  # As `max_faces`.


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
    # vmffl rounds landmarks to two decimals before it aligns, as in its manifests.
    landmarks = op.Round(op.Reshape(faces[:, 4:14], [-1, 5, 2]) * 100.0) / 100.0
    confidence = confidences_of(faces)

    embeddings = op.Identity(no_embeddings)
    norms = op.Identity(_NO_VALUES)
    kappas = op.Identity(_NO_VALUES)
    # One face at a time needs the same memory for a crowd, and never gives the network an empty batch.
    for index in range(count):
        crop = warp(image, op.Gather(landmarks, index), template, crop_points, fits_backwards)
        # onnxruntime fuses more of the network's operators when it knows the shape of their input.
        face_embedding, face_norm, face_kappa = parts.network(op.Reshape(crop, crop_shape))
        embeddings = op.Concat(embeddings, face_embedding, axis=0)
        norms = op.Concat(norms, face_norm, axis=0)
        kappas = op.Concat(kappas, face_kappa, axis=0)
    # The graph's outputs are named after these variables, each of which must be assigned only once.
    embedding = op.Identity(embeddings)
    norm = op.Identity(norms)
    kappa = op.Identity(kappas)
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

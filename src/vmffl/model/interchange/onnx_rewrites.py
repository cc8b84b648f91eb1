"""Rewriting an ONNX graph in memory: into standard form, and into one that onnxruntime runs faster."""

import platform
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, NodeProto, TensorProto

_MIN_IR_VERSION = 4  # Earlier versions require every weight to be listed as an input too.
_FEATURE_MAP_RANK = 4


def standardise(model: "ModelProto") -> None:
    """Undo the known departures of exporters and converters from the ONNX specification."""
    _drop_needless_inputs(model.graph)
    model.ir_version = max(model.ir_version, _MIN_IR_VERSION)
    _sort_nodes(model.graph)
    _make_batch_norms_spatial(model.graph)
    _give_slopes_a_channel_axis(model)


def constants_of(graph: "GraphProto") -> dict[str, "TensorProto"]:
    """Return the graph's weights and the values of its Constant nodes, by name."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            constants[node.output[0]] = node.attribute[0].t
    return constants


def needed_for(model: "ModelProto", outputs: Iterable[str]) -> set[str]:
    """Return the names of these outputs, and of every value that they depend on."""
    needed = set(outputs)
    for node in reversed(model.graph.node):
        if needed.intersection(node.output):
            needed.update(node.input)
    return needed


def _drop_needless_inputs(graph: "GraphProto") -> None:
    """Remove the inputs that are unused or are weights. onnxruntime cannot fold a weight that is an input."""
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    has_subgraphs = any(attribute.HasField("g") for node in graph.node for attribute in node.attribute)
    if not has_subgraphs:  # A subgraph can use an input that its node does not list.
        used = {name for node in graph.node for name in node.input}
        inputs = [value for value in inputs if value.name in used]
    graph.ClearField("input")
    graph.input.extend(inputs)


def _sort_nodes(graph: "GraphProto") -> None:
    """Put each node after those that compute its inputs. Float16 converters append their casts at the end."""
    ordered: list[NodeProto] = []
    waiting = list(graph.node)
    uncomputed = {name for node in waiting for name in node.output if name}
    while waiting:
        postponed = []
        for node in waiting:
            if uncomputed.isdisjoint(node.input):
                ordered.append(node)
                uncomputed.difference_update(node.output)
            else:
                postponed.append(node)
        if len(postponed) == len(waiting):
            return  # The graph has a cycle, which onnxruntime will report.
        waiting = postponed
    graph.ClearField("node")
    graph.node.extend(ordered)


def _make_batch_norms_spatial(graph: "GraphProto") -> None:
    """Correct MXNet's `spatial=0` on batch norms that have one scale for each channel."""
    ranks = {name: len(tensor.dims) for name, tensor in constants_of(graph).items()}
    for node in graph.node:
        has_scale_per_position = any(ranks.get(name, 1) > 1 for name in node.input[1:])
        if node.op_type != "BatchNormalization" or has_scale_per_position:
            continue
        for attribute in node.attribute:
            if attribute.name == "spatial":
                attribute.i = 1


def _give_slopes_a_channel_axis(model: "ModelProto") -> None:
    """Reshape MXNet's PReLU slopes from (C,), which ONNX would apply along the width, to (C, 1, 1)."""
    constants = constants_of(model.graph)
    slopes = {name: tensor for name, tensor in constants.items() if len(tensor.dims) == 1}
    nodes = [node for node in model.graph.node if node.op_type == "PRelu" and node.input[-1] in slopes]
    if not nodes:
        return
    shapes = feature_map_shapes(model)
    per_channel = []
    fits_every_width = True
    for node in nodes:
        (count,) = slopes[node.input[-1]].dims
        _, channels, _, width = shapes.get(node.input[0], [0] * _FEATURE_MAP_RANK)
        if count > 1 and count == channels:
            per_channel.append(node)
            fits_every_width &= count == width
    if fits_every_width:
        return  # The graph is valid as it is, as one with channels last would be.
    for node in per_channel:
        reshaped = model.graph.initializer.add()
        reshaped.CopyFrom(slopes[node.input[-1]])
        reshaped.name = f"{node.output[0]}/slopes"
        reshaped.dims.extend([1, 1])
        node.input[-1] = reshaped.name


def feature_map_shapes(model: "ModelProto") -> dict[str, list[int]]:
    """Return the shapes of the four-dimensional values, with 0 for an unknown size."""
    from onnx.shape_inference import infer_shapes

    graph = infer_shapes(model).graph
    shapes = {
        value.name: [size.dim_value for size in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.value_info)
    }
    return {name: shape for name, shape in shapes.items() if len(shape) == _FEATURE_MAP_RANK}


def has_float16(graph: "GraphProto") -> bool:
    """Return whether the graph stores float16 weights, or casts anything to float16."""
    from onnx import TensorProto

    types = [tensor.data_type for tensor in constants_of(graph).values()]
    types += [attribute.i for node in graph.node if node.op_type == "Cast" for attribute in node.attribute]
    return TensorProto.FLOAT16 in types


def widen_to_float32(graph: "GraphProto") -> None:
    """Replace float16 by float32 in every weight, cast and declared type."""
    from onnx import TensorProto, numpy_helper

    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type == TensorProto.FLOAT16:
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
            attribute.i = TensorProto.FLOAT
    for value in (*graph.input, *graph.value_info, *graph.output):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT


def speed_up_for_cpu(model: "ModelProto") -> None:
    """Make the rewrites that help onnxruntime on this machine's kind of CPU."""
    if platform.machine().lower() in ("x86_64", "amd64"):
        write_prelus_as_convolutions(model)


def write_prelus_as_convolutions(model: "ModelProto") -> None:
    """Replace each PReLU that has a slope a for each channel of a feature map by x + (1 − a) ReLU(−x).

    On an x86 CPU, onnxruntime keeps feature maps in a blocked layout, which it must leave for every PReLU.
    With the two products written as depthwise convolutions, the whole network stays in that layout.
    """
    from onnx.numpy_helper import to_array

    graph = model.graph
    if not any(node.op_type == "PRelu" for node in graph.node):
        return  # Inferring the shapes would copy all the weights.
    shapes = feature_map_shapes(model)
    constants = constants_of(graph)
    nodes = []
    for node in graph.node:
        slopes = constants.get(node.input[1]) if node.op_type == "PRelu" else None
        if slopes is not None and _is_one_for_each_channel(slopes, shapes.get(node.input[0])):
            nodes += _as_convolutions(node, to_array(slopes))
        else:
            nodes.append(node)
    graph.ClearField("node")
    graph.node.extend(nodes)


def _is_one_for_each_channel(slopes: "TensorProto", map_shape: list[int] | None) -> bool:
    if map_shape is None or slopes.data_type != slopes.FLOAT:
        return False
    channels = map_shape[1]
    return list(slopes.dims) in ([channels, 1, 1], [1, channels, 1, 1])


def _as_convolutions(prelu: "NodeProto", slopes: np.ndarray) -> list["NodeProto"]:
    from onnx.helper import make_node
    from onnx.numpy_helper import from_array

    source = prelu.input[0]
    result = prelu.output[0]

    def multiplied(value: str, factors: np.ndarray, product: str) -> list["NodeProto"]:
        weights = from_array(factors.reshape(-1, 1, 1, 1))
        return [
            make_node("Constant", [], [f"{product}/weights"], value=weights),
            make_node("Conv", [value, f"{product}/weights"], [product], group=factors.size),
        ]

    return [
        *multiplied(source, -np.ones_like(slopes), f"{result}/negated"),
        make_node("Relu", [f"{result}/negated"], [f"{result}/negative_part"]),
        *multiplied(f"{result}/negative_part", 1 - slopes, f"{result}/correction"),
        make_node("Add", [f"{result}/correction", source], [result]),
    ]


def batch_the_last_layer(model: "ModelProto") -> None:
    """Make a graph of one image take a batch. Only the layers from its last `Gemm` on see the whole batch.

    The layers before it still take the images in turn, so that their feature maps stay in the CPU's cache.
    The large matrix of the `Gemm` is then read from memory once for each batch, and not for each image.
    """
    from onnx import TensorProto
    from onnx.helper import make_graph, make_node, make_tensor, make_tensor_value_info

    graph = model.graph
    (image,) = graph.input
    (output,) = graph.output
    *_, gemm = (node for node in graph.node if node.op_type == "Gemm")
    in_body = needed_for(model, [gemm.input[0]])
    body = make_graph(
        [node for node in graph.node if in_body.intersection(node.output)],
        "one image",
        [image],
        [make_tensor_value_info(gemm.input[0], TensorProto.FLOAT, None)],
        [tensor for tensor in graph.initializer if tensor.name in in_body],
    )
    gemm.input[0] = "batch/rows"
    sizes = [size.dim_value for size in image.type.tensor_type.shape.dim[1:]]
    nodes = [
        make_node("Reshape", ["batch/images", "batch/shape"], ["batch/single_images"]),
        make_node("Scan", ["batch/single_images"], ["batch/single_rows"], body=body, num_scan_inputs=1),
        make_node("Flatten", ["batch/single_rows"], ["batch/rows"]),
        *(node for node in graph.node if in_body.isdisjoint(node.output)),
    ]
    weights = [tensor for tensor in graph.initializer if tensor.name not in in_body]
    weights.append(make_tensor("batch/shape", TensorProto.INT64, [5], [-1, 1, *sizes]))
    images = make_tensor_value_info("batch/images", TensorProto.FLOAT, ["N", *sizes])
    features = make_tensor_value_info(output.name, TensorProto.FLOAT, None)
    graph.CopyFrom(make_graph(nodes, graph.name, [images], [features], weights))

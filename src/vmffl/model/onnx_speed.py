"""A rewrite that leaves an ONNX graph's results as they are, and makes it faster in onnxruntime."""

from typing import TYPE_CHECKING

import numpy as np

from vmffl.model.onnx_rewrites import constants_of, feature_map_shapes

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto, TensorProto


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

"""A rewrite that leaves an ONNX graph's results as they are, and makes it faster in onnxruntime."""

from typing import TYPE_CHECKING

import numpy as np

from vmffl.model.onnx_rewrites import constants_of, feature_map_shapes

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto


def write_prelus_as_convolutions(model: "ModelProto") -> None:
    """Replace each PReLU that has a slope a for each channel of a feature map by x + (1 − a) ReLU(−x).

    On an x86 CPU, onnxruntime keeps feature maps in a blocked layout, which it must leave for every PReLU.
    With the two products written as depthwise convolutions, the whole network stays in that layout.
    """
    from onnx import TensorProto, numpy_helper

    graph = model.graph
    if not any(node.op_type == "PRelu" for node in graph.node):
        return
    shapes = feature_map_shapes(model)
    constants = constants_of(graph)
    nodes = []
    for node in graph.node:
        if node.op_type == "PRelu" and node.input[0] in shapes and node.input[1] in constants:
            channels = shapes[node.input[0]][1]
            slopes = constants[node.input[1]]
            if slopes.data_type == TensorProto.FLOAT and slopes.dims[-3:] == [channels, 1, 1]:
                nodes += _as_convolutions(node, numpy_helper.to_array(slopes))
                continue
        nodes.append(node)
    graph.ClearField("node")
    graph.node.extend(nodes)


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

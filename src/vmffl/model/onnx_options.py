"""Translating an ONNX node's attributes to the options of `vmffl.backbones.graph.OPERATORS`.

The defaults are those of the ONNX specification. A `shape` option leaves out the batch dimension.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

Options = dict[str, object]

DEFAULT_EPSILON = 1e-5  # For batch and layer normalisation.
_TORCH_PAD_MODES = {b"reflect": "reflect", b"edge": "replicate", b"wrap": "circular"}


def torch_options(
    operator: str,
    attributes: dict[str, Any],
    other_inputs: list[np.ndarray | None],
    shapes: list[torch.Size],
) -> Options:
    """Return the options for one node.

    Args:
        operator: ONNX's name for the operator.
        attributes: the node's attributes, by name.
        other_inputs: its constant inputs after the tensors, with None for one that is left out. Newer opsets
            give here what older ones give as attributes.
        shapes: the shapes of its tensors.
    """
    shape = shapes[0]
    others = {index: array.tolist() for index, array in enumerate(other_inputs) if array is not None}
    first: Any = others.get(0)
    second: Any = others.get(1)
    axes = attributes.get("axes", first)
    match operator:
        case "Conv" | "MaxPool" | "AveragePool":
            return _window_options(operator, attributes, shapes)
        case "Gemm":
            return {
                "transposed": attributes.get("transB", 0),
                "alpha": attributes.get("alpha", 1),
                "beta": attributes.get("beta", 1),
            }
        case "LayerNormalization":
            return {"eps": attributes.get("epsilon", DEFAULT_EPSILON)}
        case "LeakyRelu":
            return {"negative_slope": attributes.get("alpha", 0.01)}
        case "HardSigmoid":
            return {"alpha": attributes.get("alpha", 0.2), "beta": attributes.get("beta", 0.5)}
        case "Gelu":
            return {"approximate": attributes.get("approximate", b"none").decode()}
        case "Softmax" | "Concat":
            return {"dim": attributes.get("axis", -1)}
        case "LpNormalization":
            return {"dim": attributes.get("axis", -1), "p": attributes.get("p", 2)}
        case "Clip":
            limits = {"min": attributes.get("min", first), "max": attributes.get("max", second)}
            return {key: limit for key, limit in limits.items() if limit is not None and math.isfinite(limit)}
        case "Flatten":
            return {"shape": (-1,)}
        case "Reshape":
            # A size of 0 stands for the input's size on that axis.
            new_shape = [shape[axis] if size == 0 else size for axis, size in enumerate(first)]
            return {"shape": new_shape[1:]}
        case "Expand":
            return {"shape": np.broadcast_shapes(shape, first)[1:]}
        case "Squeeze":
            return {"shape": _squeezed_shape(shape, axes)}
        case "Unsqueeze":
            return {"shape": np.expand_dims(np.empty(shape), axes).shape[1:]}
        case "Transpose":
            return {"dims": attributes["perm"]}
        case "Pad":
            return _pad_options(attributes, others, rank=len(shape))
        case "GlobalAveragePool" | "GlobalMaxPool":
            return {"dim": (2, 3), "keepdim": True}
        case "ReduceMean" | "ReduceSum" | "ReduceMax" | "ReduceL2":
            return _reduction_options(attributes, axes, rank=len(shape))
    return {}


def _pad_options(attributes: dict[str, Any], other_inputs: dict[int, Any], rank: int) -> Options:
    """Return the options of a Pad, whose other inputs are its pads, its value and its axes."""
    pads = np.zeros((2, rank), int)  # The starts, and then the ends.
    axes = other_inputs.get(2, list(range(rank)))
    listed = attributes["pads"] if "pads" in attributes else other_inputs[0]
    pads[:, axes] = np.reshape(listed, (2, -1))
    mode = attributes.get("mode", b"constant")
    if mode == b"constant":
        value = attributes.get("value", other_inputs.get(1, 0))
        return {"pads": pads.ravel().tolist(), "value": np.asarray(value).item()}
    # In these modes torch cannot be given the batch axis.
    return {"pads": pads[:, 1:].ravel().tolist(), "mode": _TORCH_PAD_MODES[mode]}


def _reduction_options(attributes: dict[str, Any], axes: Sequence[int] | None, rank: int) -> Options:
    if axes:
        return {"dim": axes, "keepdim": bool(attributes.get("keepdims", 1))}
    # Without axes, ONNX reduces a whole batch of one image to one number. Here each image gets its own
    # number, and the axes are kept so that it broadcasts over that image.
    return {"dim": tuple(range(1, rank)), "keepdim": True}


def _squeezed_shape(shape: torch.Size, axes: Sequence[int] | None) -> list[int]:
    """Return the shape without its batch dimension, and without those of `axes` that have size 1."""
    if axes is None:
        axes = range(len(shape))
    squeezed = {axis % len(shape) for axis in axes}
    return [shape[axis] for axis in range(1, len(shape)) if shape[axis] > 1 or axis not in squeezed]


def _window_options(operator: str, attributes: dict[str, Any], shapes: list[torch.Size]) -> Options:
    """Return the options of a convolution or a pooling."""
    kernel = shapes[1][2:] if operator == "Conv" else attributes["kernel_shape"]
    strides = attributes.get("strides", (1, 1))
    dilations = attributes.get("dilations", (1, 1))
    pads = attributes.get("pads", (0, 0, 0, 0))
    auto_pad = attributes.get("auto_pad", b"")
    if auto_pad.startswith(b"SAME"):
        totals = [
            _same_padding(*axis) for axis in zip(shapes[0][2:], kernel, strides, dilations, strict=True)
        ]
        smaller = [total // 2 for total in totals]
        larger = [total - total // 2 for total in totals]
        # ONNX lists the padding at the start of every axis, and then that at every end.
        pads = smaller + larger if auto_pad == b"SAME_UPPER" else larger + smaller

    options: Options = {"pads": pads, "stride": strides}
    if operator == "Conv":
        options["dilation"] = dilations
        options["groups"] = attributes.get("group", 1)
        return options
    options["kernel_size"] = kernel
    options["ceil_mode"] = bool(attributes.get("ceil_mode"))
    if operator == "MaxPool":
        options["dilation"] = dilations
    else:
        options["count_include_pad"] = bool(attributes.get("count_include_pad"))
    return options


def _same_padding(size: int, kernel: int, stride: int, dilation: int) -> int:
    """Return the total padding of one axis that gives an output of size ⌈size / stride⌉."""
    output_size = math.ceil(size / stride)
    window = (kernel - 1) * dilation + 1
    return max((output_size - 1) * stride + window - size, 0)

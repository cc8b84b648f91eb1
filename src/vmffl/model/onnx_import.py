"""Turning another project's ONNX graph into a network that trains, checked against onnxruntime."""

import math
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vmffl.backbones.graph import OPERATORS, Node, Program
from vmffl.devices import exact_inference
from vmffl.errors import InputError
from vmffl.model.encoder import Encoder
from vmffl.model.onnx_graph import Ports, find_ports, needed_for, open_session, read_graph
from vmffl.model.onnx_runner import own_card
from vmffl.model.preprocessing import Preprocessing, to_input
from vmffl.model.runners import trial_pixels
from vmffl.model.spec import ModelCard, ModelSettings

_CPU = torch.device("cpu")
_RENAMED = {
    **dict.fromkeys(("Flatten", "Squeeze", "Unsqueeze"), "Reshape"),
    **dict.fromkeys(("Dropout", "Cast"), "Identity"),
    "GlobalAveragePool": "ReduceMean",
    "GlobalMaxPool": "ReduceMax",
}
_WITH_WEIGHTS = ("Conv", "Gemm", "MatMul", "PRelu", "LayerNormalization")
# The other operators' further inputs are options.
_OF_SEVERAL = (*_WITH_WEIGHTS, "Add", "Sub", "Mul", "Div", "Max", "Pow", "Concat")
_NORM_PARTS = ("weight", "bias", "running_mean", "running_var")
_STILL_RUNS = "It can still be run as it is, with --model"


def import_onnx(path: Path, preprocessing: Preprocessing | None) -> tuple[ModelCard, Encoder, float]:
    """Also returns how far its features are from onnxruntime's, as a share of the largest."""
    model = read_graph(path)
    if own_card(path, model) is not None:
        raise InputError(f"{path} was exported by vmffl: use the .safetensors model that it came from")
    session = open_session(path, model, _CPU)
    ports = find_ports(path, model, session, preprocessing)
    assert preprocessing is not None
    folded = _folded(path, model, ports, preprocessing)
    needed = needed_for(folded, [ports.embedding])
    nodes = [node for node in folded.graph.node if needed.intersection(node.output)]
    if lacking := sorted({node.op_type for node in nodes} - OPERATORS.keys() - _RENAMED.keys()):
        raise InputError(f"{path}: vmffl cannot import the operator {', '.join(lacking)}. {_STILL_RUNS}")
    try:
        program, state = _Translation(folded, ports, preprocessing).run(nodes)
        backbone = {"name": "graph", "program": program.model_dump_json(exclude_defaults=True)}
        card = ModelCard(model=ModelSettings(**dict(preprocessing), backbone=backbone))
        encoder = Encoder(card.model).eval()
        encoder.backbone.load_state_dict(state)
        with exact_inference():
            images = encoder.normalise(to_input(torch.from_numpy(trial_pixels(3, preprocessing.crop))))
            ours, theirs = encoder.backbone(images).numpy(), ports.features(session, images.numpy())
        difference = float(np.abs(ours - theirs).max() / np.abs(theirs).max())
    except (ValueError, RuntimeError, LookupError, TypeError) as error:
        raise InputError(f"{path}: vmffl cannot import this graph: {error}. {_STILL_RUNS}") from error
    is_half = any(tensor.data_type == tensor.FLOAT16 for tensor in model.graph.initializer)
    if not difference < (2e-2 if is_half else 1e-3):
        raise InputError(f"{path}: imported, it differs from onnxruntime by {difference:.2g}. {_STILL_RUNS}")
    return card, encoder, difference


def _folded(path: Path, model: Any, ports: Ports, preprocessing: Preprocessing) -> Any:
    """With every size fixed, so that arithmetic on shapes is folded away too."""
    shape = ports.feed(np.zeros((ports.batch or 1, *preprocessing.input_shape)))[ports.picture].shape
    (picture,) = (value for value in model.graph.input if value.name == ports.picture)
    for dimension, size in zip(picture.type.tensor_type.shape.dim, shape, strict=True):
        dimension.dim_value = size
    with TemporaryDirectory() as folder:
        open_session(path, model, _CPU, folded_to=Path(folder, "folded.onnx"))
        return read_graph(Path(folder, "folded.onnx"))


class _Translation:
    """Runs each node as it is translated, which gives the shapes that later ones need."""

    def __init__(self, model: Any, ports: Ports, preprocessing: Preprocessing) -> None:
        from onnx.numpy_helper import to_array

        self._stored = {tensor.name: to_array(tensor) for tensor in model.graph.initializer}
        self._batch = ports.batch or 1
        self._values = [torch.zeros(self._batch, *preprocessing.input_shape, dtype=torch.float32)]
        self._nodes: list[Node] = []
        self._tensors: dict[str, Tensor] = {}
        self._kinds: dict[str, dict[str, Any]] = {"weights": {}, "constants": {}, "norms": {}}
        if ports.channels_last:
            self._append("Transpose", [0], {"dims": (0, 2, 3, 1)})
        self._numbers = {ports.picture: len(self._nodes)}

    def run(self, nodes: list[Any]) -> tuple[Program, dict[str, Tensor]]:
        for node in nodes:
            try:
                self._translate(node)
            except (ValueError, RuntimeError, LookupError, TypeError) as error:
                raise ValueError(
                    f"its {node.op_type} node {node.name} is of an unusual form ({error!r:.200})"
                ) from error
            self._numbers[node.output[0]] = len(self._nodes)
        self._append("Reshape", [len(self._nodes)], {"shape": (-1,)})
        body = self._last_map()
        neck = [
            node.model_copy(
                update={"inputs": tuple(i - body if isinstance(i, int) else i for i in node.inputs)}
            )
            for node in self._nodes[body:]
        ]
        in_neck = {name for node in neck for name in node.inputs}
        state = {
            f"{'neck' if key.partition('.')[0] in in_neck else 'body'}.{key}": t
            for key, t in self._tensors.items()
        }
        shapes = {"map_shape": self._values[body].shape[1:], "dim": self._values[-1].shape[1]}
        return Program.model_validate(
            {"nodes": [*self._nodes[:body], *neck], "body": body, **self._kinds, **shapes}
        ), state

    def _last_map(self) -> int:
        """The last value with rows and columns that no later node reaches past."""
        earliest = len(self._nodes)
        for number in range(len(self._nodes) - 1, 0, -1):
            earliest = min(
                earliest, *(source for source in self._nodes[number].inputs if isinstance(source, int))
            )
            if (
                earliest == number
                and self._values[number].dim() == 4
                and math.prod(self._values[number].shape[2:]) > 1
            ):
                return number
        return 0

    def _append(self, operator: str, inputs: list[int | str], options: dict[str, Any]) -> None:
        self._nodes.append(Node(operator=operator, inputs=tuple(inputs), options=options))
        if operator == "BatchNormalization":
            self._values.append(self._values[int(inputs[0])])
            return
        tensors = [
            self._values[source] if isinstance(source, int) else self._tensors[source] for source in inputs
        ]
        with exact_inference():
            self._values.append(OPERATORS[operator](*tensors, **self._nodes[-1].options))

    def _translate(self, node: Any) -> None:
        from onnx.helper import get_attribute_value

        attributes = {attribute.name: get_attribute_value(attribute) for attribute in node.attribute}
        stem = f"{node.op_type.lower()}{len(self._nodes)}"
        names = [name for name in node.input if name] if node.op_type in _OF_SEVERAL else node.input[:1]
        inputs: list[int | str] = []
        for place, name in enumerate(names):
            if name in self._stored:
                self._tensors[key := f"{stem}_{place}"] = torch.tensor(
                    self._stored[name], dtype=torch.float32
                )
                is_weight = node.op_type in _WITH_WEIGHTS or (
                    node.op_type == "Add" and self._stored[name].size > 3
                )
                self._kinds["weights" if is_weight else "constants"][key] = self._stored[name].shape
            inputs.append(key if name in self._stored else self._numbers[name])
        further = [self._stored[name] if name else None for name in node.input[len(names) :]]
        if node.op_type == "BatchNormalization":
            self._kinds["norms"][stem] = len(self._stored[node.input[1]]), attributes.get("epsilon", 1e-5)
            for part, values in zip(_NORM_PARTS, further, strict=True):
                self._tensors[f"{stem}.{part}"] = torch.tensor(values, dtype=torch.float32)
            self._tensors[f"{stem}.num_batches_tracked"] = torch.tensor(0)
            inputs.append(stem)
        shapes = [
            (self._values[i] if isinstance(i, int) else self._tensors.get(i, torch.empty(0))).shape
            for i in inputs
        ]
        options = _options(
            node.op_type, attributes, [None if v is None else v.tolist() for v in further], shapes
        )
        self._append(_RENAMED.get(node.op_type, node.op_type), inputs, options)


def _options(
    operator: str, given: dict[str, Any], further: list[Any], shapes: list[torch.Size]
) -> dict[str, Any]:
    """ONNX's attributes and constant inputs, as the options of `OPERATORS`."""
    shape, (first, second, *_) = shapes[0], [*further, None, None]
    axes = given.get("axes", first)
    match operator:
        case "Conv" | "MaxPool" | "AveragePool":
            return _window(operator, given, shapes)
        case "Gemm":
            return {
                "transposed": given.get("transB", 0),
                "alpha": given.get("alpha", 1),
                "beta": given.get("beta", 1),
            }
        case "LayerNormalization":
            return {"eps": given.get("epsilon", 1e-5)}
        case "LeakyRelu":
            return {"negative_slope": given.get("alpha", 0.01)}
        case "HardSigmoid":
            return {"alpha": given.get("alpha", 0.2), "beta": given.get("beta", 0.5)}
        case "Gelu":
            return {"approximate": given.get("approximate", b"none").decode()}
        case "Softmax" | "Concat":
            return {"dim": given.get("axis", -1)}
        case "LpNormalization":
            return {"dim": given.get("axis", -1), "p": given.get("p", 2)}
        case "Clip":
            limits = {"min": given.get("min", first), "max": given.get("max", second)}
            return {key: limit for key, limit in limits.items() if limit is not None and math.isfinite(limit)}
        case "Flatten":
            return {"shape": (-1,)}
        case "Reshape":
            return {"shape": [size or shape[axis] for axis, size in enumerate(first)][1:]}
        case "Expand":
            return {"shape": np.broadcast_shapes(shape, first)[1:]}
        case "Squeeze":
            squeezed = range(len(shape)) if axes is None else [axis % len(shape) for axis in axes]
            return {
                "shape": [
                    size for axis, size in enumerate(shape) if axis and (size > 1 or axis not in squeezed)
                ]
            }
        case "Unsqueeze":
            return {"shape": np.expand_dims(np.empty(shape), axes).shape[1:]}
        case "Transpose":
            return {"dims": given["perm"]}
        case "Pad":
            return {"pads": given.get("pads", first), "value": given.get("value", second or 0)}
        case "GlobalAveragePool" | "GlobalMaxPool":
            return {"dim": (2, 3), "keepdim": True}
        case "ReduceMean" | "ReduceSum" | "ReduceMax" | "ReduceL2":
            return {"dim": axes, "keepdim": bool(given.get("keepdims", 1))}
    return {}


def _window(operator: str, given: dict[str, Any], shapes: list[torch.Size]) -> dict[str, Any]:
    kernel = shapes[1][2:] if operator == "Conv" else given["kernel_shape"]
    strides, dilations = given.get("strides", (1, 1)), given.get("dilations", (1, 1))
    pads, automatic = given.get("pads", (0, 0, 0, 0)), given.get("auto_pad", b"")
    if automatic.startswith(b"SAME"):
        sides = zip(shapes[0][2:], kernel, strides, dilations, strict=True)
        totals = [max((math.ceil(n / s) - 1) * s + (k - 1) * d + 1 - n, 0) for n, k, s, d in sides]
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        pads = less + more if automatic == b"SAME_UPPER" else more + less
    if operator == "Conv":
        return {"pads": pads, "stride": strides, "dilation": dilations, "groups": given.get("group", 1)}
    options = {
        "pads": pads,
        "stride": strides,
        "kernel_size": kernel,
        "ceil_mode": bool(given.get("ceil_mode")),
    }
    if operator == "MaxPool":
        return options | {"dilation": dilations}
    return options | {"count_include_pad": bool(given.get("count_include_pad"))}

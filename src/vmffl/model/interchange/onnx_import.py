"""Turning another project's ONNX graph into a trainable network, checked against onnxruntime."""

import math
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vmffl.backbones.graph import OPERATORS, Node, Program
from vmffl.devices.inference import exact_inference
from vmffl.errors import InputError
from vmffl.model.card import ModelCard, ModelSettings
from vmffl.model.encoder import Encoder
from vmffl.model.interchange.onnx_card import own_card
from vmffl.model.interchange.onnx_graph import open_session, read_graph
from vmffl.model.interchange.onnx_ports import Ports, find_ports
from vmffl.model.interchange.onnx_rewrites import has_float16, needed_for, widen_to_float32
from vmffl.model.network import noise_pixels
from vmffl.model.preprocessing import Preprocessing, to_input

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto

Options = dict[str, object]

_DEFAULT_EPSILON = 1e-5  # For batch and layer normalisation.
_TORCH_PAD_MODES = {b"reflect": "reflect", b"edge": "replicate", b"wrap": "circular"}
_CPU = torch.device("cpu")

# The ONNX operators that run as another one of `OPERATORS`.
_RENAMED = {
    "Flatten": "Reshape",
    "Squeeze": "Reshape",
    "Unsqueeze": "Reshape",
    "Dropout": "Identity",
    "Cast": "Identity",
    "GlobalAveragePool": "ReduceMean",
    "GlobalMaxPool": "ReduceMax",
}
_WITH_WEIGHTS = ("Conv", "Gemm", "MatMul", "PRelu", "LayerNormalization")
# Every input of these operators is a tensor. For the others, the inputs after the first are options.
_WITH_SEVERAL_TENSORS = (*_WITH_WEIGHTS, "Add", "Sub", "Mul", "Div", "Max", "Pow", "Concat")
_BATCH_NORM_TENSORS = ("weight", "bias", "running_mean", "running_var")
_IMAGE_CHANNELS = 3

# The imported network is compared with onnxruntime on this many images, and may differ by these fractions.
_CHECKED_IMAGES = 3
_TOLERANCE = 1e-3
_FLOAT16_TOLERANCE = 2e-2

_TRANSLATION_ERRORS = (ValueError, RuntimeError, LookupError, TypeError)
_STILL_RUNS = "You can still run the ONNX file without importing it, as in `vmffl verify --model FILE.onnx`"


class ImportedGraph(NamedTuple):
    """An ONNX graph as a network in torch."""

    card: ModelCard
    encoder: Encoder
    difference: float  # The largest difference from onnxruntime's features, relative to their largest value.


def import_onnx(path: Path, preprocessing: Preprocessing | None) -> ImportedGraph:
    """Translate an ONNX file to torch, and check that the two give the same features."""
    model = read_graph(path)
    if own_card(path, model) is not None:
        raise InputError(
            f"{path} was exported by vmffl. Use the .safetensors model that it was exported from"
        )
    session = open_session(path, model.SerializeToString(), _CPU)
    ports = find_ports(path, model, session, preprocessing)
    assert preprocessing is not None  # `find_ports` has raised an error otherwise.

    tolerance = _FLOAT16_TOLERANCE if has_float16(model.graph) else _TOLERANCE
    shape = (1 if ports.batch_size is None else ports.batch_size, *preprocessing.input_shape)
    folded = _folded(path, model, ports, shape)
    needed = needed_for(folded, [ports.embedding])
    nodes = [node for node in folded.graph.node if needed.intersection(node.output)]
    unknown = sorted({node.op_type for node in nodes} - OPERATORS.keys() - _RENAMED.keys())
    if unknown:
        raise InputError(f"{path}: vmffl cannot import the operator {', '.join(unknown)}. {_STILL_RUNS}")

    try:
        program, state = _Translation(folded, ports, shape).run(nodes)
        backbone = {"name": "graph", "program": program.model_dump_json(exclude_defaults=True)}
        card = ModelCard(model=ModelSettings(**dict(preprocessing), backbone=backbone))
        encoder = Encoder(card.model).eval()
        encoder.backbone.load_state_dict(state)
        with exact_inference():
            pixels = torch.from_numpy(noise_pixels(_CHECKED_IMAGES, preprocessing.crop))
            images = encoder.normalise(to_input(pixels))
            ours = encoder.backbone(images).numpy()
            theirs = ports.features(session, images.numpy())
        difference = float(np.abs(ours - theirs).max() / np.abs(theirs).max())
    except _TRANSLATION_ERRORS as error:
        raise InputError(f"{path}: vmffl cannot import this graph: {error}. {_STILL_RUNS}") from error

    if math.isnan(difference) or difference >= tolerance:
        raise InputError(
            f"{path}: the imported network differs from onnxruntime by a relative error of {difference:.2g}, "
            f"which is too large. {_STILL_RUNS}"
        )
    return ImportedGraph(card, encoder, difference)


def _folded(path: Path, model: "ModelProto", ports: Ports, shape: tuple[int, ...]) -> "ModelProto":
    """Return the graph in float32, with its constants folded.

    This first fixes the image input of `model` at `shape`, so that arithmetic on shapes is folded too.
    """
    example = ports.feed(np.zeros(shape))[ports.image]
    (image_input,) = (value for value in model.graph.input if value.name == ports.image)
    for dimension, size in zip(image_input.type.tensor_type.shape.dim, example.shape, strict=True):
        dimension.dim_value = size
    widen_to_float32(model.graph)  # onnxruntime would put casts around float16 weights, and not fold them.
    with TemporaryDirectory() as folder:
        folded_path = Path(folder, "folded.onnx")
        open_session(path, model.SerializeToString(), _CPU, folded_to=folded_path)
        return read_graph(folded_path)


class _Translation:
    """Translates ONNX nodes to a `Program`. It runs each node at once, since later ones need its shape.

    A node's input is a value's number or a stored tensor's name. Value 0 is the image, and value n is the
    output of the n-th node.
    """

    def __init__(self, model: "ModelProto", ports: Ports, shape: tuple[int, ...]) -> None:
        from onnx.numpy_helper import to_array

        self._initializers = {tensor.name: to_array(tensor) for tensor in model.graph.initializer}
        self._values = [torch.zeros(shape, dtype=torch.float32)]
        self._nodes: list[Node] = []
        self._tensors: dict[str, Tensor] = {}
        self._weight_shapes: dict[str, tuple[int, ...]] = {}
        self._constant_shapes: dict[str, tuple[int, ...]] = {}
        self._batch_norms: dict[str, tuple[int, float]] = {}  # Each one's channels and epsilon.
        if ports.channels_last:
            self._append("Transpose", [0], {"dims": (0, 2, 3, 1)})
        self._value_numbers = {ports.image: len(self._nodes)}  # By ONNX's name for the value.

    def run(self, nodes: list["NodeProto"]) -> tuple[Program, dict[str, Tensor]]:
        """Translate the nodes, and return the program with the state dict of its backbone."""
        for node in nodes:
            try:
                self._translate(node)
            except _TRANSLATION_ERRORS as error:
                raise ValueError(
                    f"its {node.op_type} node {node.name} has an unsupported form ({error!r:.200})"
                ) from error
            self._value_numbers[node.output[0]] = len(self._nodes)
        self._append("Reshape", [len(self._nodes)], {"shape": (-1,)})

        # The body computes the last feature map, and the neck takes that to the feature.
        last_map = self._last_feature_map()
        body = self._nodes[:last_map]
        neck = []
        for step in self._nodes[last_map:]:  # In the neck, the last map is value 0.
            inputs = [source - last_map if isinstance(source, int) else source for source in step.inputs]
            neck.append(step.model_copy(update={"inputs": tuple(inputs)}))
        program = Program.model_validate(
            {
                "nodes": [*body, *neck],
                "body": len(body),
                "weights": self._weight_shapes,
                "constants": self._constant_shapes,
                "norms": self._batch_norms,
                "map_shape": self._values[last_map].shape[1:],
                "dim": self._values[-1].shape[1],
            }
        )
        neck_inputs = {source for step in neck for source in step.inputs}
        state = {}
        for key, tensor in self._tensors.items():
            source = key.partition(".")[0]  # A batch norm's tensors are named `source.part`.
            state[f"{'neck' if source in neck_inputs else 'body'}.{key}"] = tensor
        return program, state

    def _last_feature_map(self) -> int:
        """Return the number of the last value that has rows and columns, and that no later node bypasses."""
        earliest_used = len(self._nodes)
        for number in reversed(range(1, len(self._nodes))):
            next_node = self._nodes[number]
            used = [source for source in next_node.inputs if isinstance(source, int)]
            earliest_used = min(earliest_used, *used)
            value = self._values[number]
            is_feature_map = value.dim() == 4 and math.prod(value.shape[2:]) > 1
            if is_feature_map and earliest_used == number:
                return number
        return 0

    def _translate(self, node: "NodeProto") -> None:
        from onnx.helper import get_attribute_value

        attributes = {attribute.name: get_attribute_value(attribute) for attribute in node.attribute}
        layer = f"{node.op_type.lower()}{len(self._nodes)}"
        # An empty name stands for an optional input that is left out.
        if node.op_type in _WITH_SEVERAL_TENSORS:
            tensor_names = [name for name in node.input if name]
        else:
            tensor_names = node.input[:1]

        inputs: list[int | str] = []
        for position, name in enumerate(tensor_names):
            if name in self._initializers:
                key = f"{layer}_{position}"
                self._store_tensor(key, self._initializers[name], node.op_type)
                inputs.append(key)
            else:
                inputs.append(self._value_numbers[name])
        shapes = [self._tensor(source).shape for source in inputs]

        other_names = node.input[len(tensor_names) :]
        other_inputs = [self._initializers[name] if name else None for name in other_names]
        if node.op_type == "BatchNormalization":
            channels = len(self._initializers[node.input[1]])
            self._batch_norms[layer] = (channels, attributes.get("epsilon", _DEFAULT_EPSILON))
            for part, array in zip(_BATCH_NORM_TENSORS, other_inputs, strict=True):
                self._tensors[f"{layer}.{part}"] = torch.tensor(array, dtype=torch.float32)
            self._tensors[f"{layer}.num_batches_tracked"] = torch.tensor(0)
            inputs.append(layer)

        options = _torch_options(node.op_type, attributes, other_inputs, shapes)
        self._append(_RENAMED.get(node.op_type, node.op_type), inputs, options)

    def _store_tensor(self, key: str, array: np.ndarray, operator: str) -> None:
        """Store an initializer as a trainable weight, or as a constant."""
        self._tensors[key] = torch.tensor(array, dtype=torch.float32)
        # A smaller addend is a scalar, or shifts the image's channels.
        is_bias = operator == "Add" and array.size > _IMAGE_CHANNELS
        if operator in _WITH_WEIGHTS or is_bias:
            self._weight_shapes[key] = array.shape
        else:
            self._constant_shapes[key] = array.shape

    def _tensor(self, source: int | str) -> Tensor:
        return self._values[source] if isinstance(source, int) else self._tensors[source]

    def _append(self, operator: str, inputs: list[int | str], options: Options) -> None:
        """Add a node to the program, and compute its value."""
        node = Node(operator=operator, inputs=tuple(inputs), options=options)
        self._nodes.append(node)
        if operator == "BatchNormalization":  # Only its shape matters, which is that of its input.
            self._values.append(self._values[int(inputs[0])])
            return
        tensors = [self._tensor(source) for source in inputs]
        with exact_inference():
            self._values.append(OPERATORS[operator](*tensors, **node.options))


def _torch_options(
    operator: str,
    attributes: dict[str, Any],
    other_inputs: list[np.ndarray | None],
    shapes: list[torch.Size],
) -> Options:
    """Return a node's options under torch's names.

    The defaults are those of the ONNX specification. A `shape` option leaves out the batch dimension.

    Args:
        operator: ONNX's name for the operator.
        attributes: The node's attributes, by name.
        other_inputs: Its constant inputs after the tensors, with None for one that is left out. Newer opsets
            give here what older ones give as attributes.
        shapes: The shapes of its tensors.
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
            return {"eps": attributes.get("epsilon", _DEFAULT_EPSILON)}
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
            squeezed = range(len(shape)) if axes is None else {axis % len(shape) for axis in axes}
            kept = [axis for axis in range(1, len(shape)) if shape[axis] > 1 or axis not in squeezed]
            return {"shape": [shape[axis] for axis in kept]}
        case "Unsqueeze":
            return {"shape": np.expand_dims(np.empty(shape), axes).shape[1:]}
        case "Transpose":
            return {"dims": attributes["perm"]}
        case "Pad":
            return _pad_options(attributes, others, rank=len(shape))
        case "GlobalAveragePool" | "GlobalMaxPool":
            return {"dim": (2, 3), "keepdim": True}
        case "ReduceMean" | "ReduceSum" | "ReduceMax" | "ReduceL2":
            if axes:
                return {"dim": axes, "keepdim": bool(attributes.get("keepdims", 1))}
            # Without axes, ONNX reduces a whole batch of one image to one number. Here each image gets its
            # own number, and the axes are kept so that it broadcasts over that image.
            return {"dim": tuple(range(1, len(shape))), "keepdim": True}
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


def _window_options(operator: str, attributes: dict[str, Any], shapes: list[torch.Size]) -> Options:
    """Return the options of a convolution or a pooling."""
    kernel = shapes[1][2:] if operator == "Conv" else attributes["kernel_shape"]
    strides = attributes.get("strides", (1, 1))
    dilations = attributes.get("dilations", (1, 1))
    pads = attributes.get("pads", (0, 0, 0, 0))
    auto_pad = attributes.get("auto_pad", b"")
    if auto_pad.startswith(b"SAME"):
        totals = []  # The padding of each axis that gives an output of size ⌈size / stride⌉.
        for size, side, stride, dilation in zip(shapes[0][2:], kernel, strides, dilations, strict=True):
            window = (side - 1) * dilation + 1
            totals.append(max((math.ceil(size / stride) - 1) * stride + window - size, 0))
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

"""A network imported from ONNX. Its operators run in PyTorch, so that it can be trained."""

from collections.abc import Callable, Sequence
from typing import Annotated, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from vmffl.backbones.base import Backbone
from vmffl.backbones.layers import prelu
from vmffl.devices.torch_internals import BatchNormOfAnyShape
from vmffl.settings import Settings

Sizes = Sequence[int]
NodeOptions = dict[str, bool | int | float | str | tuple[int, ...]]
_MAX_PROGRAM_LENGTH = 900_000  # In characters. A run's config holds the program, and is limited to 1 MB.


def _padded(inputs: Tensor, pads: Sizes, value: float = 0, mode: str = "constant") -> Tensor:
    """Pad by ONNX's `pads`, which lists the start of every axis and then the end of every axis."""
    half = len(pads) // 2
    starts = pads[:half]
    ends = pads[half:]
    torch_pads = []  # torch takes a start and an end for each axis, beginning with the last axis.
    for start, end in zip(reversed(starts), reversed(ends), strict=True):
        torch_pads += [start, end]
    return F.pad(inputs, torch_pads, mode, value)


def _with_onnx_padding(function: Callable[..., Tensor], fill_value: float) -> Callable[..., Tensor]:
    """Wrap a convolution or a pooling to take ONNX's `pads`, which unlike torch's may be asymmetric."""

    def run(inputs: Tensor, *weights: Tensor, pads: Sizes, **options: object) -> Tensor:
        starts = pads[:2]
        ends = pads[2:]
        if starts == ends:
            return function(inputs, *weights, padding=starts, **options)
        return function(_padded(inputs, pads, fill_value), *weights, **options)

    return run


def _gemm(
    inputs: Tensor, weight: Tensor, bias: Tensor | None = None, *, transposed: int, alpha: float, beta: float
) -> Tensor:
    product = F.linear(inputs, weight if transposed else weight.T)
    return alpha * product if bias is None else alpha * product + beta * bias


def _layer_norm(inputs: Tensor, scale: Tensor, bias: Tensor | None = None, *, eps: float) -> Tensor:
    return F.layer_norm(inputs, scale.shape, scale, bias, eps)


def _prelu(inputs: Tensor, slopes: Tensor) -> Tensor:
    has_slope_per_channel = inputs.dim() == 4 and slopes.shape[-3:] == (inputs.shape[1], 1, 1)
    if has_slope_per_channel:
        return prelu(inputs, slopes.flatten())
    return torch.where(inputs < 0, slopes * inputs, inputs)


# Each takes its tensors, and then options under torch's names, to which the importer translates ONNX's.
OPERATORS: dict[str, Callable[..., Tensor]] = {
    "Conv": _with_onnx_padding(F.conv2d, fill_value=0),
    "MaxPool": _with_onnx_padding(F.max_pool2d, fill_value=-torch.inf),
    "AveragePool": _with_onnx_padding(F.avg_pool2d, fill_value=0),
    "Gemm": _gemm,
    "MatMul": torch.matmul,
    "BatchNormalization": lambda inputs, layer: layer(inputs),
    "LayerNormalization": _layer_norm,
    "PRelu": _prelu,
    "Relu": torch.relu,
    "LeakyRelu": F.leaky_relu,
    "Sigmoid": torch.sigmoid,
    "HardSigmoid": lambda inputs, alpha, beta: (alpha * inputs + beta).clamp(0, 1),
    "HardSwish": F.hardswish,
    "Gelu": F.gelu,
    "Tanh": torch.tanh,
    "Erf": torch.erf,
    "Softmax": torch.softmax,
    "Clip": torch.clamp,
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Div": torch.div,
    "Max": torch.maximum,
    "Pow": torch.pow,
    "Sqrt": torch.sqrt,
    "Identity": lambda inputs: inputs,
    "Reshape": lambda inputs, shape: inputs.reshape(inputs.shape[0], *shape),
    "Expand": lambda inputs, shape: inputs.expand(-1, *shape),
    "Transpose": torch.permute,
    "Concat": lambda *inputs, dim: torch.cat(inputs, dim),
    "Pad": _padded,
    "ReduceMean": torch.mean,
    "ReduceSum": torch.sum,
    "ReduceMax": torch.amax,
    "ReduceL2": torch.linalg.vector_norm,
    "LpNormalization": F.normalize,
}


class Node(Settings):
    """One call of an operator."""

    operator: str
    # A name is a stored tensor or batch norm. A number is a value in the node's own part, the body or the
    # neck: 0 is the part's input, and n is the result of its nth node.
    inputs: tuple[int | str, ...]
    options: NodeOptions = Field(default_factory=dict)


class Program(Settings):
    """A whole network. The first `body` nodes compute the last map, and the others turn it into a feature."""

    nodes: tuple[Node, ...]
    body: int
    weights: dict[str, tuple[int, ...]]  # The shape of each trainable tensor.
    constants: dict[str, tuple[int, ...]]  # The shape of each fixed tensor.
    norms: dict[str, tuple[int, float]]  # The channels and the epsilon of each batch norm.
    map_shape: tuple[int, int, int]
    dim: int


class _Step(NamedTuple):
    operator: str
    inputs: tuple[int | str, ...]
    options: NodeOptions
    last_used: list[int]  # The values that no later step reads.


class _Nodes(nn.Module):
    """The body or the neck of a program, with the tensors and batch norms that its nodes name."""

    def __init__(self, nodes: Sequence[Node], program: Program) -> None:
        super().__init__()
        last_reader = {source: index for index, node in enumerate(nodes) for source in node.inputs}
        self._steps = []
        for index, node in enumerate(nodes):
            if node.operator not in OPERATORS:
                raise ValueError(
                    f"the imported graph has the operator {node.operator}, which this version of vmffl does "
                    "not support: upgrade vmffl"
                )
            numbers = {source for source in node.inputs if isinstance(source, int)}
            last_used = [number for number in numbers if last_reader[number] == index]
            self._steps.append(_Step(node.operator, node.inputs, node.options, last_used))

        names = [source for node in nodes for source in node.inputs if isinstance(source, str)]
        for name in dict.fromkeys(names):  # Each once, in the order of first use.
            if name in program.norms:
                self.add_module(name, BatchNormOfAnyShape(*program.norms[name]))
            elif name in program.weights:
                self.register_parameter(name, nn.Parameter(torch.zeros(program.weights[name])))
            else:
                self.register_buffer(name, torch.zeros(program.constants[name]))

    def forward(self, inputs: Tensor) -> Tensor:
        """Run the nodes in order, and return the result of the last one."""
        values = {0: inputs}
        for number, step in enumerate(self._steps, 1):
            arguments = [
                values[source] if isinstance(source, int) else getattr(self, source) for source in step.inputs
            ]
            values[number] = OPERATORS[step.operator](*arguments, **step.options)
            for source in step.last_used:  # Free the memory for reuse while it is still in the CPU's cache.
                del values[source]
        return values[len(self._steps)]


def graph(
    input_shape: tuple[int, int, int], program: Annotated[str, Field(max_length=_MAX_PROGRAM_LENGTH)]
) -> Backbone:
    """A network that `vmffl import` converted from ONNX, which runs in PyTorch and can be fine-tuned.

    You do not select this backbone yourself. To train such a network, name the imported model in `init`.

    Args:
        input_shape: The shape of one input image, as (channels, height, width). vmffl supplies it.
        program: The network's operators and the shapes of its tensors, as JSON. `vmffl import` writes it.
    """
    parsed = Program.model_validate_json(program)
    body = _Nodes(parsed.nodes[: parsed.body], parsed)
    neck = _Nodes(parsed.nodes[parsed.body :], parsed)
    return Backbone(body, neck, parsed.map_shape, parsed.dim)

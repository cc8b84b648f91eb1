"""A network imported from ONNX: a list of that format's operators, run in torch so that it trains."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from vmffl.backbones.base import Backbone
from vmffl.backbones.prelu import prelu
from vmffl.settings import Settings

Sizes = Sequence[int]


def _padded(inputs: Tensor, pads: Sizes, value: float = 0) -> Tensor:
    """ONNX lists every axis's start, then every end; torch wants pairs, from the last axis."""
    starts, ends = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    return F.pad(
        inputs, [pad for pair in zip(starts[::-1], ends[::-1], strict=True) for pad in pair], value=value
    )


def _windowed(function: Callable[..., Tensor], filler: float) -> Callable[..., Tensor]:
    def run(inputs: Tensor, *weights: Tensor, pads: Sizes, **options: Any) -> Tensor:
        if pads[:2] == pads[2:]:
            return function(inputs, *weights, padding=pads[:2], **options)
        return function(_padded(inputs, pads, filler), *weights, **options)

    return run


def _gemm(
    inputs: Tensor, weight: Tensor, bias: Tensor | None = None, *, transposed: int, alpha: float, beta: float
) -> Tensor:
    product = F.linear(inputs, weight if transposed else weight.T)
    return alpha * product if bias is None else alpha * product + beta * bias


def _prelu(inputs: Tensor, slopes: Tensor) -> Tensor:
    is_by_channel = inputs.dim() == 4 and slopes.shape[-3:] == (inputs.shape[1], 1, 1)
    return (
        prelu(inputs, slopes.flatten()) if is_by_channel else torch.where(inputs < 0, slopes * inputs, inputs)
    )


# Each takes its tensors, then options whose names are torch's: `model/onnx_import.py` translates ONNX's.
OPERATORS: dict[str, Callable[..., Tensor]] = {
    "Conv": _windowed(F.conv2d, 0),
    "MaxPool": _windowed(F.max_pool2d, -torch.inf),
    "AveragePool": _windowed(F.avg_pool2d, 0),
    "Gemm": _gemm,
    "MatMul": torch.matmul,
    "BatchNormalization": lambda inputs, layer: layer(inputs),
    "LayerNormalization": lambda inputs, scale, bias=None, *, eps: F.layer_norm(
        inputs, scale.shape, scale, bias, eps
    ),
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
    operator: str
    # An earlier value of its part by number, 0 being the part's input; or a tensor's name.
    inputs: tuple[int | str, ...]
    options: dict[str, bool | int | float | str | tuple[int, ...]] = Field(default_factory=dict)


class Program(Settings):
    """The first `body` nodes give the last map, and the others take that to the feature."""

    nodes: tuple[Node, ...]
    body: int
    weights: dict[str, tuple[int, ...]]  # their shapes
    constants: dict[str, tuple[int, ...]]
    norms: dict[str, tuple[int, float]]  # each batch norm's channels and epsilon
    map_shape: tuple[int, int, int]
    dim: int


class _BatchNorm(nn.BatchNorm1d):
    def _check_input_dim(self, inputs: Tensor) -> None:
        """Maps and features alike."""


class _Nodes(nn.Module):
    def __init__(self, nodes: Sequence[Node], program: Program) -> None:
        super().__init__()
        self._steps = []
        last_use = {value: place for place, node in enumerate(nodes) for value in node.inputs}
        for place, node in enumerate(nodes):
            if node.operator not in OPERATORS:
                raise ValueError(f"its graph has the operator {node.operator}: upgrade vmffl")
            finished = [
                value for value in set(node.inputs) if isinstance(value, int) and last_use[value] == place
            ]
            self._steps.append((node.operator, node.inputs, node.options, finished))
        for name in (name for name in last_use if isinstance(name, str)):
            if name in program.norms:
                self.add_module(name, _BatchNorm(*program.norms[name]))
            elif name in program.weights:
                self.register_parameter(name, nn.Parameter(torch.zeros(program.weights[name])))
            else:
                self.register_buffer(name, torch.zeros(program.constants[name]))

    def forward(self, inputs: Tensor) -> Tensor:
        values = {0: inputs}
        for number, (operator, sources, options, finished) in enumerate(self._steps, 1):
            arguments = [
                values[source] if isinstance(source, int) else getattr(self, source) for source in sources
            ]
            values[number] = OPERATORS[operator](*arguments, **options)
            for source in finished:  # freed now, while it is still in the cache
                del values[source]
        return values[len(self._steps)]


def graph(input_shape: tuple[int, int, int], program: Annotated[str, Field(max_length=900_000)]) -> Backbone:
    """`program` is a `Program` as JSON. `vmffl import` writes it."""
    parsed = Program.model_validate_json(program)
    body, neck = _Nodes(parsed.nodes[: parsed.body], parsed), _Nodes(parsed.nodes[parsed.body :], parsed)
    return Backbone(body, neck, parsed.map_shape, parsed.dim)

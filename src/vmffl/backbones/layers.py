"""The options and layers that the built-in networks share."""

import math
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from vmffl.devices.torch_internals import relu_gradient

Activation = Literal["prelu", "relu"]
BatchNorm = Literal["none", "feature", "all"]
Dim = Annotated[int, Field(ge=2, le=4096)]
Width = Annotated[int, Field(ge=1, le=4096)]
Downsample = Annotated[int, Field(ge=1, le=8)]
Dropout = Annotated[float, Field(ge=0, lt=1)]
# The number of blocks in each stage. `NonEmptyBlocks` needs at least one in every stage.
Blocks = Annotated[tuple[Annotated[int, Field(ge=0, le=200)], ...], Field(min_length=1, max_length=6)]
NonEmptyBlocks = Annotated[tuple[Annotated[int, Field(ge=1, le=200)], ...], Field(min_length=1, max_length=6)]


class _PReLUFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, slopes: Tensor) -> Tensor:
        """Apply PReLU, and keep what the backward pass needs."""
        ctx.save_for_backward(inputs, slopes)
        return torch.prelu(inputs, slopes.to(inputs.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradients of the inputs and of the slopes, reusing two temporaries in place."""
        inputs, slopes = ctx.saved_tensors
        grad_inputs = relu_gradient(grad, inputs)
        grad_where_negative = grad - grad_inputs
        grad_inputs.addcmul_(grad_where_negative, slopes.to(grad.dtype).view(-1, 1, 1))
        grad_slopes = grad_where_negative.mul_(inputs).sum((2, 3)).sum(0, dtype=slopes.dtype)
        return grad_inputs, grad_slopes


def prelu(inputs: Tensor, slopes: Tensor) -> Tensor:
    """Apply `torch.prelu` to (N, C, H, W) inputs. On a CPU, it can be differentiated only once."""
    if inputs.is_cpu and inputs.requires_grad and not torch.compiler.is_compiling():
        return _PReLUFunction.apply(inputs, slopes)
    return F.prelu(inputs, slopes)


class PReLU(nn.PReLU):
    """A `torch.nn.PReLU` that uses the cheaper backward pass while training."""

    def forward(self, inputs: Tensor) -> Tensor:
        """Apply PReLU to (N, C, H, W) inputs."""
        return prelu(inputs, self.weight) if self.training else super().forward(inputs)


def activated(convolution: nn.Conv2d, activation: Activation, batch_norm: BatchNorm) -> list[nn.Module]:
    """Return the convolution, a batch norm if `batch_norm` is "all", and the activation."""
    channels = convolution.out_channels
    layers: list[nn.Module] = [convolution]
    if batch_norm == "all":
        layers.append(nn.BatchNorm2d(channels))
    layers.append(PReLU(channels) if activation == "prelu" else nn.ReLU(inplace=True))
    return layers


def shrink(factor: int) -> nn.Module:
    """Return a layer that downsamples the input by average pooling with this kernel size."""
    return nn.AvgPool2d(factor) if factor > 1 else nn.Identity()


def map_size(input_shape: tuple[int, int, int], downsample: int, halvings: int) -> tuple[int, int]:
    """Return the rows and columns that are left after `shrink`, and then halvings that round up."""
    _, height, width = input_shape
    stride = 2**halvings
    return math.ceil((height // downsample) / stride), math.ceil((width // downsample) / stride)


def caffe_init(layer: nn.Conv2d | nn.Linear, std: float | None = None) -> None:
    """Set the bias to zero, and draw normal weights with this standard deviation.

    Without `std`, use Caffe's "xavier" filler. Unlike torch's, it depends only on the fan-in.
    """
    if std is None:
        fan_in = layer.weight[0].numel()
        bound = math.sqrt(3 / fan_in)
        nn.init.uniform_(layer.weight, -bound, bound)
    else:
        nn.init.normal_(layer.weight, std=std)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)

"""PReLU with a backward pass that is cheaper on a CPU than torch's, whose kernel is not vectorised."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vmffl.devices.torch_internals import relu_gradient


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

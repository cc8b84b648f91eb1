"""PReLU with a backward pass that is cheaper on a CPU than torch's, whose kernel is not vectorised."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class _PReLUFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, slopes: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, slopes)
        return torch.prelu(inputs, slopes.to(inputs.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        inputs, slopes = ctx.saved_tensors
        passed = torch.ops.aten.threshold_backward(grad, inputs, 0)
        leaked = grad - passed
        passed.addcmul_(leaked, slopes.to(grad.dtype).view(-1, 1, 1))
        return passed, leaked.mul_(inputs).sum((2, 3)).sum(0, dtype=slopes.dtype)


def prelu(inputs: Tensor, slopes: Tensor) -> Tensor:
    """`torch.prelu` for (N, C, H, W) inputs. First derivatives only on a CPU."""
    if inputs.is_cpu and inputs.requires_grad and not torch.compiler.is_compiling():
        return _PReLUFunction.apply(inputs, slopes)
    return F.prelu(inputs, slopes)


class PReLU(nn.PReLU):
    """`torch.nn.PReLU`, by `prelu` while training."""

    def forward(self, inputs: Tensor) -> Tensor:
        return prelu(inputs, self.weight) if self.training else super().forward(inputs)

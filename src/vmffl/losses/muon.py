"""Muon (Jordan et al., 2024): momentum whose update is made orthogonal, so that every direction learns."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_QUINTIC, _ITERATIONS = (3.4445, -4.775, 2.0315), 4


def orthogonalised(matrix: Tensor) -> Tensor:
    """The matrix with its singular vectors kept, and all but its faintest singular values brought near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    linear, cubic, quintic = _QUINTIC
    matrix = matrix / matrix.norm().clamp_min(1e-12)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(
            matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear
        )
    return matrix


class Muon(torch.optim.Optimizer):
    """For the weights of linear layers and convolutions, with Nesterov momentum and decoupled decay.

    `torch.optim.Muon` refuses convolutions, and works in bf16, which most CPUs only emulate.
    """

    # With these, GradScaler hands over its scale and overflow flag instead of waiting for the device.
    _step_supports_amp_scaling = True

    def __init__(
        self, params: Iterable[Any], lr: float, momentum: float = 0.9, weight_decay: float = 0.0
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        if any(weight.dim() < 2 for group in self.param_groups for weight in group["params"]):
            raise ValueError("Muon is for matrices and kernels: give biases and scales to another optimiser")

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        scale: Tensor | None = getattr(self, "grad_scale", None)
        overflowed: Tensor | None = getattr(self, "found_inf", None)
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                if "momentum_buffer" not in self.state[weight]:
                    self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
                before = self.state[weight]["momentum_buffer"]
                grad = weight.grad if scale is None else weight.grad / scale
                velocity = grad.add(before, alpha=group["momentum"])
                ahead = grad.add(velocity, alpha=group["momentum"])
                update = orthogonalised(ahead.flatten(1)).reshape(weight.shape)
                update.add_(weight, alpha=group["weight_decay"])
                if overflowed is not None:
                    velocity = torch.where(overflowed > 0, before, velocity)
                    update = torch.where(overflowed > 0, 0, update)
                before.copy_(velocity)
                weight.add_(update, alpha=-group["lr"])

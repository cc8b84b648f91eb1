"""Muon (Jordan et al., 2024): momentum whose update is made orthogonal, so that every direction learns."""

from typing import Any

import torch
from torch import Tensor

from vmffl.optim.momentum import MomentumOptimizer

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


class Muon(MomentumOptimizer):
    """For the weights of linear layers and convolutions, with Nesterov momentum and decoupled decay.

    Unlike the published one, it takes four Newton-Schulz steps, not five, and does not scale an update by
    its matrix's shape. `torch.optim.Muon` refuses convolutions, and works in bf16, which most CPUs emulate.
    """

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if any(weight.dim() < 2 for weight in self.param_groups[-1]["params"]):
            raise ValueError("Muon is for matrices and kernels: give biases and scales to another optimiser")

    def _update(
        self, weight: Tensor, grad: Tensor, velocity: Tensor, group: dict[str, Any], overflowed: Tensor | None
    ) -> None:
        grad = self._unscaled(grad)
        after = grad.add(velocity, alpha=group["momentum"])
        ahead = grad.add(after, alpha=group["momentum"])
        update = orthogonalised(ahead.flatten(1)).reshape(weight.shape)
        update.add_(weight, alpha=group["weight_decay"])
        if overflowed is not None:
            after = torch.where(overflowed > 0, velocity, after)
            update = torch.where(overflowed > 0, 0, update)
        velocity.copy_(after)
        weight.add_(update, alpha=-group["lr"])

"""Muon (Jordan et al., 2024): momentum whose update is made orthogonal, so that every direction learns."""

from typing import Any

import torch
from torch import Tensor

from vmffl.optim.momentum import MomentumOptimizer

# Each Newton-Schulz step maps a singular value s to _LINEAR s + _CUBIC s³ + _QUINTIC s⁵.
_LINEAR = 3.4445
_CUBIC = -4.775
_QUINTIC = 2.0315
_NEWTON_SCHULZ_STEPS = 4
_SMALLEST_NORM = 1e-12  # A zero matrix must stay zero.


def orthogonalised(matrix: Tensor) -> Tensor:
    """Return a matrix with the same singular vectors, and all but the smallest singular values near 1."""
    rows, columns = matrix.shape
    if rows > columns:  # The transpose has the smaller Gram matrix.
        return orthogonalised(matrix.T).T
    matrix = matrix / matrix.norm().clamp_min(_SMALLEST_NORM)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        matrix = _newton_schulz_step(matrix)
    return matrix


def _newton_schulz_step(matrix: Tensor) -> Tensor:
    gram = matrix @ matrix.T
    # addmm(a, b, c, beta, alpha) is beta × a + alpha × (b @ c), in one operation.
    higher_terms = torch.addmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
    return torch.addmm(matrix, higher_terms, matrix, beta=_LINEAR)


class Muon(MomentumOptimizer):
    """An optimiser for linear and convolution weights, with Nesterov momentum and decoupled weight decay.

    Unlike the published one, it takes four Newton-Schulz steps, not five, and does not scale an update by
    its matrix's shape. `torch.optim.Muon` refuses convolutions, and works in bf16, which most CPUs emulate.

    `params` are tensors of two or more dimensions, or parameter groups of such tensors.
    """

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a parameter group. Raise ValueError if it has a tensor of fewer than two dimensions."""
        super().add_param_group(param_group)
        if any(weight.dim() < 2 for weight in self.param_groups[-1]["params"]):
            raise ValueError("Muon is for matrices and kernels: give biases and scales to another optimiser")

    def _update(
        self, weight: Tensor, grad: Tensor, velocity: Tensor, group: dict[str, Any], overflowed: Tensor | None
    ) -> None:
        grad = self._unscaled(grad)
        new_velocity = grad.add(velocity, alpha=group["momentum"])
        look_ahead = grad.add(new_velocity, alpha=group["momentum"])
        update = orthogonalised(look_ahead.flatten(1)).reshape(weight.shape)
        update.add_(weight, alpha=group["weight_decay"])
        if overflowed is not None:
            new_velocity = torch.where(overflowed > 0, velocity, new_velocity)
            update = torch.where(overflowed > 0, 0, update)
        velocity.copy_(new_velocity)
        weight.add_(update, alpha=-group["lr"])

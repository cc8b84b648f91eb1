"""Muon (Jordan et al., 2024): a momentum optimiser that orthogonalises the update of each weight matrix."""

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
    """The Muon optimiser (Jordan et al., 2024), for the weights of linear and convolution layers.

    Each update is the gradient with Nesterov momentum, approximately orthogonalised by Newton-Schulz
    iteration. A convolution kernel is treated as a matrix with one row per output channel. Train biases and
    other one-dimensional parameters with another optimiser, such as AdamW.

    Unlike the published algorithm, this class takes four Newton-Schulz steps instead of five, and does not
    scale an update by the shape of its matrix. Unlike `torch.optim.Muon`, it accepts convolution kernels and
    does not convert to bf16, which most CPUs have to emulate.

    Args:
        params: Tensors with two or more dimensions, or parameter groups of such tensors.
        lr: The learning rate. The recipes that use Muon have 0.03.
        momentum: The coefficient of the Nesterov momentum.
        weight_decay: The decoupled weight decay. Each step subtracts `lr` × `weight_decay` × the weight.

    Raises:
        ValueError: If a tensor has fewer than two dimensions.

    Example:
        >>> import torch
        >>> from vmffl.optim import Muon
        >>> layer = torch.nn.Conv2d(3, 8, 3)
        >>> muon = Muon([layer.weight], lr=0.03, weight_decay=0.2)
        >>> adamw = torch.optim.AdamW([layer.bias], lr=0.005)
        >>> before = layer.weight.detach().clone()
        >>> layer(torch.randn(4, 3, 16, 16)).square().mean().backward()
        >>> muon.step()
        >>> adamw.step()
        >>> torch.equal(layer.weight, before)
        False
    """

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a parameter group to the optimiser.

        Args:
            param_group: A dict with the tensors under `params`, and optionally the group's own `lr`,
                `momentum` and `weight_decay`.

        Raises:
            ValueError: If a tensor has fewer than two dimensions.
        """
        super().add_param_group(param_group)
        if any(weight.dim() < 2 for weight in self.param_groups[-1]["params"]):
            raise ValueError(
                "Muon needs tensors with two or more dimensions, such as weight matrices and convolution "
                "kernels. Train biases and scales with another optimiser"
            )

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

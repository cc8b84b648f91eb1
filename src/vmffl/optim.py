"""Optimisers for your own training loop. Importing them needs only PyTorch."""

from collections.abc import Callable
from typing import Any, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from vmffl.devices.torch_internals import (
    ScalingOptimizer,
    gradient_scale,
    overflow_flag,
    stored_indices,
    stored_values,
)

__all__ = ["Muon", "SparseRowSGD"]

# Each Newton-Schulz step maps a singular value s to _LINEAR s + _CUBIC s³ + _QUINTIC s⁵.
_LINEAR = 3.4445
_CUBIC = -4.775
_QUINTIC = 2.0315
_NEWTON_SCHULZ_STEPS = 4
_SMALLEST_NORM = 1e-12  # A zero matrix must stay zero.


class MomentumOptimizer(ScalingOptimizer):
    """An optimiser that keeps a velocity for each weight, and leaves the update itself to a subclass."""

    def __init__(self, params: ParamsT, lr: float, momentum: float = 0.9, weight_decay: float = 0.0) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update every parameter that has a gradient.

        With `torch.amp.GradScaler`, the optimiser unscales the gradients itself, and skips the update if they
        have overflowed.

        Args:
            closure: An optional function that computes the loss and the gradients, and returns the loss. It
                is called once, before the update.

        Returns:
            The loss that `closure` returned, or None if there is no closure.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        overflowed = overflow_flag(self)
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if "momentum_buffer" not in state:
                    state["momentum_buffer"] = torch.zeros_like(weight)
                self._update(weight, weight.grad, state["momentum_buffer"], group, overflowed)
        return loss

    def _unscaled(self, grad: Tensor) -> Tensor:
        scale = gradient_scale(self)
        return grad if scale is None else grad / scale

    def _update(
        self, weight: Tensor, grad: Tensor, velocity: Tensor, group: dict[str, Any], overflowed: Tensor | None
    ) -> None:
        """Change `weight` and `velocity` in place, unless `overflowed` is above 0. `grad` is still scaled."""
        raise NotImplementedError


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


def orthogonalised(matrix: Tensor) -> Tensor:
    """Return a matrix with the same singular vectors, and all but the smallest singular values near 1."""
    rows, columns = matrix.shape
    if rows > columns:  # The transpose has the smaller Gram matrix.
        return orthogonalised(matrix.T).T
    matrix = matrix / matrix.norm().clamp_min(_SMALLEST_NORM)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        # addmm(a, b, c, beta, alpha) is beta × a + alpha × (b @ c), in one operation.
        higher_terms = torch.addmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        matrix = torch.addmm(matrix, higher_terms, matrix, beta=_LINEAR)
    return matrix


class SparseRowSGD(MomentumOptimizer):
    """SGD with momentum and weight decay that updates only the rows that are present in a sparse gradient.

    Use it for class weights when each step samples only some of the classes (Partial FC). `torch.optim.SGD`
    would also apply momentum and weight decay to the classes that the step did not sample. `step` raises
    ValueError if a gradient is dense.

    Args:
        params: Matrices of shape (num_classes, dim) that get sparse gradients, or parameter groups of such
            matrices.
        lr: The learning rate.
        momentum: The momentum coefficient. A row's momentum changes only in the steps that sample the row.
        weight_decay: The coefficient of the L2 penalty, which is added to the gradient of each sampled row.

    Example:
        >>> import torch
        >>> from vmffl.optim import SparseRowSGD
        >>> weight = torch.nn.Parameter(torch.ones(3, 2))
        >>> optimizer = SparseRowSGD([weight], lr=0.25, weight_decay=1.0)
        >>> torch.nn.functional.embedding(torch.tensor([1]), weight, sparse=True).sum().backward()
        >>> optimizer.step()
        >>> weight.tolist()
        [[1.0, 1.0], [0.5, 0.5], [1.0, 1.0]]
    """

    def _update(
        self, weight: Tensor, grad: Tensor, velocity: Tensor, group: dict[str, Any], overflowed: Tensor | None
    ) -> None:
        if not grad.is_sparse:
            raise ValueError("SparseRowSGD needs sparse gradients. Use torch.optim.SGD for dense gradients")
        # Accumulated gradients repeat rows. Repeats write equal values, so none needs coalescing.
        rows = stored_indices(grad)[0]
        row_grads = self._unscaled(stored_values(grad))
        old_velocity = velocity[rows]
        velocity[rows] = torch.add(
            old_velocity * group["momentum"], weight[rows], alpha=group["weight_decay"]
        )
        velocity.index_add_(0, rows, row_grads)
        update = velocity[rows]
        if overflowed is not None:
            velocity[rows] = torch.where(overflowed > 0, old_velocity, update)
            update = torch.where(overflowed > 0, 0, update)
        weight[rows] = torch.add(weight[rows], update, alpha=-group["lr"])

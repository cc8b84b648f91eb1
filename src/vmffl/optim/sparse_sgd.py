"""SGD for class weights of which each step samples only some rows."""

from typing import Any

import torch
from torch import Tensor

from vmffl.devices.torch_internals import stored_indices, stored_values
from vmffl.optim.momentum import MomentumOptimizer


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

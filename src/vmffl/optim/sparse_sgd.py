"""SGD for class weights of which each step samples only some rows."""

from typing import Any

import torch
from torch import Tensor

from vmffl.devices.torch_internals import stored_indices, stored_values
from vmffl.optim.momentum import MomentumOptimizer


class SparseRowSGD(MomentumOptimizer):
    """SGD with momentum and weight decay that changes only the rows a sparse gradient names.

    `torch.optim.SGD` would decay and move every class that a step did not sample.

    `params` are matrices with one row per class and sparse gradients, or parameter groups of such matrices.
    """

    def _update(
        self, weight: Tensor, grad: Tensor, velocity: Tensor, group: dict[str, Any], overflowed: Tensor | None
    ) -> None:
        if not grad.is_sparse:
            raise ValueError("SparseRowSGD needs sparse gradients: use torch.optim.SGD for dense ones")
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

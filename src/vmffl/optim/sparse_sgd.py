from typing import Any

import torch
from torch import Tensor

from vmffl.optim.momentum import MomentumOptimizer


class SparseRowSGD(MomentumOptimizer):
    """SGD with momentum and weight decay that changes only the rows a sparse gradient names.

    `torch.optim.SGD` would decay and move every class that a step did not sample.
    """

    def _update(
        self, weight: Tensor, grad: Tensor, velocity: Tensor, group: dict[str, Any], overflowed: Tensor | None
    ) -> None:
        if not grad.is_sparse:
            raise ValueError("SparseRowSGD needs sparse gradients: use torch.optim.SGD for dense ones")
        # Accumulated gradients repeat rows. Repeats write equal values, so none needs coalescing.
        rows, grad = grad._indices()[0], self._unscaled(grad._values())
        before = velocity[rows]
        velocity[rows] = torch.add(before * group["momentum"], weight[rows], alpha=group["weight_decay"])
        after = velocity.index_add_(0, rows, grad)[rows]
        if overflowed is not None:
            velocity[rows] = torch.where(overflowed > 0, before, after)
            after = torch.where(overflowed > 0, 0, after)
        weight[rows] = torch.add(weight[rows], after, alpha=-group["lr"])

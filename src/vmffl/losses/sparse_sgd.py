from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class SparseRowSGD(torch.optim.Optimizer):
    """SGD with momentum and weight decay that changes only the rows a sparse gradient names.

    `torch.optim.SGD` would decay and move every class that a step did not sample.
    """

    # With these, GradScaler hands over its scale and overflow flag instead of waiting for the device.
    _step_supports_amp_scaling = True

    def __init__(
        self, params: Iterable[Any], lr: float, momentum: float = 0.9, weight_decay: float = 0.0
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        scale: Tensor | None = getattr(self, "grad_scale", None)
        overflowed: Tensor | None = getattr(self, "found_inf", None)
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                if not weight.grad.is_sparse:
                    raise ValueError(
                        "SparseRowSGD needs sparse gradients: use torch.optim.SGD for dense ones"
                    )
                if "momentum_buffer" not in self.state[weight]:
                    self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
                velocity = self.state[weight]["momentum_buffer"]
                # Accumulated gradients repeat rows. Repeats write equal values, so none needs coalescing.
                rows, grad = weight.grad._indices()[0], weight.grad._values()
                grad = grad if scale is None else grad / scale
                before = velocity[rows]
                velocity[rows] = torch.add(
                    before * group["momentum"], weight[rows], alpha=group["weight_decay"]
                )
                after = velocity.index_add_(0, rows, grad)[rows]
                if overflowed is not None:
                    velocity[rows] = torch.where(overflowed > 0, before, after)
                    after = torch.where(overflowed > 0, 0, after)
                weight[rows] = torch.add(weight[rows], after, alpha=-group["lr"])

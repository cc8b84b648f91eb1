"""The base class of the optimisers that keep one velocity for each weight."""

from collections.abc import Callable
from typing import Any, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from vmffl.devices.torch_internals import ScalingOptimizer, gradient_scale, overflow_flag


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

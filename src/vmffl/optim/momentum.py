from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from vmffl.devices.torch_internals import ScalingOptimizer, gradient_scale, overflow_flag


class MomentumOptimizer(ScalingOptimizer):
    """Keeps a velocity for each weight, and leaves the update itself to a subclass."""

    def __init__(
        self, params: Iterable[Any], lr: float, momentum: float = 0.9, weight_decay: float = 0.0
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        overflowed = overflow_flag(self)
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                if "momentum_buffer" not in self.state[weight]:
                    self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
                self._update(weight, weight.grad, self.state[weight]["momentum_buffer"], group, overflowed)
        return loss

    def _unscaled(self, grad: Tensor) -> Tensor:
        scale = gradient_scale(self)
        return grad if scale is None else grad / scale

    def _update(
        self, weight: Tensor, grad: Tensor, velocity: Tensor, group: dict[str, Any], overflowed: Tensor | None
    ) -> None:
        """Change `weight` and `velocity` in place, unless `overflowed` is above 0. `grad` is still scaled."""
        raise NotImplementedError

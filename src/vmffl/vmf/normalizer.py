"""The vMF's normalising constant, its mean resultant length, and the inverse of that.

Each takes a tensor of any shape and device, or a number, works in float64 and returns the input's
float type (float64 for a number). Values out of range give NaN: checking them would stall a GPU.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vmffl.vmf.bessel import bessel_ratio, bessel_ratio_slope, log_scaled_bessel

_CPU_BLOCK = 1 << 16  # the many passes over a block this size stay in cache
_NEWTON_STEPS = 5


def log_normalizer(kappa: Tensor | float, dim: int) -> Tensor:
    """log C_d(κ), where C_d(κ) exp(κ μᵀx) is the density on the unit sphere in `dim` dimensions."""
    return _in_float64(_LogNormalizer, kappa, dim)


def mean_resultant_length(kappa: Tensor | float, dim: int) -> Tensor:
    """A_d(κ) = E[μᵀx] = −d log C_d(κ) / dκ."""
    return _in_float64(_MeanResultantLength, kappa, dim)


def estimate_kappa(r_bar: Tensor | float, dim: int) -> Tensor:
    """The κ at which A_d(κ) = r̄: the maximum-likelihood estimate. Infinite from r̄ = 1."""
    return _in_float64(_EstimateKappa, r_bar, dim)


def as_float_tensor(values: Tensor | float) -> Tensor:
    tensor = torch.as_tensor(values, dtype=torch.float64 if isinstance(values, int | float) else None)
    return tensor if tensor.is_floating_point() else tensor.to(torch.get_default_dtype())


def _in_float64(function: type[torch.autograd.Function], values: Tensor | float, dim: int) -> Tensor:
    if operator.index(dim) < 2:
        raise ValueError(f"dim must be at least 2, not {dim}")
    tensor = as_float_tensor(values)
    return function.apply(tensor.double(), dim / 2 - 1).to(tensor.dtype)


def _blockwise(function: Callable[[Tensor, float], Tensor], values: Tensor, order: float) -> Tensor:
    values = values.masked_fill(values < 0, math.nan)
    if not values.is_cpu or values.numel() <= _CPU_BLOCK:
        return function(values, order)
    return torch.cat([function(block, order) for block in values.flatten().split(_CPU_BLOCK)]).view(
        values.shape
    )


class _OfKappa(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, float], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0])
        ctx.order = inputs[1]


class _LogNormalizer(_OfKappa):
    @staticmethod
    def forward(kappa: Tensor, order: float) -> Tensor:
        return _blockwise(log_scaled_bessel, kappa, order).neg_().sub_((order + 1) * math.log(2 * math.pi))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return -grad * _MeanResultantLength.apply(*ctx.saved_tensors, ctx.order), None


class _MeanResultantLength(_OfKappa):
    @staticmethod
    def forward(kappa: Tensor, order: float) -> Tensor:
        return _blockwise(bessel_ratio, kappa, order).masked_fill(kappa == math.inf, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * bessel_ratio_slope(ctx.saved_tensors[0], ctx.order), None


def _invert_ratio(r_bar: Tensor, order: float) -> Tensor:
    dim = 2 * order + 2
    kappa = r_bar * (dim - r_bar**2) / ((1 - r_bar) * (1 + r_bar))  # Banerjee et al. (2005), Eq. 7
    for _ in range(_NEWTON_STEPS):
        step = (bessel_ratio(kappa, order) - r_bar) / bessel_ratio_slope(kappa, order)
        # Within rounding of r̄ = 1 the step is noise, and the start is already exact.
        kappa = torch.where(1 - r_bar > 1e-12, kappa - step, kappa)
    return kappa.masked_fill(r_bar >= 1, math.inf)


class _EstimateKappa(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(r_bar: Tensor, order: float) -> Tensor:
        return _blockwise(_invert_ratio, r_bar, order)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, float], output: Tensor) -> None:
        ctx.save_for_backward(output)
        ctx.order = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad / bessel_ratio_slope(ctx.saved_tensors[0], ctx.order), None

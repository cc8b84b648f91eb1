"""The vMF distribution's normalising constant, its mean resultant length, and the inverse of the latter.

Each function takes a number, or a tensor of any shape on any device. It computes in float64, and returns the
input's floating-point dtype (float64 for a number). A value out of range gives NaN, because a check would
synchronise with a GPU.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from vmffl.devices.hardware import narrowed, widened
from vmffl.vmf.bessel import bessel_ratio, bessel_ratio_slope, log_scaled_bessel

_CPU_BLOCK = 1 << 16  # The many passes over a block of this size stay in cache.
_NEWTON_STEPS = 5
# This close to r̄ = 1, a Newton step is only rounding noise, and the starting value is already exact.
_NEAR_ONE = 1e-12


def log_normalizer(kappa: Tensor | float, dim: int) -> Tensor:
    """Compute log C_d(κ), the logarithm of the vMF distribution's normalising constant.

    The density on the unit sphere is C_d(κ) exp(κ μᵀx). The function is twice differentiable, also at κ = 0.
    It computes in float64. On a device without that type, such as Apple's MPS, the CPU does the work.

    Args:
        kappa: The concentration κ, as a number or a tensor of any shape. A negative value gives NaN instead
            of an error, because a check would synchronise with a GPU.
        dim: The dimension d of the vectors.

    Returns:
        A tensor with the shape and the floating-point dtype of `kappa`. A number gives a float64 scalar.

    Raises:
        ValueError: `dim` is below 2.

    Example:
        >>> from vmffl.vmf import log_normalizer
        >>> round(log_normalizer(0.0, dim=3).item(), 4)  # The uniform density is 1 / (4π).
        -2.531
    """
    return _in_float64(_LogNormalizer, kappa, dim)


def mean_resultant_length(kappa: Tensor | float, dim: int) -> Tensor:
    """Compute A_d(κ), the expected cosine between a vMF sample and its mean direction.

    A_d(κ) = E[μᵀx] is minus the derivative of log C_d(κ). It rises from 0 at κ = 0 towards 1. Like
    `log_normalizer`, the function computes in float64 and is twice differentiable.

    Args:
        kappa: The concentration κ, as a number or a tensor of any shape. A negative value gives NaN.
        dim: The dimension d of the vectors.

    Returns:
        A tensor with the shape and the floating-point dtype of `kappa`. A number gives a float64 scalar.

    Raises:
        ValueError: `dim` is below 2.
    """
    return _in_float64(_MeanResultantLength, kappa, dim)


def estimate_kappa(r_bar: Tensor | float, dim: int) -> Tensor:
    """Compute the maximum-likelihood concentration κ from a mean resultant length.

    It solves A_d(κ) = r̄, so it is the inverse of `mean_resultant_length`. It starts from the approximation
    of Banerjee et al. (2005), and refines that by Newton's method. The function computes in float64 and is
    differentiable.

    Args:
        r_bar: The mean resultant length r̄, which is the length of the mean of the unit vectors. It is a
            number or a tensor of any shape. A negative value gives NaN, and a value of 1 or more gives
            infinity.
        dim: The dimension d of the vectors.

    Returns:
        A tensor with the shape and the floating-point dtype of `r_bar`. A number gives a float64 scalar.

    Raises:
        ValueError: `dim` is below 2.

    Example:
        >>> from vmffl.vmf import estimate_kappa, mean_resultant_length
        >>> r_bar = mean_resultant_length(300.0, dim=512)
        >>> round(r_bar.item(), 2)
        0.46
        >>> round(estimate_kappa(r_bar, dim=512).item(), 3)
        300.0
    """
    return _in_float64(_EstimateKappa, r_bar, dim)


def as_float_tensor(values: Tensor | float | Sequence[float]) -> Tensor:
    """Convert a number to a float64 tensor, and integer values to the default float type."""
    if isinstance(values, int | float):
        return torch.as_tensor(values, dtype=torch.float64, device="cpu")
    tensor = torch.as_tensor(values)
    return tensor if tensor.is_floating_point() else tensor.to(torch.get_default_dtype())


def from_torch(values: ArrayLike | Tensor) -> ArrayLike:
    """Return a tensor's values as an array, and anything else as it is."""
    if not isinstance(values, Tensor):
        return values
    if values.dtype == torch.bfloat16:  # NumPy has no such type.
        values = values.float()
    return values.detach().cpu().numpy()


def _in_float64(function: type[torch.autograd.Function], values: Tensor | float, dim: int) -> Tensor:
    if operator.index(dim) < 2:
        raise ValueError(f"dim must be at least 2, not {dim}")
    tensor = as_float_tensor(values)
    order = dim / 2 - 1  # The order ν of the Bessel function.
    return narrowed(function.apply(widened(tensor), order), tensor)


def _blockwise(function: Callable[[Tensor, float], Tensor], values: Tensor, order: float) -> Tensor:
    """Apply an elementwise function, in blocks on a CPU. Negative values give NaN."""
    values = values.masked_fill(values < 0, math.nan)
    if not values.is_cpu or values.numel() <= _CPU_BLOCK:
        return function(values, order)
    results = [function(block, order) for block in values.flatten().split(_CPU_BLOCK)]
    return torch.cat(results).view(values.shape)


class _FunctionOfKappa(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, float], output: Tensor) -> None:
        """Save κ, which is the input."""
        kappa, order = inputs
        ctx.save_for_backward(kappa)
        ctx.order = order


class _LogNormalizer(_FunctionOfKappa):
    @staticmethod
    def forward(kappa: Tensor, order: float) -> Tensor:
        """Return log C_d(κ) = −log(I_ν(κ) / κ^ν) − (ν + 1) log 2π."""
        return _blockwise(log_scaled_bessel, kappa, order).neg_().sub_((order + 1) * math.log(2 * math.pi))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        """Multiply by the derivative, −A_d(κ)."""
        (kappa,) = ctx.saved_tensors
        return -grad * _MeanResultantLength.apply(kappa, ctx.order), None


class _MeanResultantLength(_FunctionOfKappa):
    @staticmethod
    def forward(kappa: Tensor, order: float) -> Tensor:
        """Return A_d(κ) = I_{ν+1}(κ) / I_ν(κ)."""
        return _blockwise(bessel_ratio, kappa, order).masked_fill(kappa == math.inf, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        """Multiply by the derivative of A_d(κ)."""
        (kappa,) = ctx.saved_tensors
        return grad * bessel_ratio_slope(kappa, ctx.order), None


def _invert_ratio(r_bar: Tensor, order: float) -> Tensor:
    """Solve A_d(κ) = r̄ by Newton's method."""
    dim = 2 * order + 2
    kappa = r_bar * (dim - r_bar**2) / ((1 - r_bar) * (1 + r_bar))  # Banerjee et al. (2005), Eq. 7
    for _ in range(_NEWTON_STEPS):
        step = (bessel_ratio(kappa, order) - r_bar) / bessel_ratio_slope(kappa, order)
        kappa = torch.where(1 - r_bar > _NEAR_ONE, kappa - step, kappa)
    return kappa.masked_fill(r_bar >= 1, math.inf)


class _EstimateKappa(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(r_bar: Tensor, order: float) -> Tensor:
        """Return the κ at which A_d(κ) = r̄."""
        return _blockwise(_invert_ratio, r_bar, order)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, float], output: Tensor) -> None:
        """Save κ, which is the output."""
        _, order = inputs
        ctx.save_for_backward(output)
        ctx.order = order

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        """Divide by the derivative of A_d(κ), since this is its inverse function."""
        (kappa,) = ctx.saved_tensors
        return grad / bessel_ratio_slope(kappa, ctx.order), None

"""Every private or undocumented part of torch that vmffl uses. Check this file when torch is upgraded."""

import ctypes
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Protocol, TypeVar

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

T = TypeVar("T")

BatchNorm = _BatchNorm  # The base class of every batch norm.
NormWithStatistics = _NormBase  # The base class of batch norms and instance norms.
_OPERATIONS = ("conv", "rnn", "matmul")
_REDUCED_PRECISIONS = ("tf32", "bf16")
_OMP_PAUSE_SOFT = 1  # From omp.h: the threads are released, and the settings are kept.


class BatchNormOfAnyShape(torch.nn.BatchNorm1d):
    """A batch norm that accepts feature maps as well as features."""

    def _check_input_dim(self, inputs: Tensor) -> None:
        """Accept any number of dimensions."""


def relu_gradient(grad: Tensor, inputs: Tensor) -> Tensor:
    """Return `grad` where the input is positive and zero elsewhere, in one kernel."""
    return torch.ops.aten.threshold_backward(grad, inputs, 0)


def asked_once(question: Callable[[torch.device], T]) -> Callable[[torch.device], T]:
    """Cache a function of a device. `torch.compile` takes its result for a constant."""
    cached = cache(question)

    def ask(device: torch.device) -> T:
        return cached(device)

    # The public `assume_constant_result` does the same, but takes seconds to import the compiler.
    ask._dynamo_marked_constant = True  # type: ignore[attr-defined]
    ask.cache_clear = cached.cache_clear  # type: ignore[attr-defined]
    return ask


def cpu_supports_bfloat16() -> bool:
    """Return whether the CPU has instructions for bfloat16."""
    return torch.cpu._is_avx512_bf16_supported()


class PrecisionSetting(Protocol):
    """One of torch's settings for float32 products."""

    fp32_precision: str


def _precision_setting(backend: str, operation: str) -> PrecisionSetting:
    """Return a setting by name. The public `torch.backends.mkldnn.fp32_precision` assigns the wrong one."""
    return torch.backends._FP32Precision(backend, operation)  # type: ignore[no-untyped-call]


def turn_off_reduced_precision(backend: str, undo: ExitStack) -> None:
    """Turn off one backend's TF32 and bf16 products.

    Torch has a general setting, one for each backend and one for each operation. Each inherits from the one
    before it until it is assigned, and cuDNN's initial state cannot be assigned again. So the backend's
    setting is changed first, and an operation's only if the program has assigned it.
    """
    operations = [_precision_setting(backend, operation) for operation in _OPERATIONS]
    if not any(setting.fp32_precision in _REDUCED_PRECISIONS for setting in operations):
        return
    general = _precision_setting("generic", "all")
    general_precision = general.fp32_precision
    general.fp32_precision = "none"  # The backend's setting now shows its own value, not an inherited one.
    for setting in _precision_setting(backend, "all"), *operations:
        if setting.fp32_precision != "ieee":
            undo.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
            setting.fp32_precision = "ieee"
    general.fp32_precision = general_precision


def stop_openmp_threads() -> None:
    """End the OpenMP workers that torch has started for this thread."""
    libraries = ctypes.CDLL(torch._C.__file__)  # This also finds the symbols of torch's own OpenMP library.
    if hasattr(libraries, "omp_pause_resource_all"):  # Some builds of torch have no OpenMP 5.
        libraries.omp_pause_resource_all(_OMP_PAUSE_SOFT)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Assert a condition on its device, without making the host wait for the result."""
    torch._assert_async(condition, message)


def stored_values(sparse: Tensor) -> Tensor:
    """Return the values of a sparse tensor without coalescing it, which `values()` would require."""
    return sparse._values()


def stored_indices(sparse: Tensor) -> Tensor:
    """Return the indices of a sparse tensor without coalescing it, which `indices()` would require."""
    return sparse._indices()


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source into its target, in a few kernels instead of one for each tensor."""
    torch._foreach_copy_(targets, sources)


def lerp_each(targets: list[Tensor], ends: list[Tensor], weight: float) -> None:
    """Interpolate each target towards its end by the fraction `weight`, in place and in a few kernels."""
    torch._foreach_lerp_(targets, ends, weight)


class ScalingOptimizer(torch.optim.Optimizer):
    """An optimiser that unscales gradients and skips overflowed steps itself, as torch's fused ones do."""

    # GradScaler then hands over its scale and its overflow flag, instead of waiting for the device.
    _step_supports_amp_scaling = True


def set_scaling(optimizer: torch.optim.Optimizer, scale: Tensor | None, overflowed: Tensor) -> None:
    """Tell a fused optimiser or a `ScalingOptimizer` what to divide gradients by, and whether to skip."""
    optimizer.grad_scale = scale  # type: ignore[attr-defined]
    optimizer.found_inf = overflowed  # type: ignore[attr-defined]


def fused_steps_obey_scaling(device: torch.device) -> bool:
    """Return whether a device's fused optimisers obey `set_scaling`. The SGD of MPS refuses it."""
    for kind in torch.optim.SGD, torch.optim.AdamW:
        weight = torch.ones(1, device=device)
        weight.grad = torch.ones_like(weight)
        optimizer = kind([weight], lr=1, fused=True)
        set_scaling(optimizer, scale=weight.new_ones(()), overflowed=weight.new_ones(()))
        try:
            optimizer.step()
        except RuntimeError:
            return False
        if weight.item() != 1:
            return False
    return True


def gradient_scale(optimizer: torch.optim.Optimizer) -> Tensor | None:
    """Return the scale that `set_scaling` or a GradScaler has set."""
    return getattr(optimizer, "grad_scale", None)


def overflow_flag(optimizer: torch.optim.Optimizer) -> Tensor | None:
    """Return the flag that `set_scaling` or a GradScaler has set. It is above zero after an overflow."""
    return getattr(optimizer, "found_inf", None)

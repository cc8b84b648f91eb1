"""Choosing the device and the floating-point type, and tuning the memory allocator."""

import ctypes
import platform
from typing import Literal, get_args

import torch
from torch import Tensor

from vmffl.devices import cuda
from vmffl.devices.torch_internals import asked_once, cpu_supports_bfloat16
from vmffl.errors import InputError

Precision = Literal["auto", "fp32", "bf16", "fp16"]

CPU = torch.device("cpu")
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_ASSUMED_MEMORY = 8 << 30
# The numbers of two of mallopt's parameters, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def choose_device(name: str | torch.device = "auto", local_rank: int | None = None) -> torch.device:
    """Return the device with this name. `auto` is a CUDA GPU if there is one, and otherwise the CPU.

    An accelerator always gets an index, because each thread has a current one of its own. If the name has
    none, it is `local_rank`, or else the current one.
    """
    try:
        device = torch.device(cuda.default_device_type() if name == "auto" else str(name).lower())
    except RuntimeError:
        raise InputError(
            f"device '{name}': expected auto, cpu, or an accelerator such as cuda:0 or mps"
        ) from None
    if device.type == "cpu":
        return CPU
    accelerator = torch.accelerator.current_accelerator()
    count = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    index = device.index
    if index is None and count <= 1:  # A scheduler may show each process only its own.
        index = 0
    elif index is None:
        index = torch.accelerator.current_device_index() if local_rank is None else local_rank
    if index >= count:
        raise InputError(
            f"device '{name}' is not available: PyTorch finds {count} {device.type} devices here"
        )
    return torch.device(device.type, index)


def memory_of(device: torch.device) -> tuple[int, int]:
    """Return an accelerator's free and total memory in bytes, or a modest guess if it does not tell."""
    try:
        if hasattr(torch.accelerator, "get_memory_info"):  # torch 2.9 lacks it.
            return torch.accelerator.get_memory_info(device)
        return torch.get_device_module(device).mem_get_info(device)
    except (AssertionError, AttributeError, RuntimeError, ValueError):  # Each backend has its own error.
        return _ASSUMED_MEMORY // 2, _ASSUMED_MEMORY


@asked_once
def total_memory(device: torch.device) -> int:
    """Return an accelerator's memory in bytes."""
    return memory_of(device)[1]


@asked_once
def has_float64(device: torch.device) -> bool:
    """Return whether a device has float64. Apple's GPUs and some of Intel's do not."""
    try:
        torch.ones(1, dtype=torch.float64, device=device).add_(1)
    except (TypeError, RuntimeError):
        return False
    return True


def float64_device(device: torch.device) -> torch.device:
    """Return the device itself, or the CPU if it has no float64."""
    return device if has_float64(device) else CPU


def widened(values: Tensor) -> Tensor:
    """Return the values in float64, on the CPU if their device has no such type."""
    return values.to(float64_device(values.device)).double()


def narrowed(values: Tensor, like: Tensor) -> Tensor:
    """Undo `widened`: return the values in the type and on the device of `like`."""
    return values.to(like.dtype).to(like.device)


def choose_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """Return the floating-point type for this precision.

    `auto` chooses a 16-bit type only with hardware support, because emulation is several times slower. On an
    accelerator other than CUDA, that support is unknown.
    """
    if precision not in get_args(Precision):
        raise InputError(f"precision '{precision}': expected one of {', '.join(get_args(Precision))}")
    if precision != "auto":
        return _DTYPES[precision]
    if cuda.is_cuda(device):
        return cuda.fastest_dtype(device)
    if device.type == "cpu" and cpu_supports_bfloat16():
        return torch.bfloat16
    return torch.float32


def reuse_freed_memory() -> None:
    """Make the C library's memory allocator reuse freed memory, which speeds up work on a CPU.

    By default, glibc maps new memory for each large tensor, which causes a page fault on every page. After
    this call, it keeps freed blocks for reuse instead of returning them to the operating system.

    The setting affects the whole process, so the `vmffl` commands call this function but the library never
    does. You can call it at the start of your own program. It does nothing on a system without glibc.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**30)


def release_freed_memory() -> None:
    """Give the pages of glibc's freed blocks back to the system.

    Torch keeps a small record for each input size that it sees. Those records fragment the freed memory, so
    a network whose inputs have many sizes would otherwise hold gigabytes that it cannot reuse.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def is_out_of_memory(error: Exception) -> bool:
    """Return whether torch, NumPy or onnxruntime raised this error because memory ran out."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    # Torch on a CPU or on MPS, and onnxruntime, report it only in the message.
    return any(words in str(error) for words in ("allocate memory", "out of memory"))

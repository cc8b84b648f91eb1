"""Choosing the device and the floating-point type, and tuning the memory allocator."""

import ctypes
import platform
from typing import Literal, get_args

import torch

from vmffl.devices.torch_internals import cpu_supports_bfloat16
from vmffl.errors import InputError

Precision = Literal["auto", "fp32", "bf16", "fp16"]

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_FIRST_BFLOAT16_CAPABILITY = 8  # NVIDIA's Ampere
# The numbers of two of mallopt's parameters, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """Return the device with this name. `auto` is a CUDA GPU if there is one, and otherwise the CPU."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name.lower() if isinstance(name, str) else name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(
            f"device '{name}': expected auto, cpu, cuda or cuda:N. Other devices are not supported."
        )
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device '{name}' is not available: PyTorch finds {torch.cuda.device_count()} CUDA GPUs here"
        )
    return device


def choose_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """Return the floating-point type for this precision.

    `auto` chooses a 16-bit type only with hardware support, because emulation is several times slower.
    """
    if precision not in get_args(Precision):
        raise InputError(f"precision '{precision}': expected one of {', '.join(get_args(Precision))}")
    if precision != "auto":
        return _DTYPES[precision]
    if device.type == "cuda":
        capability, _ = torch.cuda.get_device_capability(device)
        return torch.bfloat16 if capability >= _FIRST_BFLOAT16_CAPABILITY else torch.float16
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
    # Torch on a CPU and onnxruntime report it only in the message.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)

"""Tuning the C library's memory allocator for large tensors, and recognising that memory has run out."""

import ctypes
import platform

import torch

# The numbers of two of mallopt's parameters, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def reuse_freed_memory() -> None:
    """Make glibc keep freed blocks. By default it maps each large tensor afresh, and faults in every page.

    This affects the whole process, so only the commands call it, never the library.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**30)


def release_freed_memory() -> None:
    """Give the pages of glibc's freed blocks back to the system.

    Torch keeps a small record for each input size that it meets. Those records break the freed blocks up, so
    a network whose inputs have many sizes would otherwise hold gigabytes that it cannot use again.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def is_out_of_memory(error: Exception) -> bool:
    """Return whether torch, NumPy or onnxruntime raised this error for want of memory."""
    # Torch on a CPU and onnxruntime say so only in words.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)

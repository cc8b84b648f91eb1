"""Tuning the C library's memory allocator for large tensors, and recognising that memory has run out."""

import ctypes
import platform

import torch

# The numbers of two of mallopt's parameters, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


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

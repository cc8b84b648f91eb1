"""Tuning the C library's memory allocator for large tensors."""

import ctypes
import platform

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

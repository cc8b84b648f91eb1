"""Choosing the device and the arithmetic that suit this machine."""

import ctypes
import os
import platform
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from typing import Any, Literal, TypeVar, get_args

import torch
from torch import nn

from vmffl.errors import InputError

Item = TypeVar("Item")
Result = TypeVar("Result")
Precision = Literal["auto", "fp32", "bf16", "fp16"]


def choose_device(name: str | torch.device = "auto") -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name.lower() if isinstance(name, str) else name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"device '{name}': expected auto, cpu, cuda or cuda:N; no other is supported")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device '{name}': torch sees {torch.cuda.device_count()} CUDA GPUs here")
    return device


def choose_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """`auto` takes 16 bits only where the hardware has them: emulated, they are several times slower."""
    if precision not in get_args(Precision):
        raise InputError(f"precision '{precision}': expected {', '.join(get_args(Precision))}")
    if precision != "auto":
        return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return torch.bfloat16
    return torch.float32


class _FullPrecision:
    """Turns off TF32 and bf16 products. That is global, so the last thread to leave restores them."""

    def __init__(self, *settings: Any) -> None:
        self._settings, self._lock, self._users = settings, threading.Lock(), 0
        self._changed: list[tuple[Any, str]] = []

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            for setting in self._settings:
                if setting.fp32_precision in ("tf32", "bf16"):
                    self._changed.append((setting, setting.fp32_precision))
                    setting.fp32_precision = "ieee"

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            while self._changed and not self._users:
                setting, precision = self._changed.pop()
                setting.fp32_precision = "none"  # as it was, if it only followed a wider setting
                if setting.fp32_precision != precision:
                    setting.fp32_precision = precision


_backends: Any = torch.backends
FULL_PRECISION = {
    "cpu": _FullPrecision(_backends.mkldnn.conv, _backends.mkldnn.matmul),
    "cuda": _FullPrecision(_backends.cudnn.conv, _backends.cuda.matmul),
}


@contextmanager
def exact_inference(device_type: str = "cpu") -> Iterator[None]:
    """No gradients, and float32 whatever the program has chosen, so that a face scores alike everywhere."""
    with torch.no_grad(), torch.autocast(device_type, enabled=False), FULL_PRECISION[device_type]:
        yield


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Evaluation mode for a while. Each layer then gets its own mode back."""
    training = [layer for layer in module.modules() if layer.training]
    if training:
        module.eval()
    try:
        yield
    finally:
        for layer in training:
            layer.training = True


@lru_cache(4)
def _threads(process: int, count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, "vmffl")


def in_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`map` on as many lasting threads as torch uses, for work that releases the GIL."""
    count = torch.get_num_threads()
    return list((_threads(os.getpid(), count).map if min(count, len(items)) > 1 else map)(work, items))


def one_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """The same items, each made in another thread while the one before is being used."""
    with ThreadPoolExecutor(1) as reader:
        coming: Future[list[Item]] = reader.submit(list, islice(items, 1))
        while ready := coming.result():
            coming = reader.submit(list, islice(items, 1))
            yield from ready


def reuse_freed_memory() -> None:
    """Make glibc keep freed blocks. By default it maps each large tensor afresh, and faults in every page.

    This holds for the whole process, so only commands call it, never the library.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_threshold, 2**30)

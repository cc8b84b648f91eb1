"""Running a network in float32 and in evaluation mode, whatever the host program has chosen."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import nn


class _PrecisionSetting(Protocol):
    fp32_precision: str


class _FullPrecision:
    """Turns off TF32 and bf16 products. The settings are global, so the last thread out restores them."""

    def __init__(self, *settings: _PrecisionSetting) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._users = 0
        self._changed: list[tuple[_PrecisionSetting, str]] = []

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
                # A setting that only inherited its value from a wider one goes back to inheriting it.
                setting.fp32_precision = "none"
                if setting.fp32_precision != precision:
                    setting.fp32_precision = precision


_backends: Any = torch.backends  # torch's type stubs lack these settings
FULL_PRECISION = {
    "cpu": _FullPrecision(_backends.mkldnn.conv, _backends.mkldnn.matmul),
    "cuda": _FullPrecision(_backends.cudnn.conv, _backends.cuda.matmul),
}


@contextmanager
def exact_inference(device_type: str = "cpu") -> Iterator[None]:
    """Compute in float32 and without gradients, so that a face gets the same score in every program."""
    with torch.no_grad(), torch.autocast(device_type, enabled=False), FULL_PRECISION[device_type]:
        yield


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put a module in evaluation mode, and afterwards give each layer its own mode back."""
    training = [layer for layer in module.modules() if layer.training]
    if training:
        module.eval()
    try:
        yield
    finally:
        for layer in training:
            layer.training = True

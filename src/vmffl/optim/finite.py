"""Checking a tensor for infinities and NaNs."""

import torch
from torch import Tensor


def is_finite(tensor: Tensor) -> bool:
    """Return whether every number is finite. Unlike `isfinite`, this makes no copy of a large tensor."""
    if not tensor.is_floating_point() or tensor.numel() == 0:
        return True
    extremes = torch.stack([tensor.amin(), tensor.amax()])  # A sum of finite numbers could overflow.
    return bool(extremes.isfinite().all())

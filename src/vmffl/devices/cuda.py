"""What only CUDA has: its place as the default, TF32, cuDNN's autotuning, and a provider in onnxruntime."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TypeVar

import torch

from vmffl.devices.threads import SharedChange
from vmffl.devices.torch_internals import turn_off_reduced_precision

T = TypeVar("T")

ONNX_PROVIDER = "CUDAExecutionProvider"
_FIRST_BFLOAT16_CAPABILITY = 8  # NVIDIA's Ampere


def default_device_type() -> str:
    """Return what `auto` means. It chooses no other accelerator, because none has been run."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def is_cuda(device: torch.device) -> bool:
    """Return whether the rest of this module applies to a device."""
    return device.type == "cuda"


def fastest_dtype(device: torch.device) -> torch.dtype:
    """Return the 16-bit type that a GPU supports in hardware."""
    capability, _ = torch.cuda.get_device_capability(device)
    return torch.bfloat16 if capability >= _FIRST_BFLOAT16_CAPABILITY else torch.float16


def onnx_provider(device: torch.device) -> tuple[str, dict[str, int]]:
    """Return the provider that runs a graph on this GPU in full float32."""
    return ONNX_PROVIDER, {"device_id": device.index or 0, "use_tf32": 0}


def _turn_off_tf32(undo: ExitStack) -> None:
    """Torch has older and newer settings for TF32. Reading an older one raises an error if they disagree."""
    allows_cudnn = _if_readable(lambda: torch.backends.cudnn.allow_tf32)
    matmul = _if_readable(torch.get_float32_matmul_precision)
    turn_off_reduced_precision("cuda", undo)
    if allows_cudnn:
        undo.callback(setattr, torch.backends.cudnn, "allow_tf32", True)
        torch.backends.cudnn.allow_tf32 = False
    if matmul == "high":
        undo.callback(setattr, torch.backends.cuda.matmul, "allow_tf32", True)
    elif matmul == "medium":
        # Restoring this lowers the CPU's precision too, which another thread may still need in full.
        undo.callback(turn_off_reduced_precision, "mkldnn", ExitStack())
        undo.callback(torch.set_float32_matmul_precision, matmul)
    if matmul in ("high", "medium"):
        torch.backends.cuda.matmul.allow_tf32 = False


def _if_readable(read: Callable[[], T]) -> T | None:
    with suppress(RuntimeError):  # The program itself has made them disagree.
        return read()
    return None


def _turn_off_autotuning(undo: ExitStack) -> None:
    if torch.backends.cudnn.benchmark:
        undo.callback(setattr, torch.backends.cudnn, "benchmark", True)
        torch.backends.cudnn.benchmark = False


def turn_on_autotuning(undo: ExitStack) -> None:
    """Let cuDNN time its algorithms, which pays in training, where every batch has one size."""
    undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
    torch.backends.cudnn.benchmark = True


NO_TF32 = SharedChange(_turn_off_tf32)
"""Use it inside `FULL_PRECISION_ON_CPU`, because one of the older settings covers both."""
NO_AUTOTUNING = SharedChange(_turn_off_autotuning)
"""cuDNN would time its algorithms for each new size, and two processes might choose different ones."""

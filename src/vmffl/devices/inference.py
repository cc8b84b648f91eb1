"""Running a network in float32 and in evaluation mode, whatever the host program has chosen."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import nn

from vmffl.devices.threads import SharedChange, fork_safe_lock
from vmffl.devices.torch_internals import precision_setting

_OPERATIONS = ("conv", "rnn", "matmul")
_REDUCED_PRECISIONS = ("tf32", "bf16")


def _turn_off_reduced_precision(backend: str, undo: ExitStack) -> None:
    """Turn off one backend's TF32 and bf16 products.

    Torch has a general setting, one for each backend and one for each operation. Each inherits from the one
    before it until it is assigned, and cuDNN's initial state cannot be assigned again. So the backend's
    setting is changed first, and an operation's only if the program has assigned it.
    """
    operations = [precision_setting(backend, operation) for operation in _OPERATIONS]
    if not any(setting.fp32_precision in _REDUCED_PRECISIONS for setting in operations):
        return
    general = precision_setting("generic", "all")
    general_precision = general.fp32_precision
    general.fp32_precision = "none"  # The backend's setting now shows its own value, not an inherited one.
    for setting in precision_setting(backend, "all"), *operations:
        if setting.fp32_precision != "ieee":
            undo.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
            setting.fp32_precision = "ieee"
    general.fp32_precision = general_precision


FULL_PRECISION = {
    "cpu": SharedChange(partial(_turn_off_reduced_precision, "mkldnn")),
    "cuda": SharedChange(partial(_turn_off_reduced_precision, "cuda")),
}


def _turn_off_autotuning(undo: ExitStack) -> None:
    if torch.backends.cudnn.benchmark:
        undo.callback(setattr, torch.backends.cudnn, "benchmark", True)
        torch.backends.cudnn.benchmark = False


NO_AUTOTUNING = SharedChange(_turn_off_autotuning)
"""For a network whose inputs have many sizes: cuDNN would time its algorithms again for each of them."""


@contextmanager
def exact_inference(device_type: str = "cpu") -> Iterator[None]:
    """Compute in float32 and without gradients, so that a face gets the same score in every program."""
    with torch.no_grad(), torch.autocast(device_type, enabled=False), FULL_PRECISION[device_type]:
        yield


_MODE_LOCK = fork_safe_lock()
# The layers that `evaluating` has taken out of training mode, with the number of calls that use each.
_switched_layers: Counter[nn.Module] = Counter()


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put a module in evaluation mode, and afterwards restore each layer's previous mode.

    Threads may share the module or some of its layers. The last thread that uses a layer restores it.
    """
    with _MODE_LOCK:
        layers = [layer for layer in module.modules() if layer.training or layer in _switched_layers]
        if any(layer.training for layer in layers):
            module.eval()
        _switched_layers.update(layers)
    try:
        yield
    finally:
        with _MODE_LOCK:
            for layer in layers:
                _release(layer)


def _release(layer: nn.Module) -> None:
    _switched_layers[layer] -= 1
    if _switched_layers[layer] == 0:
        del _switched_layers[layer]
        layer.training = True

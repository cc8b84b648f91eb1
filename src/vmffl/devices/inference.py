"""Running a network in float32 and in evaluation mode, whatever the host program has chosen."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import nn

from vmffl.devices import cuda
from vmffl.devices.hardware import CPU
from vmffl.devices.threads import SharedChange, fork_safe_lock
from vmffl.devices.torch_internals import turn_off_reduced_precision

FULL_PRECISION_ON_CPU = SharedChange(partial(turn_off_reduced_precision, "mkldnn"))


@contextmanager
def exact_inference(device: torch.device = CPU) -> Iterator[None]:
    """Compute in float32 and without gradients, so that a face gets the same score in every program."""
    no_tf32 = cuda.NO_TF32 if cuda.is_cuda(device) else nullcontext()
    with torch.no_grad(), torch.autocast(device.type, enabled=False), FULL_PRECISION_ON_CPU, no_tf32:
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

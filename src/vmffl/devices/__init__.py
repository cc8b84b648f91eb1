"""How work runs on this machine: the device, the precision, the threads and the memory allocator."""

from vmffl.devices.allocator import reuse_freed_memory
from vmffl.devices.choice import Precision, choose_device, choose_dtype
from vmffl.devices.forks import Restartable, fork_safe_lock
from vmffl.devices.inference import FULL_PRECISION, evaluating, exact_inference
from vmffl.devices.threads import in_threads, one_ahead

__all__ = [
    "FULL_PRECISION",
    "Precision",
    "Restartable",
    "choose_device",
    "choose_dtype",
    "evaluating",
    "exact_inference",
    "fork_safe_lock",
    "in_threads",
    "one_ahead",
    "reuse_freed_memory",
]

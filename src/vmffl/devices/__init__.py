"""How work runs on this machine: the device, the precision, the threads and the processes."""

from vmffl.devices.hardware import reuse_freed_memory

__all__ = ["reuse_freed_memory"]

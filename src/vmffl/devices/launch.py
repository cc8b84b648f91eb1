"""This process's rank among those that a launcher started, from `torchrun`'s environment variables."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist

from vmffl.devices.choice import choose_device
from vmffl.errors import ProcessLost

# Gloo has no exception class of its own for a lost connection.
_LOST_CONNECTION = re.compile("Connection (closed|reset) by peer|Broken pipe")


class Place(NamedTuple):
    """A process's rank, and the number of processes. A single process has rank 0 and size 1."""

    rank: int
    size: int

    @classmethod
    def from_environment(cls) -> "Place":
        """Read the variables that `torchrun` sets."""
        return cls(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))


def local_device(name: str) -> torch.device:
    """Return the device with this name. A GPU without an index is the one for this process's local rank."""
    device = choose_device(name)
    if device.type != "cuda" or device.index is not None:
        return device
    # A scheduler may show each process only its own GPU.
    index = os.environ.get("LOCAL_RANK", 0) if torch.cuda.device_count() > 1 else 0
    return choose_device(f"cuda:{index}")


def cores_for_each_process() -> int:
    """Return this process's share of the cores that its job has on this machine."""
    cores = int(os.environ.get("SLURM_CPUS_ON_NODE") or os.cpu_count() or 1)
    share = max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)
    if hasattr(os, "sched_getaffinity"):  # A scheduler may have bound this process to fewer cores.
        return min(share, len(os.sched_getaffinity(0)))
    return share


@contextmanager
def reporting_lost_processes(advice: str) -> Iterator[None]:
    """Turn a lost connection into `ProcessLost`, whose message ends with the advice."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, dist.DistNetworkError) or _LOST_CONNECTION.search(str(error)):
            raise ProcessLost(
                f"another process of this job has ended or cannot be reached; {advice}"
            ) from error
        raise

"""This process's place in a distributed run that `torchrun` started. A single process has world size 1."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from vmffl.devices.inference import FULL_PRECISION
from vmffl.devices.processes import Place, local_device, reporting_lost_processes
from vmffl.losses.sharded import share

_TIMEOUT = timedelta(hours=2)  # The others wait this long while the first process validates.


@dataclass
class World:
    """This process's rank and device, and the number of processes that train together."""

    rank: int
    size: int
    device: torch.device
    # The group for values in main memory, if the default group is only for GPUs.
    _host_group: dist.ProcessGroup | None = field(default=None, repr=False, compare=False)

    @classmethod
    def from_environment(cls, device_name: str) -> "World":
        """Read the variables that `torchrun` sets. A GPU without an index is that of the local rank."""
        rank, size = Place.from_environment()
        return cls(rank, size, local_device(device_name))

    @property
    def is_first(self) -> bool:
        """Whether this is the process that logs and writes files."""
        return self.rank == 0

    @contextmanager
    def configured(self) -> Iterator[None]:
        """Apply the process-wide settings that training needs, and restore the caller's afterwards."""
        log = logging.getLogger("vmffl")
        with ExitStack() as stack:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.autocast(self.device.type, enabled=False))
            if not self.is_first:
                stack.callback(log.setLevel, log.level)
                log.setLevel(logging.ERROR)
            if self.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self.device))
                stack.enter_context(_cudnn_autotuning())
            else:  # A GPU keeps its TF32, without which float32 training is several times slower.
                stack.enter_context(FULL_PRECISION["cpu"])
            yield

    @contextmanager
    def joined(self) -> Iterator[None]:
        """Join the process group, unless this process is alone or the caller has joined one already."""
        starts_group = self.size > 1 and not dist.is_initialized()
        if starts_group:
            backend = "nccl" if self.device.type == "cuda" else "gloo"
            dist.init_process_group(backend, timeout=_TIMEOUT)
        if self._is_distributed and "gloo" not in dist.get_backend_config():
            self._host_group = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=_TIMEOUT))
        with reporting_lost_processes("continue with --resume"):
            yield
            # The rest is skipped after an error, when it could wait for ever on a dead process.
            if starts_group:
                self.wait_for_all()
                dist.destroy_process_group()
            elif self._host_group is not None:
                dist.destroy_process_group(self._host_group)

    @property
    def _is_distributed(self) -> bool:
        return dist.is_initialized() and dist.get_world_size() == self.size

    def wait_for_all(self) -> None:
        """Return once every process has called this. `any` is a collective call, so it acts as a barrier."""
        self.any(False)

    def replicate(self, module: nn.Module, find_unused: bool) -> nn.Module:
        """Wrap the module in DDP, if there is a process group and the module has something to train."""
        if not self._is_distributed or not any(parameter.requires_grad for parameter in module.parameters()):
            return module
        # Without broadcast buffers, a forward pass on one process alone waits for no other.
        # Newer versions of torch warn about `broadcast_buffers`, but its successor is not in torch 2.9.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            return DistributedDataParallel(
                module, broadcast_buffers=False, find_unused_parameters=find_unused
            )

    def sum(self, tensor: Tensor) -> Tensor:
        """Return the sum of every process's tensor."""
        if self._is_distributed:
            tensor = tensor.clone()
            dist.all_reduce(tensor)
        return tensor

    def any(self, flag: bool) -> bool:
        """Return whether any process's flag is set. This does not wait for a GPU."""
        if not self._is_distributed:
            return flag
        count = torch.tensor(int(flag), device="cpu")
        dist.all_reduce(count, group=self._host_group)
        return count.item() > 0

    def concatenate_on_first(self, rows: Tensor, total: int) -> Tensor:
        """Return all `total` rows of every process, in order, in the first one's main memory.

        Each other process gets its own rows back.
        """
        rows = rows.detach()
        if not self.is_first:
            dist.send(rows.contiguous(), dst=0)
            return rows
        whole = rows.new_empty(total, *rows.shape[1:], device="cpu")
        whole[: len(rows)] = rows
        for rank in range(1, self.size):
            destination = whole[share(total, rank, self.size)]
            received = torch.empty_like(destination, device=self.device)
            dist.recv(received, src=rank)
            destination.copy_(received)
        return whole


@contextmanager
def _cudnn_autotuning() -> Iterator[None]:
    was_on = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = was_on

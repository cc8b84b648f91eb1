"""This process's place among those that `torchrun` started. Alone, it is a world of one."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from vmffl.devices import FULL_PRECISION, choose_device
from vmffl.losses.sharded import share

_PATIENCE = timedelta(hours=2)  # the others wait this long while the first process validates


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device

    @classmethod
    def from_environment(cls, device_name: str) -> "World":
        device = choose_device(device_name)
        if device.type == "cuda":
            index = os.environ.get("LOCAL_RANK", 0) if device.index is None else device.index
            device = choose_device(f"cuda:{index}")
        return cls(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)), device)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @contextmanager
    def configured(self) -> Iterator[None]:
        """The process-wide settings that training wants, for as long as it lasts."""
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
                stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
                torch.backends.cudnn.benchmark = True
            else:  # a GPU keeps its TF32, without which float32 training is several times slower
                stack.enter_context(FULL_PRECISION["cpu"])
            yield

    @contextmanager
    def joined(self) -> Iterator[None]:
        starts_group = self.size > 1 and not dist.is_initialized()
        if starts_group:
            dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo", timeout=_PATIENCE)
        yield
        if starts_group:  # not after an error, when it could wait for ever on a dead process
            self.any(False)
            dist.destroy_process_group()

    @property
    def _is_group(self) -> bool:
        return dist.is_initialized() and dist.get_world_size() == self.size

    def replicate(self, module: nn.Module, find_unused: bool) -> nn.Module:
        if not self._is_group or not any(parameter.requires_grad for parameter in module.parameters()):
            return module
        # Without broadcast buffers, a forward pass on one process alone waits for no other.
        with warnings.catch_warnings(
            action="ignore", category=FutureWarning
        ):  # its successor is not in torch 2.9
            return DistributedDataParallel(
                module, broadcast_buffers=False, find_unused_parameters=find_unused
            )

    def sum(self, tensor: Tensor) -> Tensor:
        if self._is_group:
            tensor = tensor.clone()
            dist.all_reduce(tensor)
        return tensor

    def any(self, flag: bool) -> bool:
        """This waits for the device, so it is not for every step."""
        return bool(self.sum(torch.tensor(int(flag), device=self.device))) if self._is_group else flag

    def concatenate_on_first(self, rows: Tensor, total: int) -> Tensor:
        """Every process's rows, in order, in the first one's main memory."""
        rows = rows.detach()
        if not self.is_first:
            dist.send(rows.contiguous(), 0)
            return rows
        whole = rows.new_empty(total, *rows.shape[1:], device="cpu")
        whole[: len(rows)] = rows
        for rank in range(1, self.size):
            theirs = whole[share(total, rank, self.size)]
            dist.recv(arriving := torch.empty_like(theirs, device=self.device), rank)
            theirs.copy_(arriving)
        return whole

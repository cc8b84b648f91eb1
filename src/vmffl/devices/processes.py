"""The processes of one job: sharing work and values among them, and stopping them together."""

import os
import re
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import cycle, islice
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from vmffl.devices.hardware import choose_device
from vmffl.errors import InputError, ProcessLost, RunStopped

Block = TypeVar("Block")
Item = TypeVar("Item")
Output = TypeVar("Output")

# The first process reports these errors of the others as it would its own.
_REPORTED_ERRORS = (InputError, OSError, RunStopped)
# Gloo has no exception class of its own for a lost connection.
_LOST_CONNECTION = re.compile("Connection (closed|reset) by peer|Broken pipe")


@dataclass(eq=False)
class Team:
    """The processes of one job. By default it is this process alone.

    In training, every process takes the same steps, and they exchange values with `sum` and `any`. In other
    jobs, the first process does the job and gives blocks of work to `map`, and the others only `serve`.
    """

    rank: int = 0
    size: int = 1
    # The group for values in main memory, if the default group is only for GPUs.
    _host_group: dist.ProcessGroup | None = field(default=None, init=False, repr=False)

    @classmethod
    def from_environment(cls) -> "Team":
        """Read the variables that `torchrun` sets."""
        return cls(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))

    @property
    def is_first(self) -> bool:
        """Whether this is the process that writes and prints."""
        return self.rank == 0

    @property
    def is_connected(self) -> bool:
        """Whether torch's process group exists, and consists of these processes."""
        return dist.is_initialized() and dist.get_world_size() == self.size

    def device(self, name: str) -> str:
        """Return the name of this process's device. In a team, each process takes its own GPU."""
        return name if self.size == 1 else str(local_device(name))

    @contextmanager
    def joined(
        self, backend: str, timeout: timedelta, advice: str, store: dist.Store | None = None
    ) -> Iterator[None]:
        """Connect the processes, unless this one is alone or the program has connected them already.

        They wait for each other for at most `timeout`. A lost connection raises `ProcessLost`, whose message
        ends with the `advice`. Without a `store`, the processes find each other by `torchrun`'s variables.
        """
        starts_group = self.size > 1 and not dist.is_initialized()
        try:
            if starts_group:
                dist.init_process_group(
                    backend, store=store, rank=self.rank, world_size=self.size, timeout=timeout
                )
            if self.is_connected and "gloo" not in dist.get_backend_config():
                self._host_group = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timeout))
            yield
            # The rest is skipped after an error, when it could wait for ever on a dead process.
            if starts_group:
                self.wait_for_all()
                dist.destroy_process_group()
            elif self._host_group is not None:
                dist.destroy_process_group(self._host_group)
            self._host_group = None
        except RuntimeError as error:
            is_lost = isinstance(error, dist.DistNetworkError) or _LOST_CONNECTION.search(str(error))
            if is_lost and "EADDRINUSE" not in str(error):  # A port that is taken is no lost process.
                raise ProcessLost(
                    f"another process of this job has ended or cannot be reached; {advice}"
                ) from error
            raise

    def sum(self, tensor: Tensor) -> Tensor:
        """Return the sum of every process's tensor."""
        if self.is_connected:
            tensor = tensor.clone()
            dist.all_reduce(tensor)
        return tensor

    def any(self, flag: bool) -> bool:
        """Return whether any process's flag is set. This does not wait for a GPU."""
        if not self.is_connected:
            return flag
        count = torch.tensor(int(flag), device="cpu")
        dist.all_reduce(count, group=self._host_group)
        return count.item() > 0

    def wait_for_all(self) -> None:
        """Return once every process has called this."""
        self.any(False)

    def map(self, work: Callable[[Block], Output], blocks: Iterable[Block]) -> Iterator[Output]:
        """Yield `work(block)` for each block, in order. The processes take the blocks in turn.

        Each process has one block at a time, so memory does not grow with the number of blocks.
        """
        pending: deque[tuple[int, Block | None]] = deque()

        def oldest_result() -> Output:
            rank, block = pending.popleft()
            result = _receive(rank) if block is None else work(block)
            if isinstance(result, _REPORTED_ERRORS):
                raise result
            return result

        for rank, block in zip(cycle(range(self.size)), blocks):
            finished = [oldest_result()] if len(pending) == self.size else []
            if rank != self.rank:
                _send(block, rank)
            pending.append((rank, block if rank == self.rank else None))
            yield from finished
        while pending:
            yield oldest_result()

    def serve(self, work: Callable[[Block], object]) -> None:
        """Process the blocks that the first process sends, until it calls `dismiss`."""
        while (block := _receive(rank=0)) is not None:
            try:
                result = work(block)
            except _REPORTED_ERRORS as error:
                result = error
            _send(result, rank=0)

    def dismiss(self) -> None:
        """Tell the other processes that no more blocks will come."""
        for rank in range(1, self.size):
            _send(None, rank)


ALONE = Team()


def _send(value: object, rank: int) -> None:
    dist.send_object_list([value], dst=rank)


def _receive(rank: int) -> Any:
    received = [None]
    dist.recv_object_list(received, src=rank)
    return received[0]


def in_blocks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Yield lists of `size` items. The last may be shorter."""
    items = iter(items)
    while block := list(islice(items, size)):
        yield block


def share(total: int, rank: int, ranks: int) -> slice:
    """Return one rank's part of `total` items. The parts differ in size by at most one."""
    return slice(total * rank // ranks, total * (rank + 1) // ranks)


def local_device(name: str) -> torch.device:
    """Return the device with this name. Without an index, it is that of this process's local rank, if any."""
    return choose_device(name, int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else None)


def backend_for(device: torch.device) -> str:
    """Return torch's backend for exchanging a device's tensors, such as NCCL for CUDA."""
    return dist.Backend.default_device_backend_map.get(device.type, "gloo")


def cores_for_each_process() -> int:
    """Return this process's share of the cores that its job has on this machine."""
    # A scheduler or a container may have bound this process to fewer cores than the machine has.
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = int(os.environ.get("SLURM_CPUS_ON_NODE") or allowed)
    return min(max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1), allowed)


class Interrupted(BaseException):
    """A signal interrupted some work. Like KeyboardInterrupt, it passes through `except Exception`."""


@contextmanager
def handling(signals: Iterable[signal.Signals], handler: Callable[[int], None]) -> Iterator[None]:
    """Call `handler` with the number of each of these signals. Outside the main thread, this does nothing."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in signals:
                previous = signal.signal(number, lambda number, frame: handler(number))
                stack.callback(signal.signal, number, previous)
        yield


class StopRequests:
    """Records Ctrl-C and SIGTERM, so that all processes can stop at the same step.

    A second Ctrl-C ends a single-process run at once. Any other repeated signal changes nothing, because a
    scheduler and a launcher may each send their own.
    """

    def __init__(self, team: Team) -> None:
        self._team = team
        self._is_requested = False
        self._interrupts = False

    def listening(self) -> AbstractContextManager[None]:
        """Return a context in which SIGINT and SIGTERM request a stop instead of ending the process."""
        return handling([signal.SIGINT, signal.SIGTERM], self._note)

    def is_agreed(self) -> bool:
        """Return whether any process has been asked to stop. Every process must call this."""
        return self._team.any(self._is_requested)

    def unless_requested(self, work: Callable[[], object]) -> None:
        """Do the work, and abandon it as soon as there is a request. It must involve no other process."""
        with suppress(Interrupted):
            try:
                self._interrupts = True
                if not self._is_requested:
                    work()
            finally:
                self._interrupts = False

    def _note(self, number: int) -> None:
        if self._is_requested and number == signal.SIGINT and self._team.size == 1:
            raise KeyboardInterrupt
        self._is_requested = True
        if self._interrupts:
            self._interrupts = False
            raise Interrupted

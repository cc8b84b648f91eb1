"""The processes that `torchrun` or Slurm started: finding each other, and sharing work."""

import hashlib
import logging
import os
import re
import signal
import threading
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from itertools import cycle, islice
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from vmffl.devices.hardware import choose_device
from vmffl.errors import InputError, ProcessLost, RunStopped

logger = logging.getLogger(__name__)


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


_PORTS = range(20_000, 30_000)  # Below those that Linux gives to outgoing connections.


def torchrun_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables for one of several tasks that `srun` started, or none for any other process."""
    # A batch script has SLURM_NTASKS too, but only the tasks of a step have this variable.
    tasks = environment.get("SLURM_STEP_NUM_TASKS", "1")
    is_interactive = "SLURM_PTY_PORT" in environment  # Only the first task of `srun --pty` gets the commands.
    if tasks == "1" or is_interactive:
        return {}
    # Steps that share a machine need different ports.
    step = f"{environment['SLURM_JOB_ID']}.{environment['SLURM_STEP_ID']}"
    port = _PORTS[zlib.crc32(step.encode()) % len(_PORTS)]
    # A node's name need not be a host name, so it is used only when there are several nodes.
    has_one_node = environment.get("SLURM_STEP_NUM_NODES") == "1"
    host = "127.0.0.1" if has_one_node else first_host(environment["SLURM_STEP_NODELIST"])
    tasks_per_node = environment.get("SLURM_STEP_TASKS_PER_NODE", tasks)  # Such as `8(x2),4`.
    return {
        "RANK": environment["SLURM_PROCID"],
        "WORLD_SIZE": tasks,
        "LOCAL_RANK": environment["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": re.split(r"\D", tasks_per_node)[0],
        "MASTER_ADDR": environment.get("MASTER_ADDR") or host,
        "MASTER_PORT": environment.get("MASTER_PORT") or str(port),
    }


def first_host(hosts: str) -> str:
    """Return the first name in a Slurm host list, such as gpu07 for `gpu[07-09,12],cpu1`."""
    first_of_each_range = re.sub(r"\[(\w+)[^\]]*\]", r"\1", hosts)
    return first_of_each_range.partition(",")[0]


_SWITCH = "VMFFL_DISTRIBUTED"
_OFF = ("0", "off", "false", "no")
_PATIENCE = timedelta(minutes=2)  # Processes that import from a busy network disk start at different times.
_ALONE = {"RANK": "0", "WORLD_SIZE": "1"}


@contextmanager
def meeting(command: str, trusts_torchrun: bool = False) -> Iterator[dist.Store | None]:
    """Within this context, `torchrun`'s variables describe the processes that run the same `command`.

    It yields their rendezvous store, or None if this process runs independently. With `trusts_torchrun`, the
    processes of `torchrun` work together whatever their commands are, and there is no rendezvous here.
    """
    from_slurm = {} if "RANK" in os.environ else torchrun_variables(os.environ)
    is_under_torchrun = "RANK" in os.environ and Place.from_environment().size > 1
    is_off = os.environ.get(_SWITCH, "").lower() in _OFF
    is_trusted = is_under_torchrun and trusts_torchrun and not is_off
    if is_trusted or not (is_under_torchrun or from_slurm):
        yield None
        return
    with _environment(from_slurm):
        store = None if is_off else _meet(command)
    with _environment(_ALONE if store is None else from_slurm):
        if store is not None and from_slurm and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(cores_for_each_process())
        yield store


def _meet(command: str) -> dist.Store | None:
    """Return the processes' store if all of them run this command, and otherwise None."""
    try:
        shared, rank, size = next(dist.rendezvous("env://", timeout=_PATIENCE))
        # The store of `torchrun` outlives a command and a restart, so each gets keys of its own.
        attempt = f"vmffl/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        number = shared.add(f"{attempt}/commands of {rank}", 1)
        store = dist.PrefixStore(f"{attempt}/{number}", shared)
        store.set(f"command of {rank}", hashlib.sha256(os.fsencode(command)).hexdigest())
        commands = set(store.multi_get([f"command of {other}" for other in range(size)]))
        # The store may live in the first process, so that one stays until all have read the commands.
        store.set(f"read by {rank}", "")
        if rank == 0:
            store.wait([f"read by {other}" for other in range(size)])
    except (dist.DistError, ValueError) as error:  # A ValueError names a variable that is missing.
        cause = str(error).partition("\n")[0]
        logger.warning(
            "this process runs independently, because it could not connect to the other processes of its job "
            f"({cause}). For a distributed run, try another MASTER_ADDR or MASTER_PORT. To run independently "
            f"without waiting, set {_SWITCH}=0."
        )
        return None
    if len(commands) == 1:
        return store
    if rank == 0:
        logger.info(f"The {size} processes were given different commands, so each runs independently")
    return None


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    with ExitStack() as stack:
        for name, value in variables.items():
            if name in os.environ:
                stack.callback(os.environ.__setitem__, name, os.environ[name])
            else:
                stack.callback(os.environ.pop, name)
            os.environ[name] = value
        yield


Block = TypeVar("Block")
Item = TypeVar("Item")
Output = TypeVar("Output")

_TIMEOUT = timedelta(days=1)  # The others wait this long while the first process lists, merges or measures.
# The first process reports these errors of the others as it would its own.
_REPORTED_ERRORS = (InputError, OSError, RunStopped)


@dataclass(frozen=True)
class Team:
    """The processes of one command. By default it is this process alone.

    The first process runs the command, and gives blocks of work to `map`. The others only `serve`.
    """

    rank: int = 0
    size: int = 1

    @classmethod
    @contextmanager
    def joined(cls, store: dist.Store | None) -> Iterator["Team"]:
        """Yield the team of the processes that share this store. Without a store, its size is 1."""
        if store is None:
            yield cls()
            return
        team = cls(*Place.from_environment())
        # Blocks and results are in main memory, so gloo works for GPU jobs too.
        dist.init_process_group("gloo", store=store, rank=team.rank, world_size=team.size, timeout=_TIMEOUT)
        yield team
        # After an error the others learn of it from their lost connections.
        if team.is_first:
            for rank in range(1, team.size):
                _send(None, rank)
        dist.barrier()
        dist.destroy_process_group()

    @property
    def is_first(self) -> bool:
        """Whether this is the process that writes and prints."""
        return self.rank == 0

    def device(self, name: str) -> str:
        """Return the name of this process's device. In a team, each process takes its own GPU."""
        return name if self.size == 1 else str(local_device(name))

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
        """Process the blocks that the first process sends, until its command has ended."""
        while (block := _receive(rank=0)) is not None:
            try:
                result = work(block)
            except _REPORTED_ERRORS as error:
                result = error
            _send(result, rank=0)


ALONE = Team()


def in_blocks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Yield lists of `size` items. The last may be shorter."""
    items = iter(items)
    while block := list(islice(items, size)):
        yield block


def _send(value: object, rank: int) -> None:
    dist.send_object_list([value], dst=rank)


def _receive(rank: int) -> Any:
    received = [None]
    dist.recv_object_list(received, src=rank)
    return received[0]

"""Dividing a command's images among the processes that a launcher started."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from itertools import cycle, islice
from typing import Any, TypeVar

import torch.distributed as dist

from vmffl.devices.launch import Place, local_device
from vmffl.errors import InputError, RunStopped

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

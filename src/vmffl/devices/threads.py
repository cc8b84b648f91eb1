"""Doing work that releases the GIL in other threads."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import islice
from typing import TypeVar

import torch

Item = TypeVar("Item")
Output = TypeVar("Output")


@lru_cache(4)
def _pool(process: int, size: int) -> ThreadPoolExecutor:
    """Threads do not survive a fork, so each process has a pool of its own."""
    return ThreadPoolExecutor(size, "vmffl")


def in_threads(work: Callable[[Item], Output], items: Sequence[Item]) -> list[Output]:
    """Apply `work` to each item, on as many threads as torch uses."""
    threads = torch.get_num_threads()
    if threads == 1 or len(items) <= 1:
        return [work(item) for item in items]
    return list(_pool(os.getpid(), threads).map(work, items))


def one_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """Yield the same items, making each in another thread while the one before it is in use."""

    def next_if_any() -> list[Item]:
        return list(islice(items, 1))

    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next_if_any)
        while ready := coming.result():
            coming = reader.submit(next_if_any)
            yield ready[0]

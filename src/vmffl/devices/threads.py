"""Threads: sharing out work, changing global settings, and surviving a fork.

A forked child has none of its parent's other threads, and would wait for them for ever. A pool that was
stopped starts again when it is next needed, in the parent and in the child alike.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ContextDecorator, ExitStack
from functools import lru_cache
from itertools import islice
from typing import Generic, TypeVar
from weakref import WeakSet

import torch

from vmffl.devices.torch_internals import stop_openmp_threads

Engine = TypeVar("Engine")
Item = TypeVar("Item")
Output = TypeVar("Output")

_CAN_FORK = hasattr(os, "register_at_fork")  # Windows cannot.


def fork_safe_lock() -> threading.RLock:
    """Return a lock that a fork waits for. It lasts as long as the process."""
    lock = threading.RLock()  # The thread that holds it may be the one that forks.
    if _CAN_FORK:
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


def before_every_fork(action: Callable[[], None]) -> None:
    """Call `action` in the parent whenever this process forks."""
    if _CAN_FORK:
        os.register_at_fork(before=action)


class Restartable(Generic[Engine]):
    """Holds an engine with a thread pool of its own, such as an onnxruntime session.

    `start` makes the engine for a number of threads. It is called when an engine is first needed, and again
    after a fork or in a pickled copy.
    """

    def __init__(self, start: Callable[[int], Engine]) -> None:
        self._start = start
        self._by_thread_count: dict[int, Engine] = {}
        with _RESTARTABLES_LOCK:
            _restartables.add(self)

    def __reduce__(self) -> tuple[type, tuple[Callable[[int], Engine]]]:
        return Restartable, (self._start,)

    def get(self) -> Engine:
        """Return an engine with as many threads as torch uses. The caller must not keep it."""
        threads = torch.get_num_threads()
        engine = self._by_thread_count.get(threads)
        if engine is None:
            engine = self._start(threads)
            self._by_thread_count[threads] = engine
        return engine

    def stop(self) -> None:
        """Release the engine, which ends its threads."""
        self._by_thread_count.clear()


_restartables: WeakSet[Restartable] = WeakSet()
_RESTARTABLES_LOCK = fork_safe_lock()


def _stop_thread_pools() -> None:
    """Stop the worker threads of torch and of every `Restartable`. Thread counts stay as they are."""
    with _RESTARTABLES_LOCK:
        for restartable in _restartables:
            restartable.stop()
    stop_openmp_threads()


before_every_fork(_stop_thread_pools)


_CHANGES_LOCK = fork_safe_lock()


class SharedChange(ContextDecorator):
    """A context or decorator that changes global settings. The last thread to exit restores them.

    `change` is called on every entry. It changes whatever is not yet as wanted, and adds the calls that undo
    this to the stack that it is given.
    """

    def __init__(self, change: Callable[[ExitStack], None]) -> None:
        self._change = change
        self._undo = ExitStack()
        self._users = 0

    def __enter__(self) -> None:
        with _CHANGES_LOCK:
            self._change(self._undo)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with _CHANGES_LOCK:
            self._users -= 1
            if self._users == 0:
                self._undo.close()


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

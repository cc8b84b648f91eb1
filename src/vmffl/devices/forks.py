"""Making a fork safe: the child inherits no held lock and no running thread pool.

A child has none of its parent's other threads, and would wait for them for ever. A pool that was stopped
starts again when it is next needed, in the parent and in the child alike.
"""

import os
import threading
from collections.abc import Callable
from typing import Generic, TypeVar
from weakref import WeakSet

import torch

from vmffl.devices.torch_internals import stop_openmp_threads

Engine = TypeVar("Engine")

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

    `start` makes the engine. It is called at once, and after a fork or a change of torch's thread count.
    """

    def __init__(self, start: Callable[[], Engine]) -> None:
        self._start = start
        self._by_thread_count: dict[int, Engine] = {}
        self.get()
        with _RESTARTABLES_LOCK:
            _restartables.add(self)

    def get(self) -> Engine:
        """Return the engine. The caller must not keep it."""
        threads = torch.get_num_threads()
        engine = self._by_thread_count.get(threads)
        if engine is None:
            engine = self._start()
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

"""Keeping data-loading workers alive when a whole job is signalled, so that the trainer can save first."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import cv2

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_KNOWS_SENDERS = hasattr(signal, "sigwaitinfo")  # Linux does; macOS and Windows do not.


@contextmanager
def starting_workers() -> Iterator[None]:
    """Block the stop signals in this thread. A new worker inherits that, so it is safe from its start."""
    if not _KNOWS_SENDERS:
        yield
        return
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def start_worker(_: int) -> None:
    """Prepare a worker process. This is a DataLoader's `worker_init_fn`."""
    cv2.setNumThreads(0)
    if hasattr(os, "setpgrp"):
        os.setpgrp()  # A terminal sends Ctrl-C to its whole process group.
    if _KNOWS_SENDERS:
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        threading.Thread(target=_obey_only_the_trainer, daemon=True).start()


def _obey_only_the_trainer() -> None:
    """The DataLoader ends a worker with SIGTERM, so that signal cannot simply be ignored."""
    trainer = multiprocessing.parent_process()
    assert trainer is not None
    while signal.sigwaitinfo(_STOP_SIGNALS).si_pid != trainer.pid:
        pass
    os._exit(0)

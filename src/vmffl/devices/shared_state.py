"""Changing process-wide settings safely while other threads do the same."""

from collections.abc import Callable
from contextlib import ContextDecorator, ExitStack

from vmffl.devices.forks import fork_safe_lock

_LOCK = fork_safe_lock()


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
        with _LOCK:
            self._change(self._undo)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with _LOCK:
            self._users -= 1
            if self._users == 0:
                self._undo.close()

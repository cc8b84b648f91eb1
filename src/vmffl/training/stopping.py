"""Letting a run save a checkpoint when it is told to stop."""

import signal
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

from vmffl.devices.processes import Interrupted, handling
from vmffl.training.world import World


class StopRequests:
    """Records Ctrl-C and SIGTERM, so that all processes can stop at the same step.

    A second Ctrl-C ends a single-process run at once. Any other repeated signal changes nothing, because a
    scheduler and a launcher may each send their own.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._is_requested = False
        self._interrupts = False

    def listening(self) -> AbstractContextManager[None]:
        """Return a context in which SIGINT and SIGTERM request a stop instead of ending the process."""
        return handling([signal.SIGINT, signal.SIGTERM], self._note)

    def is_agreed(self) -> bool:
        """Return whether any process has been asked to stop. Every process must call this."""
        return self._world.any(self._is_requested)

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
        if self._is_requested and number == signal.SIGINT and self._world.size == 1:
            raise KeyboardInterrupt
        self._is_requested = True
        if self._interrupts:
            self._interrupts = False
            raise Interrupted

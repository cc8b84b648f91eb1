"""Letting a run save a checkpoint when it is told to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_Handler = Callable[[int, FrameType | None], object] | int | None


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Yield an event that the first Ctrl-C or SIGTERM sets. A second signal acts as usual."""
    requested = threading.Event()
    previous_handlers: dict[int, _Handler] = {}

    def request_stop(number: int, frame: FrameType | None) -> None:
        requested.set()
        signal.signal(number, previous_handlers[number])

    if threading.current_thread() is threading.main_thread():  # No other thread may set a handler.
        for stop_signal in signal.SIGINT, signal.SIGTERM:
            previous_handlers[stop_signal] = signal.signal(stop_signal, request_stop)
    try:
        yield requested
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)

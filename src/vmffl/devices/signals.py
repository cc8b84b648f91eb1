"""Installing temporary signal handlers."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager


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

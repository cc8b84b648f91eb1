"""Running a long command under `torchrun`, `srun` or a scheduler that may stop it."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import TYPE_CHECKING

from vmffl.errors import ProcessLost, RunStopped

if TYPE_CHECKING:
    from vmffl.devices.processes import Team

_RUN_AGAIN = "run the same command again to resume"


@contextmanager
def as_team() -> Iterator["Team"]:
    """Yield the processes that divide this command's images among them."""
    from vmffl.devices.processes import Team, meeting, reporting_lost_processes

    with (
        meeting(_command()) as store,
        _stopping_politely(_RUN_AGAIN),
        reporting_lost_processes(_RUN_AGAIN),
        Team.joined(store) as team,
        Path(os.devnull).open("w") as nowhere,
        # The first process shows the progress and the warnings for all.
        redirect_stderr(sys.stderr if team.is_first else nowhere),
    ):
        yield team


@contextmanager
def as_training_process() -> Iterator[bool]:
    """Let `train` see the processes that share this command, and yield whether this is the first of them."""
    from vmffl.devices.processes import Place, meeting

    # The machines of one `torchrun` job may have their data at different paths.
    with meeting(_command(), trusts_torchrun=True), _stopping_politely("continue with --resume"):
        yield Place.from_environment().rank == 0


def _command() -> str:
    return repr([Path.cwd(), *sys.argv[1:]])


@contextmanager
def _stopping_politely(advice: str) -> Iterator[None]:
    """Let the first process clean up after a signal and say how to resume, and keep the others quiet."""
    from vmffl.devices.processes import Interrupted, Place, handling

    rank, size = Place.from_environment()
    signals = [signal.SIGTERM] if size == 1 else [signal.SIGTERM, signal.SIGINT]

    def ignore_repeats() -> None:
        """A launcher passes on a scheduler's signal, and sends its own when another process ends."""
        for number in signals:
            signal.signal(number, signal.SIG_IGN)

    def interrupt(number: int) -> None:
        ignore_repeats()
        raise Interrupted(signal.Signals(number).name)

    try:
        with handling(signals if rank == 0 else [], interrupt):
            yield
    except (Interrupted, RunStopped) as error:
        if size > 1:
            ignore_repeats()  # This process is about to end, and its message must not be cut off.
        if isinstance(error, Interrupted):
            raise RunStopped(f"stopped by {error}; {advice}") from None
        if rank == 0 or isinstance(error, ProcessLost):
            raise
        sys.exit(1)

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
    from vmffl.devices.team import Team

_RUN_AGAIN = "run the same command again to go on"


@contextmanager
def as_team() -> Iterator["Team"]:
    """Yield the processes that divide this command's images among them."""
    from vmffl.devices.launch import reporting_lost_processes
    from vmffl.devices.meeting import meeting
    from vmffl.devices.team import Team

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
    from vmffl.devices.launch import Place
    from vmffl.devices.meeting import meeting

    # The machines of one `torchrun` job may have their data at different paths.
    with meeting(_command(), trusts_torchrun=True), _stopping_politely("go on with --resume"):
        yield Place.from_environment().rank == 0


def _command() -> str:
    return repr([Path.cwd(), *sys.argv[1:]])


@contextmanager
def _stopping_politely(advice: str) -> Iterator[None]:
    """Let the first process clean up after SIGTERM and say how to go on, and keep the others quiet."""
    from vmffl.devices.launch import Place
    from vmffl.devices.signals import Interrupted, handling

    def interrupt(number: int) -> None:
        signal.signal(number, signal.SIG_IGN)  # `torchrun` repeats the scheduler's signal.
        raise Interrupted

    is_first = Place.from_environment().rank == 0
    try:
        with handling([signal.SIGTERM] if is_first else [], interrupt):
            yield
    except Interrupted:
        raise RunStopped(f"stopped by SIGTERM; {advice}") from None
    except RunStopped as error:
        if is_first or isinstance(error, ProcessLost):
            raise
        sys.exit(1)

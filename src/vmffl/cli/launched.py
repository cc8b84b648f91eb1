"""Running a long command under `torchrun`, `srun` or a scheduler that may stop it."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from vmffl.errors import ProcessLost, RunStopped

if TYPE_CHECKING:
    from vmffl.devices.processes import Team

_RUN_AGAIN = "run the same command again to resume"
_TIMEOUT = timedelta(days=1)  # The others wait this long while the first process lists, merges or measures.


@contextmanager
def as_team() -> Iterator["Team"]:
    """Yield the processes that divide this command's images among them."""
    from vmffl.devices.launchers import meeting
    from vmffl.devices.processes import ALONE, Team

    with meeting(_command()) as store, _stopping_politely(_RUN_AGAIN):
        team = ALONE if store is None else Team.from_environment()
        with (
            # Blocks and results are in main memory, so gloo works for GPU jobs too.
            team.joined("gloo", _TIMEOUT, _RUN_AGAIN, store),
            Path(os.devnull).open("w") as nowhere,
            # The first process shows the progress and the warnings for all.
            redirect_stderr(sys.stderr if team.is_first else nowhere),
        ):
            yield team
            if team.is_first:  # After an error, the others learn of it from their lost connections.
                team.dismiss()


@contextmanager
def as_training_team() -> Iterator["Team"]:
    """Yield the processes that train together. `train` finds them in the environment, and connects them."""
    from vmffl.devices.launchers import meeting
    from vmffl.devices.processes import Team

    # The machines of one `torchrun` job may have their data at different paths.
    with meeting(_command(), trusts_torchrun=True), _stopping_politely("continue with --resume"):
        yield Team.from_environment()


def _command() -> str:
    return repr([Path.cwd(), *sys.argv[1:]])


@contextmanager
def _stopping_politely(advice: str) -> Iterator[None]:
    """Let the first process clean up after a signal and say how to resume, and keep the others quiet."""
    from vmffl.devices.processes import Interrupted, Team, handling

    team = Team.from_environment()
    signals = [signal.SIGTERM] if team.size == 1 else [signal.SIGTERM, signal.SIGINT]

    def ignore_repeats() -> None:
        """A launcher passes on a scheduler's signal, and sends its own when another process ends."""
        for number in signals:
            signal.signal(number, signal.SIG_IGN)

    def interrupt(number: int) -> None:
        ignore_repeats()
        raise Interrupted(signal.Signals(number).name)

    try:
        with handling(signals if team.is_first else [], interrupt):
            yield
    except (Interrupted, RunStopped) as error:
        if team.size > 1:
            ignore_repeats()  # This process is about to end, and its message must not be cut off.
        if isinstance(error, Interrupted):
            raise RunStopped(f"stopped by {error}; {advice}") from None
        if team.is_first or isinstance(error, ProcessLost):
            raise
        sys.exit(1)

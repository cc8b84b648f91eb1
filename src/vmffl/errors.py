"""The errors that reach a user as one message, without a traceback."""

import sysconfig
from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path
from traceback import extract_tb


class InputError(ValueError):
    """A file, setting or argument is wrong. The message names it and the cause."""

    @classmethod
    def caused_by(cls, what: str, error: BaseException) -> "InputError":
        """An error in a user's code as one message, with the line of theirs that it came from."""
        if isinstance(error, InputError):
            return cls(f"{what}: {error}")
        libraries = (
            "<",
            str(Path(__file__).parent),
            sysconfig.get_path("stdlib"),
            sysconfig.get_path("purelib"),
        )
        theirs = [
            frame for frame in extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)
        ]
        where = f" ({theirs[-1].filename}, line {theirs[-1].lineno})" if theirs else ""
        return cls(f"{what}: {type(error).__name__}: {error}{where}")


class RunStopped(RuntimeError):
    """Training ended early. The message says why, and what was kept."""


class Diverged(RunStopped):
    """The loss or the weights are no longer finite."""


def suggestion(word: str, choices: Iterable[str], otherwise: str = "") -> str:
    """A sentence offering the choice nearest to a mistyped word, or else all of them."""
    choices = list(choices)
    nearest = get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else otherwise or f"Choose from: {', '.join(choices)}."


def require_extra(module: str, extra: str) -> None:
    if find_spec(module) is None:
        raise InputError(
            f"this needs the '{module}' package, which vmffl's '{extra}' extra brings: "
            f"install vmffl again with [{extra}] after its path"
        )

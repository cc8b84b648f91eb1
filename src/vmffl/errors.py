"""The errors that reach a user as one message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec


class InputError(ValueError):
    """A file, setting or argument is wrong. The message names it and the cause."""


class RunStopped(RuntimeError):
    """Training ended early. The message says why, and what was kept."""


class Diverged(RunStopped):
    """The loss or the weights are no longer finite."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence offering the choice nearest to a mistyped word, or else all of them."""
    choices = list(choices)
    nearest = get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(choices)}."


def require_extra(module: str, extra: str) -> None:
    if find_spec(module) is None:
        raise InputError(
            f"this needs the '{module}' package, which vmffl's '{extra}' extra brings: "
            f"install vmffl again with [{extra}] after its path"
        )

"""The errors that reach a user as one message, without a traceback."""

import os
import shlex
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path
from traceback import FrameSummary, extract_tb

_flags: set[str] = set()  # The options of the running command. A program that imports vmffl has none.


class InputError(ValueError):
    """The error that vmffl raises for an invalid file, setting or argument.

    The message names the input and says what is wrong with it. The `vmffl` command prints that message
    without a traceback. This is a subclass of `ValueError`.

    Example:
        >>> from vmffl import FaceModel, InputError
        >>> try:
        ...     FaceModel.load("missing.onnx")
        ... except InputError as error:
        ...     print(error)
        missing.onnx: ...
    """

    @classmethod
    def caused_by(cls, what: str, error: BaseException) -> "InputError":
        """Wrap an exception from user code, such as a plugin, in an `InputError`.

        Args:
            what: What failed. The message starts with this text.
            error: The exception that was caught.

        Returns:
            An error that includes the original message. Unless `error` is an `InputError`, it also gives
            the exception's type, and the file and line of user code if the traceback has one.
        """
        if isinstance(error, InputError):
            return cls(f"{what}: {error}")
        message = f"{what}: {type(error).__name__}: {error}"
        frame = _last_user_frame(error)
        if frame is not None:
            message += f" ({frame.filename}, line {frame.lineno})"
        return cls(message)


def is_users_code(file: str) -> bool:
    """Return whether a source file belongs to neither vmffl, Python nor an installed package."""
    library_prefixes = (
        "<",  # Code without a file, such as <frozen importlib._bootstrap>.
        f"{Path(__file__).parent}{os.sep}",
        sysconfig.get_path("stdlib"),
    )
    return not file.startswith(library_prefixes) and "-packages" not in file


def _last_user_frame(error: BaseException) -> FrameSummary | None:
    """Return the innermost frame of a traceback that is in a user's code."""
    for frame in reversed(extract_tb(error.__traceback__)):
        if is_users_code(frame.filename):
            return frame
    return None


class RunStopped(RuntimeError):
    """Training or another long job ended early. The message says why, and what was kept."""


class ProcessLost(RunStopped):
    """Another process of the job has ended."""


class Diverged(RunStopped):
    """The loss or the weights are no longer finite."""


def setting(name: str, value: object = None) -> str:
    """Spell a setting for a message, as its user would type it.

    `setting("detector", "yunet")` is `--detector yunet` in a command that has this option, and
    `detector='yunet'` in backticks anywhere else.
    """
    flag = name.replace("_", "-")
    if f"--{flag}" not in _flags:
        return f"`{name}`" if value is None else f"`{name}={value!r}`"
    if value is None or value is True:
        return f"--{flag}"
    if value is False:
        return f"--no-{flag}"
    return f"--{flag} {shlex.quote(str(value))}"


@contextmanager
def spelling_flags(flags: Iterable[str]) -> Iterator[None]:
    """Make `setting` spell these options of a command as flags, while the command runs."""
    _flags.update(flags)
    try:
        yield
    finally:
        _flags.clear()


def suggestion(word: str, choices: Iterable[str], otherwise: str = "") -> str:
    """Return a sentence that offers the choice nearest to a mistyped word.

    If no choice is near, return `otherwise`, or by default a sentence that lists them all.
    """
    choices = list(choices)
    nearest = get_close_matches(word.lower(), choices, n=1)
    if nearest:
        return f"Did you mean '{nearest[0]}'?"
    return otherwise or f"Choose from: {', '.join(choices)}."


def require_extra(module: str, extra: str) -> None:
    """Raise an InputError that names the extra to install, unless `module` is installed."""
    if find_spec(module) is None:
        raise InputError(
            f"this feature needs the '{module}' package, which is in vmffl's '{extra}' extra. "
            f"Install the extra, for example with `pip install '/path/to/vmffl[{extra}]'`."
        )

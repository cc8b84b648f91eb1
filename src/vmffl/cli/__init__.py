"""The `vmffl` command. Each command imports what it needs when it runs, so that --help is instant."""

import io
import logging
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from vmffl import __version__
from vmffl.cli import (
    align,
    calibrate,
    curation,
    download,
    embed,
    evaluate,
    export,
    gallery,
    identify,
    import_,
    mnist,
    study,
    train,
    verify,
)
from vmffl.cli.options import PlainCommand
from vmffl.errors import InputError, RunStopped
from vmffl.plugins import load_plugins

# A wrong path is bad input too. Other operating-system errors, such as a full disk, are not.
_BAD_INPUT = (InputError, FileNotFoundError, FileExistsError, NotADirectoryError, PermissionError)

app = typer.Typer(
    help="Train, evaluate and use face verification models with the von Mises-Fisher mixture loss.\n\n"
    "Run `vmffl COMMAND --help` for the options of a command. The exit code is 0 on success, 2 on invalid "
    "input and 1 on any other failure.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command("train", cls=PlainCommand)(train.train)
app.command("align", cls=PlainCommand)(align.align)
app.command("eval", cls=evaluate.Command)(evaluate.evaluate)
app.command("embed", cls=PlainCommand)(embed.embed)
app.command("verify", cls=PlainCommand)(verify.verify)
app.command("identify", cls=PlainCommand)(identify.identify)
app.add_typer(gallery.app, name="gallery")
app.command("cluster", cls=PlainCommand)(curation.cluster)
app.command("audit", cls=PlainCommand)(curation.audit)
app.command("export", cls=PlainCommand)(export.export)
app.command("import", cls=PlainCommand)(import_.import_)
app.command("calibrate", cls=PlainCommand)(calibrate.calibrate)
app.command("download", cls=PlainCommand)(download.download)
app.command("study", cls=PlainCommand)(study.study)
app.command("mnist", cls=PlainCommand)(mnist.mnist)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
    plugin: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE_OR_MODULE",
            help="Load a Python file or module that registers your own backbones, losses, margins or "
            "benchmarks. Give this option before the command. It may be repeated.",
        ),
    ] = None,
) -> None:
    load_plugins(plugin or [])


class _Messages(logging.Handler):
    """Prints the package's log messages to stderr, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), sys.stderr)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command, and exit with 0 when it is done, 2 on bad input and 1 on any other failure."""
    logger = logging.getLogger("vmffl")
    logger.handlers = [_Messages()]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            # A name or a κ that the stream cannot encode must not end the command.
            stream.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="vmffl")
    except (InputError, RunStopped, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, _BAD_INPUT) else 1)

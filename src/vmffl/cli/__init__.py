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
    collection,
    download,
    embed,
    evaluate,
    export,
    identify,
    import_,
    mnist,
    study,
    train,
    verify,
)
from vmffl.errors import InputError, RunStopped
from vmffl.plugins import load_plugins

app = typer.Typer(
    help="Train, evaluate and use face verification models with the von Mises-Fisher mixture loss.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command("train")(train.train)
app.command("align")(align.align)
app.command("eval", cls=evaluate.Command)(evaluate.evaluate)
app.command("embed")(embed.embed)
app.command("verify")(verify.verify)
app.command("identify")(identify.identify)
app.command("cluster")(collection.cluster)
app.command("audit")(collection.audit)
app.command("export")(export.export)
app.command("import")(import_.import_)
app.command("calibrate")(calibrate.calibrate)
app.command("download")(download.download)
app.command("study")(study.study)
app.command("mnist")(mnist.mnist)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
    plugin: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE_OR_MODULE", help="Code that registers parts of your own. May be repeated."
        ),
    ] = None,
) -> None:
    load_plugins(plugin or [])


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm  # writes above a progress bar, not through it

        tqdm.write(
            f"{'warning: ' if record.levelno >= logging.WARNING else ''}{record.getMessage()}", sys.stderr
        )


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0 when done, 2 on bad input and 1 on anything else."""
    logger = logging.getLogger("vmffl")
    logger.handlers, logger.propagate = [_Messages()], False
    logger.setLevel(logging.INFO)
    for stream in sys.stdout, sys.stderr:
        if isinstance(
            stream, io.TextIOWrapper
        ):  # a name or a κ that it cannot spell must not end the command
            stream.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="vmffl")
    except (InputError, RunStopped, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        is_path_wrong = isinstance(
            error, FileNotFoundError | FileExistsError | NotADirectoryError | PermissionError
        )
        sys.exit(2 if isinstance(error, InputError) or is_path_wrong else 1)

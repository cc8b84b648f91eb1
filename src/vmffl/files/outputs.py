"""Checking, before any work is done, that a command's outputs will not overwrite anything important."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from vmffl.errors import InputError

# The first bytes of the files that vmffl writes, by which it recognises them under any name.
_STARTS = {
    ".json": (b"{",),
    ".csv": (b"name,group", b"kind,name", b"first,second"),
    ".html": (b"<!doctype html>",),
}


def check_outputs(outputs: Mapping[str, Path | None], inputs: Iterable[Path | None]) -> None:
    """Refuse an output that would replace an input, another output or a file of another kind.

    `outputs` is keyed by the usual suffix of each.
    """
    taken = {path.resolve(): "an input" for path in inputs if path is not None}
    for suffix, path in outputs.items():
        if path is None:
            continue
        if path.is_dir():
            raise InputError(f"{path} is a folder. Give the path of a file to write.")
        if path.exists() and not path.is_file():  # A device, such as /dev/stdout.
            continue
        if path.resolve() in taken:
            raise InputError(
                f"{path} is also {taken[path.resolve()]}, and would be overwritten. Choose another file."
            )
        taken[path.resolve()] = "another output"
        if path.exists() and _is_another_kind(path, suffix):
            raise InputError(
                f"{path} exists and is not a {suffix} file, so it is not overwritten. Choose another file."
            )


def _is_another_kind(path: Path, suffix: str) -> bool:
    if path.resolve().suffix.lower() == suffix:
        return False
    with path.open("rb") as file:
        start = file.read(32)
    return start != b"" and not start.startswith(_STARTS.get(suffix, ()))

"""Writing files so that no input is overwritten, and a crash never leaves half of a file."""

import os
import re
import stat
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from vmffl.errors import InputError

# The first bytes of the files that vmffl writes, by which it recognises them under any name.
_STARTS = {
    ".json": (b"{",),
    ".csv": (b"name,group", b"kind,name", b"first,second"),
    ".html": (b"<!doctype html>",),
}


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path, which becomes `path` only once the block has written all of it.

    A link keeps pointing at the file, and the file keeps its permissions and, where allowed, its owner.
    """
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the path of a file to write.")
    if path.exists() and not path.is_file():  # A device, such as /dev/stdout.
        yield path
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{_tag_of(path)}-{uuid.uuid4().hex[:12]}.partial{path.suffix[:12] or '.'}")
    try:
        if path.exists():
            partial.touch(0o600)  # The old file may be private, so nobody else may read this one yet.
            wanted = path.stat()
        else:
            partial.touch()
            wanted = partial.stat()
        yield partial
        if durable:
            with partial.open("rb+") as written:
                os.fsync(written.fileno())
        if hasattr(os, "chown"):
            owner = wanted.st_uid if os.geteuid() == 0 else -1  # Only root can give a file away.
            with suppress(OSError):
                os.chown(partial, owner, wanted.st_gid)
        partial.chmod(stat.S_IMODE(wanted.st_mode))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_copies(path: Path) -> None:
    """Remove the temporary files that killed writers of this file left. Nobody else may be writing it."""
    path = path.resolve()
    # An earlier release's temporary file has no tag, and may be a copy of any file of this kind.
    pattern = re.compile(rf"\.({_tag_of(path)}-)?[0-9a-f]{{12}}\.partial{re.escape(path.suffix[:12] or '.')}")
    for name in filter(pattern.fullmatch, os.listdir(path.parent)):  # noqa: PTH208
        path.with_name(name).unlink(missing_ok=True)


def _tag_of(path: Path) -> str:
    """The name itself could make that of the temporary file too long."""
    return f"{zlib.crc32(os.fsencode(path.name)):08x}"


def write_text(path: Path, text: str) -> None:
    """Write a whole text file in UTF-8."""
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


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

"""Writing files so that a crash never leaves half of one."""

import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vmffl.errors import InputError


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
    partial = path.with_name(f".{uuid.uuid4().hex[:12]}.partial{path.suffix[:12] or '.'}")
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
        _set_owner_and_permissions(partial, wanted)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _set_owner_and_permissions(path: Path, wanted: os.stat_result) -> None:
    if hasattr(os, "chown"):
        owner = wanted.st_uid if os.geteuid() == 0 else -1  # Only root can give a file away.
        with suppress(OSError):
            os.chown(path, owner, wanted.st_gid)
    path.chmod(stat.S_IMODE(wanted.st_mode))


def write_text(path: Path, text: str) -> None:
    """Write a whole text file in UTF-8."""
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")

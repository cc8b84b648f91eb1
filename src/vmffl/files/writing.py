"""Writing files so that no input is overwritten, and a crash never leaves half of a file."""

import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from filelock import BaseFileLock, FileLock

from vmffl.errors import InputError

# The first bytes of the files that vmffl writes, by which it recognises them under any name.
_STARTS = {
    ".json": (b"{",),
    ".csv": (b"name,group", b"kind,name", b"first,second"),
    ".html": (b"<!doctype html>",),
}
_PARTIAL_PREFIX = ".vmffl-partial-"
_EARLIER_PARTIAL = re.compile(r"\.[0-9a-f]{12}\.partial\.\w*")  # An earlier release's temporary file.


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which becomes `path` only once the block has written all of it.

    A link keeps pointing at the file, and the file keeps its permissions and, where allowed, its owner.
    """
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the path of a file to write.")
    if path.exists() and not path.is_file():  # A device, such as /dev/stdout.
        yield path
        return
    target = path.resolve()
    try:
        with partial_folder(target.parent) as folder:
            partial = folder / f"file{target.suffix[:12]}"
            if target.exists():
                partial.touch(0o600)  # The old file may be private, so nobody else may read this one yet.
                wanted = target.stat()
            else:
                partial.touch()
                wanted = partial.stat()
            yield partial
            with partial.open("rb+") as written:
                os.fsync(written.fileno())
            if hasattr(os, "chown"):
                owner = wanted.st_uid if os.geteuid() == 0 else -1  # Only root can give a file away.
                with suppress(OSError):
                    os.chown(partial, owner, wanted.st_gid)
            partial.chmod(stat.S_IMODE(wanted.st_mode))
            partial.replace(target)
    except OSError as error:
        if error.strerror and (error.filename is None or _PARTIAL_PREFIX in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(path)) from None  # It names the user's file.
        raise


@contextmanager
def partial_folder(parent: Path) -> Iterator[Path]:
    """Yield a hidden folder for unfinished files, which also catches the temporary files of any library.

    It is locked while it is in use, so that the next writer in `parent` can remove it after a crash.
    """
    parent.mkdir(parents=True, exist_ok=True)
    remove_partial_copies(parent)
    with ExitStack() as stack:
        name = stack.enter_context(
            TemporaryDirectory("", _PARTIAL_PREFIX, parent, ignore_cleanup_errors=True)
        )
        with suppress(OSError, NotImplementedError):  # Some file systems have no permissions or no locks.
            stack.enter_context(_lock_in(Path(name)))
            shutil.copymode(parent, name)  # The next writer may be another user.
        yield Path(name)


def remove_partial_copies(parent: Path) -> None:
    """Remove what killed writers have left in a folder."""
    with suppress(PermissionError):  # A folder may allow writing, but not listing.
        for name in os.listdir(parent):  # noqa: PTH208 - a folder may have millions of files
            if name.startswith(_PARTIAL_PREFIX):
                with suppress(OSError, NotImplementedError):
                    if len(os.listdir(parent / name)) > 1:  # noqa: PTH208 - or it may not be locked yet
                        with _lock_in(parent / name):
                            shutil.rmtree(parent / name)
            elif _EARLIER_PARTIAL.fullmatch(name):
                (parent / name).unlink(missing_ok=True)


def _lock_in(folder: Path) -> BaseFileLock:
    return FileLock(folder / ".lock", timeout=0, mode=0o666)


def write_in_locked_folder(path: Path, contents: bytes) -> None:
    """Write one of many small files quickly. The next one takes over any temporary file from a crash."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(".partial")
    partial.write_bytes(contents)
    partial.replace(path)


def write_text(path: Path, text: str) -> None:
    """Write a whole text file in UTF-8."""
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def check_writable(path: Path) -> None:
    """Refuse, before any work is done, a file or a folder that could not be written."""
    target = path.resolve()
    # The file is replaced and not opened, so it is its folder that must allow writing.
    places = (target, *target.parents) if os.path.isdir(target) else target.parents  # noqa: PTH112
    try:
        TemporaryFile(dir=next(filter(os.path.exists, places))).close()
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}") from None


def check_outputs(outputs: Mapping[str, Path | None], inputs: Iterable[Path | None]) -> None:
    """Refuse an output that is not writable, or would replace an input, an output or another kind of file.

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
        check_writable(path)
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

"""Writing files so that a crash never leaves half of one, their formats' versions, and the cache's place."""

import io
import os
import stat
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from threading import get_ident

from vmffl.errors import InputError

VERSIONS = {"model": 3, "checkpoint": 3, "embeddings": 1, "onnx": 3}
# How the files that vmffl writes begin, under whatever name.
_STARTS = {
    ".json": (b"{",),
    ".csv": (b"name,group", b"kind,name", b"first,second"),
    ".html": (b"<!doctype html>",),
}


def check_version(path: Path, kind: str, version: object) -> None:
    if version not in range(1, VERSIONS[kind] + 1):
        raise InputError(
            f"{path}: {kind} format {version} is newer than this vmffl, which reads up to "
            f"{VERSIONS[kind]}: upgrade vmffl"
        )


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path, which becomes `path` only once the block has written all of it.

    A link keeps pointing at the file, and the file keeps its permissions and, where allowed, its owner.
    """
    if path.is_dir():
        raise InputError(f"{path} is a folder: name a file to write")
    if path.exists() and not path.is_file():  # such as /dev/stdout
        yield path
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex[:12]}.partial{path.suffix[:12] or '.'}")
    try:
        partial.touch(0o600 if path.exists() else 0o666)
        like = (path if path.exists() else partial).stat()
        yield partial
        if durable:
            with partial.open("rb+") as written:
                os.fsync(written.fileno())
        if hasattr(os, "chown"):
            with suppress(OSError):
                os.chown(partial, like.st_uid if os.geteuid() == 0 else -1, like.st_gid)
        partial.chmod(stat.S_IMODE(like.st_mode))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_outputs(outputs: Mapping[str, Path | None], inputs: Iterable[Path | None]) -> None:
    """Refuse, before any work, an output that would destroy an input, another output or another kind of file.

    `outputs` is keyed by the usual suffix of each.
    """
    taken = {path.resolve(): "an input" for path in inputs if path is not None}
    for suffix, path in outputs.items():
        if path is None or (path.exists() and not path.is_file() and not path.is_dir()):
            continue
        if path.is_dir():
            raise InputError(f"{path} is a folder: name a file to write")
        if path.resolve() in taken:
            raise InputError(f"{path} is {taken[path.resolve()]} too, and would be lost: name another file")
        taken[path.resolve()] = "another output"
        if path.exists() and path.resolve().suffix.lower() != suffix:
            with path.open("rb") as file:
                start = file.read(32)
            if start and not start.startswith(_STARTS.get(suffix, ())):
                raise InputError(
                    f"{path} exists and is no {suffix} file, so it is not overwritten: name another"
                )


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def existing_file(path: Path) -> Path:
    if not os.path.isfile(path):  # noqa: PTH113 - a Path raises on a name that is too long
        raise InputError(f"{path}: {'a folder, not a file' if os.path.isdir(path) else 'no such file'}")  # noqa: PTH112
    return path


def existing_folder(path: Path) -> Path:
    if not path.is_dir():
        raise InputError(f"{path}: {'a file, not a folder' if path.exists() else 'no such folder'}")
    return path


def identity(path: Path | str) -> str:
    """Changes whenever the file does: the change time catches edits that restore the modification time."""
    status = os.stat(path)  # noqa: PTH116 - building a Path would take longer than the call
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def opened(path: str, version: str = "") -> io.FileIO:
    """A handle that is kept for this process and thread alone, since a shared one has a shared position."""
    return _opened(path, version, os.getpid(), get_ident())


@lru_cache(256)
def _opened(path: str, *_: object) -> io.FileIO:
    return io.FileIO(path)


def cache_folder(kind: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vmffl"
    folder = Path(os.environ.get("VMFFL_CACHE") or default).absolute() / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder

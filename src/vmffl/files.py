"""Writing files so that a crash never leaves half of one, their formats' versions, and the cache's place."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vmffl.errors import InputError

VERSIONS = {"model": 3, "checkpoint": 3, "embeddings": 1, "onnx": 3}


def check_version(path: Path, kind: str, version: object) -> None:
    if version not in range(1, VERSIONS[kind] + 1):
        raise InputError(
            f"{path}: {kind} format {version} is newer than this vmffl, which reads up to "
            f"{VERSIONS[kind]}: upgrade vmffl"
        )


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path, which becomes `path` only once the block has written all of it."""
    if path.is_dir():
        raise InputError(f"{path} is a folder: name a file to write")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{os.getpid()}.partial.{path.name[-100:]}")
    try:
        yield partial
        if durable:
            with partial.open("rb+") as written:
                os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def existing_file(path: Path) -> Path:
    if not path.is_file():
        raise InputError(f"{path}: {'a folder, not a file' if path.is_dir() else 'no such file'}")
    return path


def existing_folder(path: Path) -> Path:
    if not path.is_dir():
        raise InputError(f"{path}: {'a file, not a folder' if path.exists() else 'no such folder'}")
    return path


def identity(path: Path | str) -> str:
    """Changes whenever the file does: the change time catches edits that restore the modification time."""
    status = os.stat(path)  # noqa: PTH116 - building a Path would take longer than the call
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def cache_folder(kind: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vmffl"
    folder = Path(os.environ.get("VMFFL_CACHE") or default).absolute() / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder

"""Checking and opening the files that are read, and the version of each format."""

import io
import os
import threading
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from vmffl.errors import InputError

VERSIONS = {"model": 5, "checkpoint": 4, "embeddings": 2, "onnx": 5}


def existing_file(path: Path) -> Path:
    """Return the path, or raise an `InputError` if it is not a file."""
    # Path's own methods raise an error for a name that is too long.
    if os.path.isdir(path):  # noqa: PTH112
        raise InputError(f"{path}: expected a file, but this is a folder")
    if not os.path.isfile(path):  # noqa: PTH113
        raise InputError(f"{path}: no such file")
    return path


def existing_folder(path: Path) -> Path:
    """Return the path, or raise an `InputError` if it is not a folder."""
    if not path.exists():
        raise InputError(f"{path}: no such folder")
    if not path.is_dir():
        raise InputError(f"{path}: expected a folder, but this is a file")
    return path


def find_list(names: Sequence[str], folders: Iterable[Path]) -> Path | None:
    """Return the first of these relative paths that exists, trying the folders in order."""
    for folder in folders:
        for name in names:
            if (folder / name).exists():
                return folder / name
    return None


def file_stamp(path: Path | str) -> str:
    """Return the inode, size, modification time and change time. The last one cannot be set back."""
    status = os.stat(path)  # noqa: PTH116 - building a Path would take longer than the call
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def kept_open(path: str, stamp: str = "") -> io.FileIO:
    """Return a handle that stays open. A new `stamp` opens the file again.

    Each process and thread has its own handle, because a shared one has a shared position.
    """
    return _handle(path, stamp, os.getpid(), threading.get_ident())


class _SelfClosingFile(io.FileIO):
    """A file that is closed when its last reference goes, without a ResourceWarning."""

    def __del__(self) -> None:
        self.close()


@lru_cache(256)
def _handle(path: str, stamp: str, process: int, thread: int) -> io.FileIO:
    # The cache cannot close a handle that it drops, because another thread may still be reading from it.
    return _SelfClosingFile(path)


def check_version(path: Path, kind: str, version: object) -> None:
    """Refuse a file whose format is newer than this release."""
    if version not in range(1, VERSIONS[kind] + 1):
        raise InputError(
            f"{path}: {kind} format {version} is newer than this vmffl, which reads formats up to "
            f"{VERSIONS[kind]}. Upgrade vmffl."
        )

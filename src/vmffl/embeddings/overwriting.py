"""Keeping a gallery from overwriting what another process has saved in its file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from vmffl.errors import InputError

_LOCK_MODE = 0o666  # The processes that share a gallery may belong to different users.


class SeenFiles:
    """The files that a gallery has read or written, each as it was then."""

    def __init__(self) -> None:
        self._versions: dict[Path, tuple[int, int, int]] = {}

    def remember(self, path: Path) -> None:
        """Record the file's current state."""
        self._versions[path.resolve()] = _version(path)

    @contextmanager
    def overwriting(self, path: Path) -> Iterator[None]:
        """Lock a file while the block writes it. Refuse if it has changed since it was last seen."""
        target = path.resolve()
        with FileLock(target.parent / f".{target.name}.lock", mode=_LOCK_MODE):
            seen = self._versions.get(target)
            if seen is not None and target.exists() and _version(target) != seen:
                raise InputError(
                    f"{path} was not written: it has changed since this gallery loaded or saved it, and "
                    "those changes would be lost. Load it again and repeat your changes, or save to another "
                    "file"
                )
            yield
            self.remember(path)


def _version(path: Path) -> tuple[int, int, int]:
    """Return what changes when a file is written. Unlike `file_stamp`, it ignores new permissions."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns

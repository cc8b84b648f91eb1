"""Keeping the record cache within its size limit, without removing what a running job uses.

Each `RecordCache` has a lease: a `.lease` file that lists the segments it uses, and a `.held` file that it
keeps locked. The name of a segment that it writes ends with the lease's name, which protects that one too.
"""

import os
import re
import weakref
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from uuid import uuid4

from filelock import FileLock
from pydantic import ByteSize, TypeAdapter, ValidationError

from vmffl.errors import InputError

_KINDS = ("crops", "embeddings")
_DEFAULT_LIMIT = "100GB"
# Only files with such names are ever removed. They include those of earlier releases.
_CACHE_FILE = re.compile(r"[0-9a-f-]{32,}\.(records|keys|pixels|statuses|lock|npz)")


class Lease:
    """Protects segments from eviction while `user` lives. It never outlasts the process."""

    def __init__(self, user: object, root: Path) -> None:
        self.name = uuid4().hex[:12]
        self._path = root / "locks" / f"{self.name}.lease"
        lock = FileLock(self._path.with_suffix(".held"), thread_local=False)
        lock.acquire()
        self._path.touch()
        weakref.finalize(user, _end_lease, self._path, lock, os.getpid())

    def protect(self, segment: str) -> None:
        """Keep this segment from being evicted."""
        with self._path.open("a") as file:
            file.write(f"{segment}\n")


class LeaseWatcher:
    """Follows the leases of running jobs, to learn of their new segments without listing all segments."""

    def __init__(self, root: Path) -> None:
        self._folder = root / "locks"
        self._bytes_read: dict[Path, int] = {}

    def news(self) -> tuple[list[str], bool]:
        """Return the segments that jobs have started since the last call, and whether any job has ended."""
        earlier = self._bytes_read
        self._bytes_read = {}
        segments = []
        for path in self._folder.glob("*.lease"):
            with suppress(OSError), path.open("rb") as file:
                start = file.seek(earlier.get(path, 0))
                whole_lines, newline, _ = file.read().rpartition(b"\n")
                segments += [name for name in whole_lines.decode().split() if name.endswith(path.stem)]
                self._bytes_read[path] = start + len(whole_lines + newline)
        return segments, bool(earlier.keys() - self._bytes_read.keys())


def _end_lease(path: Path, lock: FileLock, process: int) -> None:
    if process == os.getpid():  # A forked data-loading worker must not end its parent's lease.
        lock.release()
        _remove([path, path.with_suffix(".held")])


def _protected_names(root: Path) -> set[str]:
    """Return the names of the live leases and of the segments that they list. Remove the dead leases."""
    names: set[str] = set()
    for path in root.glob("locks/*.lease"):
        held = path.with_suffix(".held")
        # The lock is free only if its job has ended. Otherwise this raises Timeout, which is an OSError.
        with suppress(OSError), FileLock(held, timeout=0):
            _remove([path, held])
        with suppress(OSError):
            names |= {path.stem, *path.read_text().split()}
    return names


@dataclass
class _Segment:
    """The files that share a name, and are evicted together."""

    files: dict[Path, os.stat_result] = field(default_factory=dict)

    @property
    def size(self) -> int:
        """The total size in bytes."""
        return sum(status.st_size for status in self.files.values())

    @property
    def last_used(self) -> float:
        """The latest modification time, which every reader renews."""
        return max(status.st_mtime for status in self.files.values())


def evict(root: Path) -> None:
    """Remove the least recently used segments that no running job needs, down to VMFFL_CACHE_LIMIT."""
    limit = _size_limit()
    segments = _segments_on_disk(root)
    excess = sum(segment.size for segment in segments.values()) - limit
    protected = _protected_names(root)
    for base in sorted(segments, key=lambda base: segments[base].last_used):
        if excess <= 0:
            break
        writer = base.name.rpartition("-")[2]
        if base.name not in protected and writer not in protected:
            _remove(segments[base].files)
            excess -= segments[base].size


def _size_limit() -> int:
    text = os.environ.get("VMFFL_CACHE_LIMIT") or _DEFAULT_LIMIT
    try:
        return TypeAdapter(ByteSize).validate_python(text)
    except ValidationError:
        raise InputError(f"VMFFL_CACHE_LIMIT={text}: expected a size, such as 20GB") from None


def _segments_on_disk(root: Path) -> dict[Path, _Segment]:
    """Return every segment, by its path without a suffix."""
    segments: dict[Path, _Segment] = defaultdict(_Segment)
    for kind in _KINDS:
        for path in root.glob(f"{kind}/*"):
            if _CACHE_FILE.fullmatch(path.name):
                with suppress(OSError):  # Another job may have just evicted it.
                    status = path.stat()
                    segments[path.with_suffix("")].files[path] = status
    return segments


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()

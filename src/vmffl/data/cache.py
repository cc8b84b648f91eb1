"""A cache of fixed-size records by key, shared by any number of processes and bounded in size.

Each writer appends to segments of its own: `.records` holds the bytes, and `.keys` a key, a tag and a
checksum for each. So a killed job loses nothing, and a damaged record is noticed and made again.
"""

import hashlib
import logging
import os
import re
import time
import uuid
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from pydantic import ByteSize, TypeAdapter, ValidationError
from tqdm import tqdm

from vmffl.errors import InputError
from vmffl.files import cache_folder, kept_open

logger = logging.getLogger(__name__)
KINDS = ("crops", "embeddings")
PASSING = 128  # tags from here on mark a result that may differ next time, and is not kept
_ENTRY = np.dtype([("key", "S16"), ("tag", "u1"), ("tag_check", "u1"), ("checksum", "<u4")])
_SEGMENT_BYTES = 1 << 28
_DEFAULT_LIMIT = "100GB"
_OURS = re.compile(r"[0-9a-f-]{32,}\.(records|keys|pixels|statuses|lock|npz)")  # an earlier layout's too

Produce = Callable[[np.ndarray], Iterable[tuple[int, bytes]]]
"""The tag and the record of each of these positions."""


def keys_of(stamps: Iterable[str]) -> np.ndarray:
    digests = (hashlib.blake2b(s.encode(errors="surrogateescape"), digest_size=16).digest() for s in stamps)
    return np.fromiter(digests, "S16")


class RecordCache:
    """The records of `keys`, by position. `recipe` is all else that they depend on."""

    def __init__(self, kind: str, recipe: str, keys: np.ndarray, size: int, produce: Produce) -> None:
        self._folder = cache_folder(kind)
        self._prefix = hashlib.sha256(f"{size}:{recipe}".encode(errors="replace")).hexdigest()[:20]
        self._size, self._produce = size, produce
        self._keys, self._distinct = np.unique(keys, return_inverse=True)
        self._segments: dict[str, int] = {}  # and how many entries of each have been read
        self._where = np.full((len(self._keys), 2), -1, np.int32)  # segment and row
        self._entries = np.zeros(len(self._keys), _ENTRY)
        self._owner = uuid.uuid4().hex[:12]
        self._writing: tuple[int, str] | None = None  # a process, and its segment
        self._lease = _lease(self, self._owner)

    @property
    def tags(self) -> np.ndarray:
        return self._entries["tag"][self._distinct]

    def fill(self, doing: str, block: int = 128) -> None:
        """Make what is missing. Processes that want the same records each take the blocks that are free."""
        self._block = block  # records that a process claims at a time
        self._read_new_entries()
        evict()
        missing = np.flatnonzero(self._where[self._distinct, 0] < 0)
        blocks = (
            np.split(missing, np.flatnonzero(np.diff(missing // self._block)) + 1) if len(missing) else []
        )
        with tqdm(desc=doing, total=len(missing), unit="photo", disable=None, leave=False, delay=1) as bar:
            for patience in 0, -1:
                blocks = [rows for rows in blocks if not self._fill_block(rows, patience, bar)]
        if len(missing):
            evict()

    def take(self, positions: np.ndarray) -> np.ndarray:
        """(N, size) uint8."""
        records = np.zeros((len(positions), self._size), np.uint8)
        damaged = [i for i, position in enumerate(positions.tolist()) if not self._read(position, records[i])]
        if damaged:
            logger.warning(f"the cache in {self._folder} was damaged: making {len(damaged)} records again")
            records[damaged] = [np.frombuffer(record, np.uint8) for record in self._make(positions[damaged])]
        return records

    def _fill_block(self, block: np.ndarray, patience: int, bar: tqdm) -> bool:
        start = block[0] - block[0] % self._block
        name = hashlib.sha256(self._keys[self._distinct[start : start + self._block]].tobytes()).hexdigest()[
            :20
        ]
        with _claim(cache_folder("locks") / f"{self._prefix}-{name}.block", patience) as is_mine:
            if is_mine:
                self._read_new_entries()
                self._make(block[self._where[self._distinct[block], 0] < 0])
                bar.update(len(block))
        return is_mine

    def _make(self, positions: np.ndarray) -> list[bytes]:
        made = list(self._produce(positions)) if len(positions) else []
        entries = np.zeros(len(made), _ENTRY)
        entries["key"], entries["tag"] = self._keys[self._distinct[positions]], [tag for tag, _ in made]
        entries["tag_check"] = ~entries["tag"]  # tags are used without reading their records
        entries["checksum"] = [
            _checksum(entry, record) for entry, (_, record) in zip(entries, made, strict=True)
        ]
        self._entries[self._distinct[positions]] = entries
        if kept := [record for tag, record in made if tag < PASSING]:
            # Records first, and appended: on a full disk a write fails, where a mapping would kill the
            # process.
            base = self._folder / self._segment_to_write()
            for suffix, data in (
                (".records", b"".join(kept)),
                (".keys", entries[entries["tag"] < PASSING].tobytes()),
            ):
                with base.with_suffix(suffix).open("ab") as file:
                    file.write(data)
            self._read_new_entries()
        return [record for _, record in made]

    def _segment_to_write(self) -> str:
        process, name = self._writing or (0, "")
        if process != os.getpid() or self._segments.get(name, 0) * self._size >= _SEGMENT_BYTES:
            name = f"{self._prefix}-{time.time_ns():x}-{os.getpid()}-{self._owner}"  # the newest sorts last
            self._writing = os.getpid(), name
        return name

    def _read_new_entries(self) -> None:
        for path in sorted(self._folder.glob(f"{self._prefix}-*.keys")):
            done = self._segments.setdefault(path.stem, 0)
            with suppress(OSError):  # evicted meanwhile, or another user's
                whole = path.with_suffix(".records").stat().st_size // self._size
                count = min(path.stat().st_size // _ENTRY.itemsize, whole) - done
                if count > 0:
                    self._adopt(path, np.fromfile(path, _ENTRY, count, offset=done * _ENTRY.itemsize), done)
                    self._segments[path.stem] += count

    def _adopt(self, path: Path, entries: np.ndarray, first_row: int) -> None:
        places = np.searchsorted(self._keys, entries["key"]).clip(max=len(self._keys) - 1)
        rows = np.flatnonzero(
            (self._keys[places] == entries["key"]) & (entries["tag_check"] == ~entries["tag"])
        )
        if len(rows):
            self._where[places[rows], 0] = list(self._segments).index(path.stem)
            self._where[places[rows], 1] = first_row + rows
            self._entries[places[rows]] = entries[rows]
            if self._owner not in path.stem:
                with self._lease.open("a") as lease:
                    lease.write(f"{path.stem}\n")
            with suppress(OSError):
                os.utime(path)  # the least recently used are evicted first

    def _read(self, position: int, record: Any) -> bool:
        place = self._distinct[position]
        segment, row = self._where[place].tolist()
        if segment < 0:
            return True  # a passing result, which stays blank
        try:
            file = kept_open(f"{self._folder}/{next(islice(self._segments, segment, None))}.records")
            file.seek(row * self._size)
            file.readinto(record)
        except OSError:
            return False
        entry = self._entries[place]
        return _checksum(entry, record) == entry["checksum"]


def _checksum(entry: Any, record: Any) -> int:
    return zlib.crc32(record, zlib.crc32(entry["key"], int(entry["tag"])))


@contextmanager
def _claim(path: Path, patience: int) -> Iterator[bool]:
    lock = FileLock(path, timeout=patience, mode=0o666)
    try:
        lock.acquire()
    except Timeout:
        yield False
        return
    try:
        yield True
    finally:
        with suppress(OSError):
            path.unlink()  # at worst, two processes then make the same records
        lock.release()


def _lease(user: object, owner: str) -> Path:
    """A file to list the segments in use in. It holds while `user` lives, and never outlasts the process."""
    path = cache_folder("locks") / f"{owner}.lease"
    lock = FileLock(path.with_suffix(".held"), thread_local=False)
    lock.acquire()
    path.touch()

    def end(process: int) -> None:
        if process == os.getpid():  # not in a loading process
            lock.release()
            _remove([path, path.with_suffix(".held")])

    weakref.finalize(user, end, os.getpid())
    return path


def _in_use() -> set[str]:
    """The owners of live leases, and the segments that those list."""
    names: set[str] = set()
    for path in cache_folder("locks").glob("*.lease"):
        with suppress(OSError), FileLock(path.with_suffix(".held"), timeout=0):  # Timeout is an OSError
            _remove([path, path.with_suffix(".held")])
        with suppress(OSError):
            names |= {path.stem, *path.read_text().split()}
    return names


def evict() -> None:
    """Remove the least recently used segments that no running job needs, down to VMFFL_CACHE_LIMIT."""
    text = os.environ.get("VMFFL_CACHE_LIMIT") or _DEFAULT_LIMIT
    try:
        limit = TypeAdapter(ByteSize).validate_python(text)
    except ValidationError:
        raise InputError(f"VMFFL_CACHE_LIMIT={text}: expected a size, such as 20GB") from None
    segments: dict[Path, list[tuple[Path, os.stat_result]]] = defaultdict(list)
    for path in (path for kind in KINDS for path in cache_folder(kind).iterdir()):
        if _OURS.fullmatch(path.name):
            with suppress(OSError):
                segments[path.with_suffix("")].append((path, path.stat()))
    excess = sum(status.st_size for files in segments.values() for _, status in files) - limit
    in_use = _in_use()
    for base in sorted(segments, key=lambda base: max(status.st_mtime for _, status in segments[base])):
        if excess > 0 and not in_use & {base.name, base.name.rpartition("-")[2]}:
            _remove(path for path, _ in segments[base])
            excess -= sum(status.st_size for _, status in segments[base])


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()

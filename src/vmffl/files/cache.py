"""The cache: where it is, its records, and its size limit.

A `RecordCache` holds fixed-size records by key, and any number of processes can share it. Each writer appends
to segments of its own. A segment is three files: `.records` holds the bytes, `.keys` holds an entry for
each record, with its key, a tag and a checksum, and `.sources` holds a header and a line for each record's
image file. So a killed job loses nothing, a damaged record is noticed and made again, and the record of a
deleted image can be erased.

Eviction never removes what a running job uses. Each `RecordCache` has a lease: a `.lease` file that lists the
segments it uses, and a `.held` file that it keeps locked. The name of a segment that it writes ends with the
lease's name, which protects that one too.
"""

import hashlib
import json
import logging
import os
import re
import shutil
import time
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryFile, mkdtemp
from uuid import uuid4

import numpy as np
from filelock import FileLock, Timeout
from pydantic import ByteSize, TypeAdapter, ValidationError
from tqdm import tqdm

from vmffl.errors import InputError
from vmffl.files.reading import file_stamp, kept_open

logger = logging.getLogger(__name__)

_KINDS = ("crops", "embeddings")
_DEFAULT_LIMIT = "100GB"
# Only files with such names are ever removed. They include those of earlier releases.
_CACHE_FILE = re.compile(r"[0-9a-f-]{32,}\.(records|keys|sources|pixels|statuses|lock|npz)")

PASSING = 128
"""Tags from this value up mark a temporary result, such as an error. It is not stored, and reads as zeros."""
# Tags are used without reading their records, so each has a check of its own: its bitwise complement.
_ENTRY = np.dtype([("key", "S16"), ("tag", "u1"), ("tag_check", "u1"), ("checksum", "<u4")])
_SEGMENT_BYTES = 2**28  # A writer starts another segment when its current one reaches this size.
_NOT_STORED = -1
_OWNER_ONLY = 0o700
_OTHERS = 0o077
_SAMPLED_SOURCES = 64

Produce = Callable[[np.ndarray], Iterable[tuple[int, bytes]]]
"""Makes the tag and the record of each of these positions."""


def cache_folder(kind: str) -> Path:
    """Return the cache's folder for one kind of entry, and create it if necessary, or raise an `OSError`."""
    folder = _root() / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _writable_root(user: object, kinds: Sequence[str]) -> Path:
    """Return the cache, made private, or else a temporary folder that lasts as long as `user`."""
    try:
        for kind in kinds:
            folder = cache_folder(kind)
            if folder.stat().st_mode & _OTHERS:
                folder.chmod(_OWNER_ONLY)
            TemporaryFile(dir=folder).close()
        return _root()
    except OSError as error:
        root = Path(mkdtemp(prefix="vmffl-"))
        weakref.finalize(user, _remove_temporary_cache, root, os.getpid())
        for kind in kinds:
            (root / kind).mkdir()
        logger.warning(
            f"the cache is not writable ({error}), so the temporary folder {root} is used instead and "
            "removed afterwards. To keep the results, set VMFFL_CACHE to a writable folder."
        )
        return root


def _remove_temporary_cache(root: Path, process: int) -> None:
    if process == os.getpid():  # A forked child must not remove its parent's folder.
        shutil.rmtree(root, ignore_errors=True)


def _root() -> Path:
    return Path(os.environ.get("VMFFL_CACHE") or _user_cache() / "vmffl").absolute()


def _user_cache() -> Path:
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    except RuntimeError:
        raise FileNotFoundError("this user has no home folder for the cache: set VMFFL_CACHE") from None


def keys_of(stamps: Iterable[str]) -> np.ndarray:
    """Return a 16-byte key for each text."""
    encoded = (stamp.encode(errors="surrogateescape") for stamp in stamps)
    digests = (hashlib.blake2b(stamp, digest_size=16).digest() for stamp in encoded)
    return np.fromiter(digests, "S16")


class RecordCache:
    """The records of `keys`, by position. Call `fill` first.

    Equal keys share a record. In this class a position indexes `keys`, a slot indexes the distinct keys, and
    a row indexes the records of one segment.

    Args:
        kind: The cache's subfolder: "crops" or "embeddings".
        fingerprint: Describes everything besides its key that a record depends on.
        keys: From `keys_of`.
        size: The number of bytes in a record.
        produce: Makes the records that are missing or damaged.
        file_of: Returns the image file of a position, if it has one. `forget_deleted` needs it.
    """

    def __init__(
        self,
        kind: str,
        fingerprint: str,
        keys: np.ndarray,
        size: int,
        produce: Produce,
        file_of: Callable[[int], Path | None] | None = None,
    ) -> None:
        self._root = _writable_root(self, [kind, "locks"])
        self._folder = self._root / kind
        self._prefix = _short_hash(f"{size}:{fingerprint}".encode(errors="replace"))
        self._size = size
        self._produce = produce
        self._file_of = file_of
        self._image_folder = _common_folder(file_of, len(keys))
        self._sorted_keys, self._slot_of = np.unique(keys, return_inverse=True)

        # For each slot: its entry, and the number of the segment and the row that hold its record.
        self._entries = np.zeros(len(self._sorted_keys), _ENTRY)
        self._segment_of = np.full(len(self._sorted_keys), _NOT_STORED, np.int32)
        self._row_of = np.zeros(len(self._sorted_keys), np.int32)

        self._segments: list[str] = []  # The names of those that hold wanted records, by number.
        self._segment_numbers: dict[str, int] = {}
        self._entries_read: dict[str, int] = {}  # For every segment that has been seen, by name.
        self._growing: set[str] = set()  # The segments that a running job may still append to.
        self._own_segment = ""
        self._writing_process: int | None = None
        self._lease = Lease(self, self._root)
        self._leases = LeaseWatcher(self._root)

    @property
    def tags(self) -> np.ndarray:
        """The tag of each position."""
        return self._entries["tag"][self._slot_of]

    def forget_deleted(self) -> None:
        """Erase the records of deleted or changed images in the folder of this set's images."""
        if self._image_folder is not None:
            forget_deleted(Path(self._image_folder), self._sorted_keys)

    def fill(self, doing: str, block: int = 128) -> None:
        """Make the missing records. `doing` labels the progress bar.

        Processes that want the same records share the work, each claiming `block` positions at a time.
        """
        self._read_all_segments()
        evict(self._root)
        missing = np.flatnonzero(self._segment_of[self._slot_of] == _NOT_STORED)
        with tqdm(desc=doing, total=len(missing), unit="image", disable=None, leave=False, delay=1) as bar:
            claimed_by_others = []
            for positions in _split_by_block(missing, block):
                if self._fill_block(positions, block, wait=False):
                    bar.update(len(positions))
                else:
                    claimed_by_others.append(positions)
            for positions in claimed_by_others:
                self._fill_block(positions, block, wait=True)
                bar.update(len(positions))
        if len(missing):
            evict(self._root)

    def take(self, positions: np.ndarray) -> np.ndarray:
        """Return the records as an (N, size) array of uint8. Any that is damaged is made again."""
        records = np.zeros((len(positions), self._size), np.uint8)
        damaged = []
        for index, position in enumerate(positions.tolist()):
            if not self._read_into(records[index].data, position):
                damaged.append(index)
        if damaged:
            logger.warning(f"{self._folder}: {len(damaged)} damaged cache entries are being computed again")
            records[damaged] = [np.frombuffer(record, np.uint8) for record in self._make(positions[damaged])]
        return records

    def _fill_block(self, positions: np.ndarray, block: int, wait: bool) -> bool:
        """Make whichever of these are still missing. Return False if another process has claimed them."""
        if (self._segment_of[self._slot_of[positions]] != _NOT_STORED).all():
            return True
        # The lock is named after the whole block, so that processes agree on it whatever each one lacks.
        start = positions[0] - positions[0] % block
        block_keys = self._sorted_keys[self._slot_of[start : start + block]]
        lock_path = self._root / "locks" / f"{self._prefix}-{_short_hash(block_keys.tobytes())}.block"
        with _claim(lock_path, wait) as is_claimed:
            self._read_growing_segments()
            if is_claimed:
                is_missing = self._segment_of[self._slot_of[positions]] == _NOT_STORED
                self._make(positions[is_missing])
        return is_claimed

    def _make(self, positions: np.ndarray) -> list[bytes]:
        """Produce these records, store those that are not temporary results, and return them all."""
        if len(positions) == 0:
            return []
        made = list(self._produce(positions))
        records = [record for _, record in made]
        slots = self._slot_of[positions]
        entries = np.zeros(len(made), _ENTRY)
        entries["key"] = self._sorted_keys[slots]
        entries["tag"] = [tag for tag, _ in made]
        entries["tag_check"] = ~entries["tag"]
        entries["checksum"] = [_checksum(*pair) for pair in zip(entries, records, strict=True)]
        self._entries[slots] = entries

        lasting = np.flatnonzero(entries["tag"] < PASSING)
        if len(lasting):
            self._append(positions[lasting], entries[lasting], [records[index] for index in lasting])
            self._read_segment(self._own_segment)
        return records

    def _append(self, positions: np.ndarray, entries: np.ndarray, records: list[bytes]) -> None:
        # The files are appended to, because on a full disk a memory map would kill the process.
        # In this order, a record is never written without its source, nor an entry without its record.
        base = self._folder / self._segment_to_write()
        with base.with_suffix(".sources").open("a") as sources:
            if sources.tell() == 0:
                sources.write(json.dumps({"folder": self._image_folder, "size": self._size}) + "\n")
            for position in positions.tolist():
                sources.write(_source_line(self._file_of(position) if self._file_of else None))
        with base.with_suffix(".records").open("ab") as file:
            file.write(b"".join(records))
        with base.with_suffix(".keys").open("ab") as file:
            file.write(entries.tobytes())

    def _segment_to_write(self) -> str:
        """Return this process's own segment. Start another if it has none yet, or if that one is full."""
        process = os.getpid()
        if process != self._writing_process or self._is_full(self._own_segment):
            # The newest segment sorts last, so that a repaired record overrides the damaged one.
            self._own_segment = f"{self._prefix}-{time.time_ns():x}-{process}-{self._lease.name}"
            self._writing_process = process
        return self._own_segment

    def _is_full(self, segment: str) -> bool:
        return self._entries_read.get(segment, 0) * self._size >= _SEGMENT_BYTES

    def _read_all_segments(self) -> None:
        for path in sorted(self._folder.glob(f"{self._prefix}-*.keys")):
            self._read_segment(path.stem)

    def _read_growing_segments(self) -> None:
        """Read what running jobs have appended. Looking at every segment each time would be quadratic."""
        started, has_job_ended = self._leases.news()
        if has_job_ended:  # Its lease is gone, and may have listed segments that were not read yet.
            self._read_all_segments()
        self._growing.update(segment for segment in started if segment.startswith(self._prefix))
        for segment in sorted(self._growing):
            self._read_segment(segment)
            if self._is_full(segment):
                self._growing.remove(segment)

    def _read_segment(self, segment: str) -> None:
        """Read the entries that a segment has gained since it was last read."""
        path = self._folder / f"{segment}.keys"
        done = self._entries_read.get(segment, 0)
        with suppress(OSError):  # The segment may have been evicted, or belong to another user.
            record_count = path.with_suffix(".records").stat().st_size // self._size
            entry_count = path.stat().st_size // _ENTRY.itemsize
            complete = min(record_count, entry_count)
            if complete > done:
                entries = np.fromfile(path, _ENTRY, complete - done, offset=done * _ENTRY.itemsize)
                self._adopt(path, entries, first_row=done)
                self._entries_read[segment] = complete

    def _adopt(self, path: Path, entries: np.ndarray, first_row: int) -> None:
        """Note where the wanted records among a segment's entries are."""
        slots, is_wanted = look_up(entries["key"], self._sorted_keys)
        has_sound_tag = entries["tag_check"] == ~entries["tag"]
        rows = np.flatnonzero(is_wanted & has_sound_tag)
        if len(rows) == 0:
            return
        segment = path.stem
        if segment not in self._segment_numbers:
            self._segment_numbers[segment] = len(self._segments)
            self._segments.append(segment)
            self._lease.protect(segment)  # This also tells other processes of this one's own segments.
        slots = slots[rows]
        self._segment_of[slots] = self._segment_numbers[segment]
        self._row_of[slots] = first_row + rows
        self._entries[slots] = entries[rows]
        with suppress(OSError):
            os.utime(path)  # The least recently used segments are evicted first.

    def _read_into(self, record: memoryview, position: int) -> bool:
        """Read one record, and return whether it is undamaged."""
        slot = self._slot_of[position]
        segment = self._segment_of.item(slot)
        if segment == _NOT_STORED:
            return True  # This is a temporary result, which stays blank.
        try:
            file = kept_open(f"{self._folder}/{self._segments[segment]}.records")
            file.seek(self._row_of.item(slot) * self._size)
            file.readinto(record)
        except OSError:
            return False
        entry = self._entries[slot]
        return _checksum(entry, record) == entry["checksum"]


def look_up(keys: np.ndarray, sorted_keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each key's place among the sorted ones, and whether it is there. `np.isin` would sort again."""
    places = np.searchsorted(sorted_keys, keys).clip(max=len(sorted_keys) - 1)
    return places, sorted_keys[places] == keys


def _short_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]


def _checksum(entry: np.void, record: bytes | memoryview) -> int:
    """Return one CRC of the tag, the key and the record."""
    of_entry = zlib.crc32(entry["key"], int(entry["tag"]))
    return zlib.crc32(record, of_entry)


def _split_by_block(positions: np.ndarray, block: int) -> list[np.ndarray]:
    """Split sorted positions at each multiple of `block`, leaving out the blocks that have none."""
    if len(positions) == 0:
        return []
    starts = np.flatnonzero(np.diff(positions // block)) + 1
    return np.split(positions, starts)


@contextmanager
def _claim(path: Path, wait: bool) -> Iterator[bool]:
    """Yield whether the lock was acquired. With `wait`, block until it is."""
    lock = FileLock(path, timeout=-1 if wait else 0)
    try:
        lock.acquire()
    except Timeout:
        yield False
        return
    try:
        yield True
    finally:
        with suppress(OSError):
            path.unlink()  # At worst, two processes then make the same records.
        lock.release()


def _common_folder(file_of: Callable[[int], Path | None] | None, count: int) -> str | None:
    """Return the folder of a set's image files, judging by a sample, or None if it has no files."""
    if file_of is None or count == 0:
        return None
    sample = np.linspace(0, count - 1, _SAMPLED_SOURCES).round().astype(int)
    folders = [file.absolute().parent for file in map(file_of, set(sample.tolist())) if file]
    with suppress(ValueError):  # There are no files, or they are on several drives.
        return os.path.commonpath(folders)
    return None


def _source_line(file: Path | None) -> str:
    """Return the line that says which file a record came from, and in which state. It may be empty."""
    with suppress(OSError):
        if file is not None:
            return json.dumps([str(file.absolute()), file_stamp(file)]) + "\n"
    return "\n"


def forget_deleted(folder: Path, current_keys: np.ndarray | None = None) -> None:
    """Erase the records of this folder's images that were deleted or changed, whatever made them.

    The files of the sorted `current_keys` are unchanged. The segments of running jobs are left for later.
    """
    with suppress(OSError):  # There may be no cache.
        root = _root()
        protected = _protected_names(root)
        for base, segment in _segments_on_disk(root).items():
            if _is_protected(base, protected):
                continue
            if base.with_suffix(".sources") not in segment.files:
                _remove(segment.files)  # An earlier release wrote it, and it can no longer be used.
                continue
            with suppress(OSError, ValueError):  # The segment may have just been evicted, or be damaged.
                _erase_stale_rows(base, Path(os.path.abspath(folder)), current_keys)  # noqa: PTH100


def _erase_stale_rows(base: Path, folder: Path, current_keys: np.ndarray | None) -> None:
    with base.with_suffix(".sources").open("r+b") as sources:
        header = json.loads(sources.readline())
        if header["folder"] is None or not _are_related(Path(header["folder"]), folder):
            return
        keys = np.fromfile(base.with_suffix(".keys"), _ENTRY)["key"]
        is_current = np.zeros(len(keys), bool) if current_keys is None else look_up(keys, current_keys)[1]
        if len(keys) and is_current.all():
            return
        start = sources.tell()
        for row, line in enumerate(sources.readlines()):
            is_in_doubt = line.strip() and not is_current[row : row + 1].any()
            if is_in_doubt and _is_stale(*json.loads(line)):
                _overwrite(base.with_suffix(".keys"), row, _ENTRY.itemsize)
                _overwrite(base.with_suffix(".records"), row, header["size"])
                sources.seek(start)
                sources.write(b" " * (len(line) - 1))
            start += len(line)


def _are_related(recorded: Path, folder: Path) -> bool:
    """Return whether one folder is in the other. A folder that is gone counts as its parent."""
    recorded = Path(os.path.abspath(recorded))  # noqa: PTH100
    if recorded.is_relative_to(folder):
        return True
    return folder.is_relative_to(recorded if recorded.exists() else recorded.parent)


def _is_stale(file: str, stamp: str) -> bool:
    try:
        return file_stamp(file) != stamp
    except (FileNotFoundError, NotADirectoryError):
        return True


def _overwrite(path: Path, row: int, size: int) -> None:
    """Replace a row by zeros. As an entry, those fail the check of the tag."""
    with path.open("r+b") as file:
        file.seek(row * size)
        file.write(bytes(size))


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


def _is_protected(base: Path, protected: set[str]) -> bool:
    writer = base.name.rpartition("-")[2]
    return base.name in protected or writer in protected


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
        if not _is_protected(base, protected):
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

"""What a gallery keeps in its file and in the cache."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from pathlib import Path

from filelock import FileLock

from vmffl.embeddings.embeddings import read_arrays
from vmffl.errors import InputError
from vmffl.files.cache import cache_folder
from vmffl.files.writing import write_text
from vmffl.gallery.threshold import Sample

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


ARRAY_NAME = "calibration"  # The array of a gallery's file that holds the samples, as JSON.
_STALE_SHARE = 0.05  # A sample is drawn again when more than this share of the identities has changed.
_CACHE_NAME_LENGTH = 32


class StoredSamples:
    """The sample for each way of scoring, which is kept until the gallery has changed substantially.

    The cache only saves time, so a gallery works without it.
    """

    def __init__(self) -> None:
        self._samples: dict[str, Sample] = {}
        self._stamp: str | None = None  # Set only while the gallery equals the file that it came from.

    @classmethod
    def of_file(cls, path: Path, stamp: str) -> "StoredSamples":
        """Return the samples in a gallery's file, and those that are cached for its `file_stamp`."""
        stored = cls()
        stored._stamp = stamp
        for array in read_arrays(path, [ARRAY_NAME]).values():
            stored._samples |= _parse(str(array))
        with suppress(OSError):
            stored._samples |= _parse(_cache_file(stamp).read_bytes())
        return stored

    def get(self, key: str) -> Sample | None:
        """Return the sample, or None if it has to be measured."""
        return self._samples.get(key)

    def put(self, key: str, sample: Sample) -> None:
        """Keep this sample."""
        self._samples[key] = sample
        if self._stamp is not None:
            with suppress(OSError):
                write_text(_cache_file(self._stamp), self.as_json())

    def count_changes(self, changed_identities: float, all_identities: int) -> None:
        """Record that identities have changed, and drop the samples that are now out of date."""
        self._stamp = None
        for key, sample in list(self._samples.items()):
            sample.changes += changed_identities
            if sample.changes > _STALE_SHARE * all_identities:
                del self._samples[key]

    def as_json(self) -> str:
        """Return all the samples in the form in which they are stored."""
        return json.dumps({key: _fields_of(sample) for key, sample in self._samples.items()})


def _fields_of(sample: Sample) -> dict[str, object]:
    return {field.name: getattr(sample, field.name) for field in fields(sample)}


def _parse(text: str | bytes) -> dict[str, Sample]:
    """Return the samples in this JSON, or none if it cannot be used.

    Stored scores without `weights` can give a wrong threshold, so they are not used.
    """
    try:
        return {key: Sample(**values) for key, values in json.loads(text).items()}
    except (ValueError, TypeError, AttributeError):
        return {}


def _cache_file(stamp: str) -> Path:
    digest = hashlib.sha256(stamp.encode()).hexdigest()
    return cache_folder("galleries") / f"{digest[:_CACHE_NAME_LENGTH]}.json"

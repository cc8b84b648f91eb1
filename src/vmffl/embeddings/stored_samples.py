"""Keeping a gallery's non-mated scores: in memory, in its file and in the cache."""

import hashlib
import json
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

from vmffl.embeddings.non_mated import Sample
from vmffl.embeddings.npz import read_arrays
from vmffl.files import cache_folder, write_text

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

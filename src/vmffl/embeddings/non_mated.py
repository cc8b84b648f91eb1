"""A gallery's non-mated scores, from which it sets its threshold for a false-positive identification rate.

A face's best score against the other identities is what a person who is not enrolled would get.
"""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vmffl.embeddings.file import read_arrays
from vmffl.files import cache_folder, file_stamp, write_text

ARRAY_NAME = "calibration"  # The array of a gallery's file that holds the scores, as JSON.
_SAMPLE_SIZE = 5000
_STALE_SHARE = 0.05  # The sample is drawn again when more than this share of the faces has changed.
_CACHE_NAME_LENGTH = 32


def sample_rows(rows: np.ndarray) -> np.ndarray:
    """Return a seeded random sample of these rows, in ascending order."""
    return np.sort(np.random.default_rng(0).permutation(rows)[:_SAMPLE_SIZE])


@dataclass
class _Sample:
    """The scores of one sample of faces. The names of the fields are keys in saved galleries."""

    scores: list[float]  # In descending order. They name nobody, so they may outlive a removed identity.
    changes: int = 0  # The faces that were added or removed after the sample was drawn.


class NonMatedScores:
    """The non-mated scores for each way of scoring, which are kept until the gallery has changed much."""

    def __init__(self) -> None:
        self._samples: dict[str, _Sample] = {}
        self._cache_file: Path | None = None  # Set only while the gallery equals the file that it came from.

    @classmethod
    def of_file(cls, path: Path) -> "NonMatedScores":
        """Return the scores that are stored in a gallery's file, and those that are cached for it."""
        stored = cls()
        digest = hashlib.sha256(file_stamp(path).encode()).hexdigest()
        stored._cache_file = cache_folder("galleries") / f"{digest[:_CACHE_NAME_LENGTH]}.json"
        texts = [str(array) for array in read_arrays(path, [ARRAY_NAME]).values()]
        with suppress(OSError, ValueError, TypeError):  # Scores that cannot be read are computed again.
            if stored._cache_file.exists():
                texts.append(stored._cache_file.read_text())
            for text in texts:
                stored._samples |= {key: _Sample(**fields) for key, fields in json.loads(text).items()}
        return stored

    def get(self, key: str) -> list[float] | None:
        """Return the scores in descending order, or None if they have to be computed."""
        sample = self._samples.get(key)
        return None if sample is None else sample.scores

    def put(self, key: str, scores: list[float]) -> None:
        """Keep these scores, which are in descending order."""
        self._samples[key] = _Sample(scores)
        if self._cache_file is not None:
            write_text(self._cache_file, self.as_json())

    def count_changes(self, changed_faces: int, all_faces: int) -> None:
        """Record that faces were added or removed, and drop the scores that are now out of date."""
        self._cache_file = None
        for key, sample in list(self._samples.items()):
            sample.changes += changed_faces
            if sample.changes > _STALE_SHARE * all_faces:
                del self._samples[key]

    def as_json(self) -> str:
        """Return all the scores in the form in which they are stored."""
        return json.dumps({key: vars(sample) for key, sample in self._samples.items()})

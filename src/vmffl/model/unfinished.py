"""The finished blocks of an unfinished `vmffl embed`, from which it continues after an interruption."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from vmffl.embeddings import Embeddings
from vmffl.errors import InputError
from vmffl.files.writing import write_text
from vmffl.model.embedder import Embedder

SkippedRow = list[str]  # An image's name, its status and its problem.

_LOCK = ".lock"
# Only files with such names are ever removed. The second kind is left by a process that was killed.
_OWN_FILE = re.compile(r"([0-9a-f]{64}|\.[0-9a-f]+\.partial)\.(npz|json)")


class FinishedBlocks:
    """A folder with two files for each block of images: its embeddings, and the images that it skipped."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @classmethod
    @contextmanager
    def beside(cls, output: Path) -> Iterator["FinishedBlocks"]:
        """Lock this output's folder against other jobs. It is removed afterwards if it is empty."""
        folder = output.with_name(f"{output.name}.unfinished")
        folder.mkdir(0o700, parents=True, exist_ok=True)  # The output itself may be private.
        lock = FileLock(folder / _LOCK, timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"{output}: another `vmffl embed` is writing this file") from None
        try:
            yield cls(folder)
        finally:
            lock.release()
            with suppress(OSError):
                (folder / _LOCK).unlink(missing_ok=True)
                folder.rmdir()

    def has(self, key: str, model: Embedder) -> bool:
        """Return whether the block is stored, is undamaged, and was embedded by this model."""
        try:
            return not self.has_faces(key) or model.has_made(self.faces(key))
        except (OSError, ValueError, InputError):
            return False

    def put(self, key: str, faces: Embeddings | None, skipped: list[SkippedRow]) -> None:
        """Store a block. `faces` is None if all its images were skipped."""
        if faces is not None:
            faces.save(self._folder / f"{key}.npz")
        # This file is written last, and so marks the block as finished.
        write_text(self._folder / f"{key}.json", json.dumps({"has_faces": bool(faces), "skipped": skipped}))

    def has_faces(self, key: str) -> bool:
        """Return whether any of a block's images could be used."""
        return self._notes(key)["has_faces"]

    def faces(self, key: str) -> Embeddings:
        """Return the embeddings of a block that has faces."""
        return Embeddings.load(self._folder / f"{key}.npz")

    def skipped(self, key: str) -> list[SkippedRow]:
        """Return a block's images that could not be used."""
        return self._notes(key)["skipped"]

    def clear(self) -> None:
        """Remove every block, including those of an earlier job with other settings."""
        for path in self._folder.iterdir():
            if _OWN_FILE.fullmatch(path.name):
                path.unlink()

    def _notes(self, key: str) -> dict:
        return json.loads((self._folder / f"{key}.json").read_bytes())

"""A run's folder: who may write to it, and its log of metrics."""

import json
import logging
import math
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from vmffl.errors import InputError
from vmffl.files import write_text
from vmffl.training.config import TrainConfig

logger = logging.getLogger(__name__)
Record = dict[str, Any]


class FolderInUse(InputError):
    """Another process is training in this folder."""


class RunFolder:
    def __init__(self, path: Path, on_record: Callable[[Record], object] | None = None) -> None:
        self.path, self.best, self._on_record = path, path / "best.safetensors", on_record
        self.config, self.metrics = path / "config.yaml", path / "metrics.jsonl"
        self.model, self.checkpoint = path / "model.safetensors", path / "checkpoint.safetensors"
        self.people, self.report = path / "people.txt", path / "report.html"
        self.bootstrap, self._events = path / "bootstrap.json", path / "tensorboard"
        self._board: Any = None

    @contextmanager
    def claimed(self, resume: bool, overwrite: bool) -> Iterator[None]:
        """Hold the folder against other runs. The system releases the lock even after kill -9."""
        if self.path.is_file():
            raise InputError(f"{self.path} is a file: name a folder for the run")
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise FolderInUse(f"{self.path}: another run is using this folder") from None
        try:
            self._check_free(resume, overwrite)
            yield
        finally:
            if self._board is not None:
                self._board.close()
            lock.release()

    def _check_free(self, resume: bool, overwrite: bool) -> None:
        occupied = any(not entry.name.startswith(".") for entry in self.path.iterdir())
        stopped_early = self.config.exists() and not self.model.exists()
        can_resume = self.checkpoint.exists() or stopped_early
        if resume and occupied and not can_resume:
            raise InputError(f"cannot resume: {self.checkpoint} does not exist")
        if occupied and not (resume or overwrite):
            raise InputError(
                f"{self.path} is not empty: {'go on with --resume, ' if can_resume else ''}"
                "start again with --overwrite, or give another --output"
            )

    def begin(self, config: TrainConfig, people: list[str], step: int) -> None:
        """Drop what came after `step`, and record the run. Called only once every check has passed."""
        kept = [record for record in self.records() if record["step"] <= step] if step else []
        if not step:
            for path in self.model, self.best:  # kept until there is a new model
                if path.exists():
                    path.replace(self._previous(path))
                    logger.info(f"Until this run ends, the earlier model is {self._previous(path)}")
            for path in self.checkpoint, self.report, self.bootstrap:
                path.unlink(missing_ok=True)
            shutil.rmtree(self._events, ignore_errors=True)
        for leftover in self.path.glob(".*.partial.*"):
            leftover.unlink()
        write_text(self.config, as_yaml(config))
        write_text(self.people, "".join(f"{name}\n" for name in people))
        write_text(self.metrics, "".join(json.dumps(record) + "\n" for record in kept))
        if config.run.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(self._events), purge_step=step + 1 if step else None)

    def _previous(self, model: Path) -> Path:
        return model.with_name(f"previous-{model.name}")

    def forget_previous(self) -> None:
        for path in self.model, self.best:
            self._previous(path).unlink(missing_ok=True)

    def refuse_as_input(self, *lists: Path | None) -> None:
        if self.people.resolve() in [path.resolve() for path in lists if path]:
            raise InputError(
                f"{self.people} is a list of this run, which would overwrite it: copy it elsewhere"
            )

    def log(self, record: Record) -> None:
        numbers = {key: value for key, value in record.items() if value is not None and math.isfinite(value)}
        written = dict.fromkeys(record) | numbers
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(written) + "\n")
        if self._on_record is not None:
            self._on_record(written)
        for key in numbers.keys() - {"step"} if self._board is not None else ():
            self._board.add_scalar(key, numbers[key], record["step"])

    def records(self) -> list[Record]:
        text = self.metrics.read_text(encoding="utf-8") if self.metrics.exists() else ""
        # An unended last line was cut short.
        return [json.loads(line) for line in text.split("\n")[:-1] if line]


def as_yaml(config: TrainConfig) -> str:
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)

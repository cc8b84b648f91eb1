"""A run's folder: its files, its lock, its log of metrics, and the report that is made from that log."""

import json
import logging
import math
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from filelock import FileLock, Timeout

from vmffl.curation.reports import write_findings
from vmffl.embeddings import Finding
from vmffl.errors import InputError, setting
from vmffl.files.html import Page
from vmffl.files.writing import check_writable, write_text
from vmffl.model.files import RUN_FILE
from vmffl.training.config import TrainConfig
from vmffl.training.dataset import TrainingData
from vmffl.training.validation import HELD_OUT_LOSS, is_fraction

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

logger = logging.getLogger(__name__)
Record = dict[str, Any]  # One line of metrics.jsonl, as parsed JSON.
_PREVIOUS_MODEL = re.compile(r"previous-(model|best)(-\d+)?\.safetensors")
# These are plotted only if they change during the run.
_TRAINING_CURVES = {
    "lr": "Learning rate",
    "resultant_length": "Mean resultant length of the features (1 = collapsed)",
    "kappa": "κ",
    "noise_rate": "Estimated share of wrong labels",
}


class FolderInUse(InputError):
    """Another process is training in this folder."""


class RunFolder:
    """The paths of a run's files, and the ways to write them."""

    def __init__(self, path: Path, on_record: Callable[[Record], object] | None = None) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.jsonl"
        self.model = path / "model.safetensors"
        self.best = path / "best.safetensors"
        self.checkpoint = path / "checkpoint.safetensors"
        self.people = path / "people.txt"
        self.report = path / "report.html"
        self.bootstrap = path / "bootstrap.json"
        self.findings = path / "findings.csv"
        self._events = path / "tensorboard"
        self._on_record = on_record
        self._board: SummaryWriter | None = None

    @contextmanager
    def claimed(self, resume: bool, overwrite: bool) -> Iterator[None]:
        """Lock the folder against other runs. The system releases the lock even after kill -9."""
        if self.path.is_file():
            raise InputError(f"{self.path} is a file, but the run's output must be a folder")
        check_writable(self.path)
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
            resume_hint = f"{resume_advice()}, " if can_resume else ""
            raise InputError(
                f"{self.path} is not empty. You can {resume_hint}start again with "
                f"{setting('overwrite', True)}, or choose another {setting('output')}"
            )

    def begin(self, config: TrainConfig, people: list[str], step: int) -> None:
        """Drop what came after `step`, and record the run. Call this only once every check has passed."""
        if step == 0:
            kept = []
            self._clear_earlier_run()
            write_text(self.path / RUN_FILE, json.dumps({"version": 2}) + "\n")
        else:
            kept = [record for record in self.records() if record["step"] <= step]
        for leftover in self.path.glob(".*.partial.*"):
            leftover.unlink()
        write_text(self.config, _as_yaml(config.model_dump(mode="json")))
        write_text(self.people, "".join(f"{name}\n" for name in people))
        write_text(self.metrics, "".join(json.dumps(record) + "\n" for record in kept))
        if config.run.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            first_step_to_drop = step + 1 if step > 0 else None
            self._board = SummaryWriter(str(self._events), purge_step=first_step_to_drop)

    def _clear_earlier_run(self) -> None:
        """Delete an earlier run's results. Its models are only set aside, until there is a new one."""
        for path in self.model, self.best:
            if path.exists():
                previous = _set_aside(path, "previous")
                logger.info(f"Until this run ends, the earlier model is kept as {previous}")
        for path in self.checkpoint, self.report, self.bootstrap:
            path.unlink(missing_ok=True)
        self._keep_earlier_findings()
        shutil.rmtree(self._events, ignore_errors=True)

    def forget_previous(self) -> None:
        """Delete the earlier runs' models, which `begin` set aside."""
        for path in self.path.iterdir():
            if _PREVIOUS_MODEL.fullmatch(path.name):
                path.unlink()

    def keep_earlier_best(self) -> None:
        """Rename, and so keep, a best model that this run chose by another metric or on other data."""
        if self.best.exists():
            earlier = _set_aside(self.best, "earlier")
            logger.warning(
                f"{self.best} may have been chosen by another validation.best metric or on other data, "
                f"so that model is kept as {earlier}"
            )

    def save_findings(self, findings: Sequence[Finding]) -> None:
        """Write the images whose labels are probably wrong."""
        self._keep_earlier_findings()
        write_findings(self.findings, findings)

    def _keep_earlier_findings(self) -> None:
        if self.findings.exists():  # Someone may have reviewed and edited them.
            logger.info(f"The earlier findings are kept as {_set_aside(self.findings, 'earlier')}")

    def refuse_as_input(self, *lists: Path | None) -> None:
        """Raise InputError if one of these lists is a file that this run will replace."""
        for output in self.people, self.findings:
            if output.resolve() in [path.resolve() for path in lists if path]:
                raise InputError(
                    f"{output}: this run reads the file as a list, and would overwrite it. "
                    "Copy it to another folder, and use the copy"
                )

    def log(self, record: Record) -> None:
        """Append a line to metrics.jsonl, and pass it to `on_record` and to TensorBoard."""
        numbers = {key: value for key, value in record.items() if value is not None and math.isfinite(value)}
        written = {key: numbers.get(key) for key in record}  # JSON has neither NaN nor infinity.
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(written) + "\n")
        if self._on_record is not None:
            self._on_record(written)
        if self._board is not None:
            for key, value in numbers.items():
                if key != "step":
                    self._board.add_scalar(key, value, record["step"])

    def save_bootstrap(self, draws: Mapping[str, object]) -> None:
        """Write the metrics' bootstrap samples, if there are any."""
        if draws:
            write_text(self.bootstrap, json.dumps(draws))

    def records(self) -> list[Record]:
        """Return every complete line of metrics.jsonl as a dict."""
        if not self.metrics.exists():
            return []
        lines = self.metrics.read_text(encoding="utf-8").split("\n")
        complete_lines = lines[:-1]  # Any text after the last newline was cut short.
        return [json.loads(line) for line in complete_lines if line]


def resume_advice() -> str:
    """Return the words that tell a user how to continue a run."""
    return f"continue with {setting('resume', True)}"


def _set_aside(path: Path, prefix: str) -> Path:
    """Put a prefix before a file's name, and return its new path. A number keeps it from replacing a file."""
    target = path.with_stem(f"{prefix}-{path.stem}")
    number = 1
    while target.exists():
        number += 1
        target = path.with_stem(f"{prefix}-{path.stem}-{number}")
    return path.replace(target)


def _as_yaml(values: object) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def _without_folders(value: object) -> object:
    """Reduce each absolute path to its last name, because a report is made to be shared."""
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_folders(item) for item in value]
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value


def values_by_step(records: list[Record], key: str) -> dict[int, float]:
    """Return a key's last value at each step at which it was measured."""
    return {record["step"]: record[key] for record in records if record.get(key) is not None}


def validation_keys(records: list[Record]) -> list[str]:
    """Return the keys of the measured validation metrics, such as `lfw/accuracy`, in order of appearance."""
    measured = [key for record in records for key, value in record.items() if value is not None]
    return [key for key in dict.fromkeys(measured) if "/" in key]


def results_table(records: list[Record]) -> tuple[list[str], list[list[str]]]:
    """Return a header and rows: each validation metric at the end and, if measured, before training."""
    has_untrained = any(record["step"] == 0 for record in records)
    header = ["", "untrained", "trained"] if has_untrained else ["", "trained"]
    rows = []
    for key in validation_keys(records):
        steps, values = _curve(records, key)
        number_format = ".2%" if is_fraction(key) else ".3f"
        row = [key]
        if has_untrained:
            row.append(format(values[0], number_format) if steps[0] == 0 else "")
        row.append(format(values[-1], number_format))
        rows.append(row)
    return header, rows


def write_report(folder: RunFolder, config: TrainConfig, data: TrainingData, warnings: list[str]) -> None:
    """Write the run's report.html: its data, warnings, results, curves and config."""
    records = folder.records()
    page = Page(f"Training run: {folder.path.name}")
    page.add("p", _description(config, data))
    for warning in warnings:
        page.note(warning)
    header, rows = results_table(records)
    if rows:
        page.table(header, rows)
    _, noise_rates = _curve(records, "noise_rate")
    if noise_rates and folder.findings.exists():
        page.add(
            "p",
            f"An estimated {noise_rates[-1]:.1%} of the labels are wrong. The images whose labels are most "
            f"probably wrong are listed in {folder.findings.name}.",
        )
    page.add("h2", "Curves")
    _plot_curves(page, records, has_held_out=len(data.held_out) > 0)
    page.add("h2", "Config")
    page.add("pre", _as_yaml(_without_folders(config.model_dump(mode="json"))))
    page.save(folder.report)


def _description(config: TrainConfig, data: TrainingData) -> str:
    text = f"The training set has {data.summary} from {_without_folders(config.data.origin)}."
    if data.uses_labels:
        text += (
            f" These {data.classes} are listed in people.txt. The run held out {len(data.held_out):,} images "
            f"of the same {data.classes} and {len(data.unseen):,} images of other {data.classes}."
        )
    else:
        text += f" The run held out {len(data.held_out):,} images."
    if config.teacher.model is not None:
        text += (
            f" The teacher is {config.teacher.model.name}. The agreement is the mean cosine similarity "
            "between the embeddings of the model and those of the teacher."
        )
    return text


def _curve(records: list[Record], key: str) -> tuple[list[int], list[float]]:
    """Return the steps at which a key was logged, and its last value at each."""
    points = values_by_step(records, key)
    return list(points), list(points.values())


def _plot_curves(page: Page, records: list[Record], has_held_out: bool) -> None:
    with page.plot("Loss", "step", "") as axes:
        axes.plot(*_curve(records, "loss"), label="training")
        if has_held_out:
            axes.plot(*_curve(records, HELD_OUT_LOSS.key), "o-", label="held-out images")

    for key, title in _TRAINING_CURVES.items():
        steps, values = _curve(records, key)
        has_changed = len(set(values)) > 1
        if has_changed:
            with page.plot(title, "step", "") as axes:
                axes.plot(steps, values)

    metrics_by_benchmark: dict[str, list[str]] = {}
    for key in validation_keys(records):
        if key != HELD_OUT_LOSS.key:
            benchmark, _, metric = key.partition("/")
            metrics_by_benchmark.setdefault(benchmark, []).append(metric)
    for benchmark, metrics in metrics_by_benchmark.items():
        title = benchmark.replace("$", r"\$")  # Matplotlib reads text between dollar signs as mathematics.
        with page.plot(title, "step", "") as axes:
            for metric in metrics:
                axes.plot(*_curve(records, f"{benchmark}/{metric}"), "o-", label=metric)

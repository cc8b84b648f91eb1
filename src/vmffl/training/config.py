"""Every key of a training config. docs/configuration.md describes them."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Literal, Self

import torch
from pydantic import BeforeValidator, Field, model_validator

from vmffl.data.augment import AugmentSettings
from vmffl.data.demo import DataPath
from vmffl.devices import Precision
from vmffl.devices.launch import cores_for_each_process
from vmffl.evaluation.config import BenchmarkSettings
from vmffl.losses.factory import LOSSES, LossSettings
from vmffl.model import ModelSettings
from vmffl.model.encoder import is_described
from vmffl.published import ModelPath
from vmffl.settings import AbsolutePath, Count, NonNegative, Positive, Seed, Settings, flattened

BelowOne = Annotated[float, Field(ge=0, lt=1)]
_MAX_DEFAULT_WORKERS = 4  # For each training process, unless `data.workers` is set.


class DataSettings(Settings):
    """The `data` section: which images to train on, which to hold out, and how to load them."""

    root: DataPath | None = None
    list: Path | None = None
    aligned: bool | None = None
    include: Path | None = None
    exclude: Path | None = None
    min_images: Count = 1
    held_out: BelowOne = 0
    held_out_people: BelowOne = 0
    balance: Annotated[float, Field(ge=0, le=1)] = 0
    per_person: Count = 1
    cache: bool = True
    workers: Annotated[int, Field(ge=0, le=256)] | None = None

    @property
    def origin(self) -> str:
        """What to call the data in a message."""
        return str(self.root or "the dataset")

    def workers_on(self, device: torch.device) -> int:
        """Return the number of data loader workers for training on this device."""
        if self.workers is not None:
            return self.workers
        if device.type == "cpu":
            return 0  # Training itself uses every core.
        return min(_MAX_DEFAULT_WORKERS, cores_for_each_process())


def _as_sequence(value: object) -> object:
    """Accept a single name, or an empty value, where a list of names is expected."""
    if isinstance(value, str):
        return [value]
    return value or ()


def _as_yaml_text(value: object) -> object:
    """Accept a section where a flag would take that section as text."""
    return json.dumps(value, default=str) if isinstance(value, Mapping) else value


class TeacherSettings(Settings):
    """The `teacher` section: a model whose embeddings the run learns (distillation)."""

    model: ModelPath | None = None
    weight: Positive = 1
    # For another project's ONNX file, as `--preprocessing` takes it.
    preprocessing: Annotated[str | None, BeforeValidator(_as_yaml_text)] = None


class OptimSettings(Settings):
    """The `optim` section: the optimiser, the batch size and the learning rate schedule."""

    name: Literal["sgd", "adamw", "muon"] = "sgd"
    lr: Positive = 0.1
    momentum: Annotated[float, Field(gt=0, lt=1)] = 0.9
    weight_decay: NonNegative = 5e-4
    batch_size: Annotated[int, Field(ge=2)] = 120
    accumulate: Annotated[int, Field(ge=1, le=65_536)] = 1
    epochs: Annotated[int, Field(ge=1, le=10**9)] = 5
    max_steps: Count | None = None
    schedule: Literal["steps", "cosine", "linear"] = "steps"
    milestones: tuple[Positive, ...] = (2, 3, 4)
    warmup_epochs: NonNegative = 0
    warmup_steps: Annotated[int, Field(ge=0, le=10**12)] = 0
    clip: Positive | None = None
    clip_scope: Literal["all", "backbone"] = "all"
    freeze: Annotated[tuple[str, ...], BeforeValidator(_as_sequence)] = ()
    freeze_batch_norm: bool = False
    ema: BelowOne | None = None
    relative: bool = False
    fit_directions: bool = False

    @model_validator(mode="after")
    def _has_one_warmup(self) -> Self:
        if self.warmup_epochs and self.warmup_steps:
            raise ValueError("warmup_epochs and warmup_steps are both set: keep one")
        return self

    def warmup(self, steps_per_epoch: int) -> float:
        """Return the length of the warm-up in steps, whichever unit it was given in."""
        if self.warmup_steps:
            return self.warmup_steps
        return self.warmup_epochs * steps_per_epoch


class RunSettings(Settings):
    """The `run` section: the device, the precision, logging and checkpoints."""

    device: str = "auto"
    precision: Precision = "auto"
    channels_last: bool = True
    compile: Literal[False, "default", "reduce-overhead", "max-autotune"] = False
    log_every: Count = 20
    checkpoint_every: Count = 2000
    tensorboard: bool = False
    sync_batch_norm: bool = False


class ValidationSettings(Settings):
    """The `validation` section: which benchmarks run during training, and how often."""

    benchmarks: tuple[BenchmarkSettings, ...] = ()
    every_epochs: Count = 1
    every_steps: Count | None = None
    untrained: bool = False
    best: str | None = None


class TrainConfig(Settings):
    """A whole training config, with one attribute for each section. `load_config` reads one from YAML."""

    stage: Literal["backbone", "confidence"] = "backbone"
    output: AbsolutePath
    seed: Seed = 0
    init: ModelPath | None = None
    data: DataSettings = DataSettings()
    augment: AugmentSettings = AugmentSettings()
    model: ModelSettings = ModelSettings()
    loss: LossSettings = LossSettings()
    teacher: TeacherSettings = TeacherSettings()
    optim: OptimSettings = OptimSettings()
    run: RunSettings = RunSettings()
    validation: ValidationSettings = ValidationSettings()

    @model_validator(mode="after")
    def _sections_fit_together(self) -> Self:
        self._check_stage()
        self._check_optimizer()
        self._check_loss()
        self._check_teacher()
        return self

    def _check_stage(self) -> None:
        if self.stage == "confidence" and self.init is None:
            raise ValueError("the confidence stage needs a trained model: add init=RUN/model.safetensors")
        if self.stage == "confidence" and self.validation.best:
            raise ValueError(
                "validation.best is for the backbone stage: a head is calibrated only at the end"
            )

    def _check_optimizer(self) -> None:
        if self.optim.relative and self.optim.name != "adamw":
            raise ValueError("optim.relative needs optim.name=adamw, whose steps are all of one size")

    def _check_loss(self) -> None:
        if self.loss.name == "triplet" and self.data.per_person < 2:
            raise ValueError(
                "the triplet loss needs several faces of a person together: add data.per_person=4"
            )
        samples_classes = self.loss.name == "vmf" and self.loss.sample_rate < 1
        if samples_classes and self.optim.name == "adamw":
            raise ValueError("loss.sample_rate below 1 needs optim.name: sgd or muon")
        if self.model.members > 1 and (samples_classes or self.loss.shard):
            other_remedy = "" if self.init else ", or add model.members=1"
            raise ValueError(
                f"loss.shard and loss.sample_rate are for a single network: unset them{other_remedy}"
            )

    def _check_teacher(self) -> None:
        has_teacher = self.teacher.model is not None
        if self.stage == "confidence" and (has_teacher or not self.loss.uses_labels):
            raise ValueError(
                "the confidence stage learns from identities: remove teacher.model and loss.name=none"
            )
        if not has_teacher and not self.loss.uses_labels:
            raise ValueError(
                "with loss.name=none, a teacher is the only target: add teacher.model=sface, or another model"
            )

    @property
    def has_only_built_in_parts(self) -> bool:
        """Whether the backbone and the loss are both vmffl's own, and not from timm or a plugin."""
        return is_described(self.model) and LOSSES.is_built_in(self.loss.name)

    def changes_since(self, earlier: Mapping[str, object], ignored: Collection[str]) -> list[str]:
        """Describe each difference from a stored config, apart from the `ignored` keys and sections."""
        # Ignored sections are not validated, but a config can be invalid without `output` and `init`.
        relevant = {
            key: value for key, value in earlier.items() if key not in ignored or key in ("output", "init")
        }
        # Parsing gives its default to a key that is newer than the stored config.
        stored = self.parse(relevant, "the stored config")
        before = flattened(stored.model_dump(mode="json"))
        now = flattened(self.model_dump(mode="json"))

        changes = []
        for key in before | now:
            section = key.split(".")[0]
            if key in ignored or section in ignored:
                continue
            if before.get(key) != now.get(key):
                changes.append(f"{key} was {before.get(key)}, and is now {now.get(key)}")
        return changes

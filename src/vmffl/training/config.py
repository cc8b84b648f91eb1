"""Every key of a training config. docs/configuration.md describes them."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import (
    BeforeValidator,
    Field,
    model_validator,
)

from vmffl.data.augment import AugmentSettings
from vmffl.data.demo import DataPath
from vmffl.devices import Precision
from vmffl.evaluation.config import BenchmarkSettings
from vmffl.losses.factory import LOSSES, LossSettings
from vmffl.model import ModelSettings
from vmffl.model.encoder import is_described
from vmffl.published import ModelPath
from vmffl.settings import AbsolutePath, Count, NonNegative, Positive, Seed, Settings

BelowOne = Annotated[float, Field(ge=0, lt=1)]


class DataSettings(Settings):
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
        return str(self.root or "the dataset")

    def workers_on(self, device: torch.device) -> int:
        """A CPU that trains has no core to spare."""
        if self.workers is not None or device.type == "cpu":
            return self.workers or 0
        return min(4, (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value or ()


class OptimSettings(Settings):
    name: Literal["sgd", "adamw", "muon"] = "sgd"
    lr: Positive = 0.1
    momentum: Annotated[float, Field(gt=0, lt=1)] = 0.9
    weight_decay: NonNegative = 5e-4
    batch_size: Annotated[int, Field(ge=2)] = 120
    accumulate: Annotated[int, Field(ge=1, le=65_536)] = 1
    epochs: Annotated[int, Field(ge=1, le=10**9)] = 5
    max_steps: Count | None = None
    schedule: Literal["steps", "cosine"] = "steps"
    milestones: tuple[Positive, ...] = (2, 3, 4)
    warmup_epochs: NonNegative = 0
    warmup_steps: Annotated[int, Field(ge=0, le=10**12)] = 0
    clip: Positive | None = None
    freeze: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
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
        """In steps, however it was given."""
        return self.warmup_steps or self.warmup_epochs * steps_per_epoch


class RunSettings(Settings):
    device: str = "auto"
    precision: Precision = "auto"
    channels_last: bool = True
    compile: Literal[False, "default", "reduce-overhead", "max-autotune"] = False
    log_every: Count = 20
    checkpoint_every: Count = 2000
    tensorboard: bool = False
    sync_batch_norm: bool = False


class ValidationSettings(Settings):
    benchmarks: tuple[BenchmarkSettings, ...] = ()
    every_epochs: Count = 1
    every_steps: Count | None = None
    untrained: bool = False
    best: str | None = None


class TrainConfig(Settings):
    stage: Literal["backbone", "confidence"] = "backbone"
    output: AbsolutePath
    seed: Seed = 0
    init: ModelPath | None = None
    data: DataSettings = DataSettings()
    augment: AugmentSettings = AugmentSettings()
    model: ModelSettings = ModelSettings()
    loss: LossSettings = LossSettings()
    optim: OptimSettings = OptimSettings()
    run: RunSettings = RunSettings()
    validation: ValidationSettings = ValidationSettings()

    @model_validator(mode="after")
    def _stage_is_possible(self) -> Self:
        if self.stage == "confidence" and self.init is None:
            raise ValueError("the confidence stage needs a trained model: add init=RUN/model.safetensors")
        if self.stage == "confidence" and self.validation.best:
            raise ValueError(
                "validation.best is for the backbone stage: a head is calibrated only at the end"
            )
        if self.optim.relative and self.optim.name != "adamw":
            raise ValueError("optim.relative needs optim.name=adamw, whose steps are all of one size")
        if self.loss.name == "triplet" and self.data.per_person < 2:
            raise ValueError(
                "the triplet loss needs several faces of a person together: add data.per_person=4"
            )
        samples = self.loss.name == "vmf" and self.loss.sample_rate < 1
        if samples and self.optim.name == "adamw":
            raise ValueError("loss.sample_rate below 1 needs optim.name: sgd or muon")
        if self.model.members > 1 and (samples or self.loss.shard):
            fewer = "" if self.init else ", or add model.members=1"
            raise ValueError(f"loss.shard and loss.sample_rate are for a single network: unset them{fewer}")
        return self

    @property
    def has_only_built_in_parts(self) -> bool:
        return is_described(self.model) and LOSSES.is_built_in(self.loss.name)

    def changes_since(self, earlier: dict[str, Any], ignored: Collection[str]) -> list[str]:
        """How this differs from a stored config, apart from the `ignored` keys and sections."""
        now = dict(_flattened(self.model_dump(mode="json")))
        # Parsed, so that a key which is newer than the stored config has its default.
        earlier = {
            key: value for key, value in earlier.items() if key not in ignored or key in ("output", "init")
        }
        before = dict(_flattened(self.parse(earlier, "the stored config").model_dump(mode="json")))
        return [
            f"{key} was {before.get(key)}, and is now {now.get(key)}"
            for key in before | now
            if now.get(key) != before.get(key) and key not in ignored and key.split(".")[0] not in ignored
        ]


def _flattened(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield from (
            _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
        )

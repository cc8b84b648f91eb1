"""Every key of a training config. docs/configuration.md describes them."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from vmffl.data.augment import AugmentSettings
from vmffl.data.demo import DataPath
from vmffl.devices import Precision
from vmffl.evaluation.config import BenchmarkSettings
from vmffl.model import ModelSettings
from vmffl.settings import AbsolutePath, Settings

BelowOne = Annotated[float, Field(ge=0, lt=1)]


class DataSettings(Settings):
    root: DataPath
    list: Path | None = None
    aligned: bool | None = None
    include: Path | None = None
    exclude: Path | None = None
    min_images: PositiveInt = 1
    held_out: BelowOne = 0
    held_out_people: BelowOne = 0
    balance: Annotated[float, Field(ge=0, le=1)] = 0
    per_person: PositiveInt = 1
    cache: bool = True


class LossSettings(Settings):
    name: Literal["vmf", "softmax", "l2_softmax", "unit_softmax", "center", "triplet"] = "vmf"
    kappa: PositiveFloat | None = None
    learn_kappa: bool = False
    margin: Literal["cosface", "arcface", "adaface", "multiplier"] | None = None
    m: NonNegativeFloat | None = None
    shard: bool = False
    sample_rate: Annotated[float, Field(gt=0, le=1)] = 1
    center_weight: NonNegativeFloat = 0.008
    triplet_margin: NonNegativeFloat = 0.2

    @model_validator(mode="after")
    def _options_fit(self) -> Self:
        unset = {"learn_kappa": False, "margin": None, "m": None, "shard": False, "sample_rate": 1}
        foreign = [f"loss.{key}={json.dumps(off)}" for key, off in unset.items() if getattr(self, key) != off]
        if foreign and self.name != "vmf":
            raise ValueError(
                f"{self.name} lacks options of the vmf loss that are set: add {' '.join(foreign)}"
            )
        if self.margin == "multiplier" and self.m is None:
            raise ValueError("the multiplier margin needs its size, m")
        if self.margin is None and self.m is not None:
            raise ValueError("m is the size of a margin, but no margin is chosen: set both, or m to null")
        return self


class OptimSettings(Settings):
    name: Literal["sgd", "adamw", "muon"] = "sgd"
    lr: PositiveFloat = 0.1
    momentum: Annotated[float, Field(gt=0, lt=1)] = 0.9
    weight_decay: NonNegativeFloat = 5e-4
    batch_size: Annotated[int, Field(ge=2)] = 120
    accumulate: PositiveInt = 1
    epochs: PositiveInt = 5
    max_steps: PositiveInt | None = None
    schedule: Literal["steps", "cosine"] = "steps"
    milestones: tuple[PositiveFloat, ...] = (2, 3, 4)
    warmup_epochs: NonNegativeFloat = 0


class RunSettings(Settings):
    device: str = "auto"
    precision: Precision = "auto"
    channels_last: bool = True
    compile: Literal[False, "default", "reduce-overhead", "max-autotune"] = False
    log_every: PositiveInt = 20
    checkpoint_every: PositiveInt = 2000
    tensorboard: bool = False


class ValidationSettings(Settings):
    benchmarks: tuple[BenchmarkSettings, ...] = ()
    every_epochs: PositiveInt = 1
    every_steps: PositiveInt | None = None
    untrained: bool = False


class TrainConfig(Settings):
    stage: Literal["backbone", "confidence"] = "backbone"
    output: AbsolutePath
    seed: NonNegativeInt = 0
    init: AbsolutePath | None = None
    data: DataSettings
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
        if self.loss.name == "triplet" and self.data.per_person < 2:
            raise ValueError(
                "the triplet loss needs several faces of a person together: add data.per_person=4"
            )
        if self.loss.sample_rate < 1 and self.optim.name == "adamw":
            raise ValueError("loss.sample_rate below 1 needs optim.name: sgd or muon")
        if self.model.members > 1 and (self.loss.shard or self.loss.sample_rate < 1):
            raise ValueError("loss.shard and loss.sample_rate are for a single network: add model.members=1")
        return self

    def changes_since(self, earlier: dict[str, Any], ignored: Collection[str]) -> list[str]:
        """How this differs from a stored config, apart from the `ignored` keys and sections."""
        now = dict(_flattened(self.model_dump(mode="json")))
        # Parsed, so that a key which is newer than the stored config has its default.
        earlier = self.parse(earlier, "the stored config").model_dump(mode="json")
        return [
            f"{key} was {value}, and is now {now[key]}"
            for key, value in _flattened(earlier)
            if now[key] != value and key not in ignored and key.split(".")[0] not in ignored
        ]


def _flattened(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield from (
            _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
        )

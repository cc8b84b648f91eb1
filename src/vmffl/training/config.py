"""Every key of a training config. docs/configuration.md describes them."""

from pathlib import Path
from typing import Annotated, Literal, Self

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
    cache: bool = True


class LossSettings(Settings):
    name: Literal["vmf"] = "vmf"
    kappa: PositiveFloat | None = None
    learn_kappa: bool = False
    margin: Literal["cosface", "arcface", "adaface", "multiplier"] | None = None
    m: NonNegativeFloat | None = None
    shard: bool = False
    sample_rate: Annotated[float, Field(gt=0, le=1)] = 1

    @model_validator(mode="after")
    def _margin_is_complete(self) -> Self:
        if self.margin == "multiplier" and self.m is None:
            raise ValueError("the multiplier margin needs its size, m")
        if self.margin is None and self.m is not None:
            raise ValueError("m is the size of a margin, but no margin is chosen: set both, or m to null")
        return self


class OptimSettings(Settings):
    name: Literal["sgd", "adamw"] = "sgd"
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
        if self.loss.sample_rate < 1 and self.optim.name != "sgd":
            raise ValueError("loss.sample_rate below 1 needs optim.name: sgd")
        return self

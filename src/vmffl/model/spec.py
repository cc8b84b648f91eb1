"""What a model file says about its weights."""

from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PositiveFloat, ValidationInfo, model_validator

from vmffl.backbones import IRESNET_BLOCKS, BackboneSettings
from vmffl.backbones.factory import usual_preprocessing
from vmffl.embeddings.scoring import Rule, Score, Threshold
from vmffl.model.preprocessing import Preprocessing
from vmffl.registry import UNCHECKED
from vmffl.settings import Settings, merged

EXTERNAL = "external"  # in place of a backbone's name


class ModelSettings(Preprocessing):
    backbone: BackboneSettings = BackboneSettings()
    members: Annotated[int, Field(ge=1, le=32)] = 1

    @model_validator(mode="before")
    @classmethod
    def _with_the_backbones_preprocessing(cls, values: Any, info: ValidationInfo) -> Any:
        if not isinstance(values, Mapping) or info.context == UNCHECKED:
            return values
        backbone = values.get("backbone")
        name = backbone.get("name") if isinstance(backbone, Mapping) else getattr(backbone, "name", None)
        if not isinstance(name, str) or (name in IRESNET_BLOCKS and "crop" in values):
            return values  # an IResNet's crop section has always stood alone
        return merged(usual_preprocessing(name), values)

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(**{key: getattr(self, key) for key in Preprocessing.model_fields})

    @classmethod
    def without_backbone(cls, preprocessing: Preprocessing) -> "ModelSettings":
        """For a network that vmffl runs, but could not build."""
        return cls.parse({**dict(preprocessing), "backbone": {"name": EXTERNAL}}, "preprocessing", UNCHECKED)


class LengthKappa(Settings):
    """κ from a feature's length n, for a model without a head: ceiling / (1 + (length / n) ^ power)."""

    ceiling: PositiveFloat
    length: PositiveFloat
    power: PositiveFloat

    def __call__(self, norms: np.ndarray) -> np.ndarray:
        ratio = self.length / norms.astype(np.float64).clip(min=1e-3 * self.length)
        return (self.ceiling / (1 + ratio**self.power)).clip(min=1e-3).astype(np.float32)

    def __str__(self) -> str:
        return f"{self.ceiling:g} / (1 + ({self.length:.4g} / length) ^ {self.power:g})"


class ModelCard(Settings):
    model: ModelSettings
    has_head: bool = False
    unsure_below: float | None = None  # a κ
    threshold: Threshold | None = None
    length_kappa: LengthKappa | None = None
    licence: str | None = None  # of the published weights that it is or began as
    cluster_threshold: float | None = None  # a cosine

    def group_threshold(self) -> float | None:
        """For clusters and audits: stricter than one pair's, since each face is compared with many."""
        if self.cluster_threshold is not None or self.threshold is None or self.threshold.score != "cosine":
            return self.cluster_threshold
        return self.threshold.value + 0.15 * (1 - self.threshold.value)

    @property
    def has_kappa(self) -> bool:
        return self.has_head or self.length_kappa is not None

    def without_program(self) -> dict[str, Any]:
        """As JSON, for keeping with an ONNX graph, which needs no second copy of itself."""
        return self.model_dump(mode="json", exclude={"model": {"backbone": {"program"}}})

    def rule(self, score: Score | None = None, threshold: float | None = None) -> Rule:
        return Rule.of(self.threshold, self.unsure_below, score, threshold)

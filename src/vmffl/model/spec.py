"""What a model file says about its weights."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, ValidationInfo, model_validator

from vmffl.backbones import IRESNET_BLOCKS, BackboneSettings
from vmffl.backbones.factory import usual_preprocessing
from vmffl.embeddings.scoring import Rule, Score, Threshold
from vmffl.model.preprocessing import Preprocessing
from vmffl.registry import UNCHECKED
from vmffl.settings import Settings, merged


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

    @classmethod
    def without_backbone(cls, preprocessing: Preprocessing, name: str = "external") -> "ModelSettings":
        """For a network that vmffl runs, but could not build."""
        return cls.parse({**dict(preprocessing), "backbone": {"name": name}}, name, UNCHECKED)


class ModelCard(Settings):
    model: ModelSettings
    has_head: bool = False
    unsure_below: float | None = None  # a κ
    threshold: Threshold | None = None

    def rule(self, score: Score | None = None, threshold: float | None = None) -> Rule:
        return Rule.of(self.threshold, self.unsure_below, score, threshold)

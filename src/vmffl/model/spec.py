"""What a model file says about its weights."""

from typing import Annotated, Any, Literal

from pydantic import Field

from vmffl.align import CropSettings
from vmffl.backbones import IRESNET_BLOCKS, BackboneSettings
from vmffl.settings import Settings

Mirror = Literal["max", "mean", "none"]
Score = Literal["cosine", "mls"]
Pooling = Literal["mean", "media", "kappa"]


def _usual_crop(earlier: dict[str, Any]) -> CropSettings:
    is_iresnet = "backbone" in earlier and earlier["backbone"].name in IRESNET_BLOCKS
    return CropSettings(template="arcface", color="rgb") if is_iresnet else CropSettings()


class ModelSettings(Settings):
    backbone: BackboneSettings = BackboneSettings()
    crop: CropSettings = Field(default_factory=_usual_crop)
    mirror: Mirror = "max"
    members: Annotated[int, Field(ge=1, le=32)] = 1


class Threshold(Settings):
    """Two faces are one person's when their score is at least `value`."""

    value: float
    score: Score
    pool: Pooling
    origin: str


class ModelCard(Settings):
    model: ModelSettings
    has_head: bool = False
    unsure_below: float | None = None  # a κ
    threshold: Threshold | None = None

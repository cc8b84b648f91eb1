"""What a model file says about its weights."""

from typing import Literal

from vmffl.align import CropSettings
from vmffl.backbones import BackboneSettings
from vmffl.settings import Settings

Mirror = Literal["max", "mean", "none"]
Score = Literal["cosine", "mls"]
Pooling = Literal["mean", "media", "kappa"]


class ModelSettings(Settings):
    backbone: BackboneSettings = BackboneSettings()
    crop: CropSettings = CropSettings()
    mirror: Mirror = "max"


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

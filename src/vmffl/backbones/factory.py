from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from vmffl.backbones.base import Backbone
from vmffl.backbones.res27 import Activation, BatchNorm, Padding, Res27
from vmffl.errors import InputError
from vmffl.settings import Settings


class BackboneSettings(Settings):
    name: Literal["res27"] = "res27"
    dim: Annotated[int, Field(ge=2, le=4096)] = 512
    width: PositiveInt = 32
    blocks: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1, max_length=6)] = (1, 2, 5, 3)
    activation: Activation = "prelu"
    padding: Padding = "same"
    batch_norm: BatchNorm = "none"
    downsample: Annotated[int, Field(ge=1, le=8)] = 1


def create_backbone(settings: BackboneSettings, input_shape: tuple[int, int, int] = (1, 112, 96)) -> Backbone:
    """`input_shape` is channels, height and width."""
    try:
        return Res27(input_shape, **settings.model_dump(exclude={"name"}))
    except ValueError as error:
        raise InputError(f"backbone: {error}") from None

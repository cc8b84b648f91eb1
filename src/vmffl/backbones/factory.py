from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from vmffl.backbones.base import Backbone
from vmffl.backbones.casianet import CasiaNet
from vmffl.backbones.iresnet import IRESNET_BLOCKS, IResNet
from vmffl.backbones.layers import Activation, BatchNorm
from vmffl.backbones.res27 import Padding, Res27
from vmffl.errors import InputError
from vmffl.settings import Settings

_NETWORKS: dict[str, Callable[..., Backbone]] = {
    "res27": Res27,
    "casianet": CasiaNet,
    **{name: partial(IResNet, blocks=blocks) for name, blocks in IRESNET_BLOCKS.items()},
}


class BackboneSettings(Settings):
    """An option that is None is as the network was published."""

    name: Literal["res27", "casianet", "iresnet18", "iresnet50", "iresnet100"] = "res27"
    dim: Annotated[int, Field(ge=2, le=4096)] | None = None
    width: PositiveInt | None = None
    blocks: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1, max_length=6)] | None = None
    activation: Activation | None = None
    padding: Padding | None = None
    batch_norm: BatchNorm | None = None
    downsample: Annotated[int, Field(ge=1, le=8)] | None = None
    strided: NonNegativeInt | None = None
    dropout: Annotated[float, Field(ge=0, lt=1)] | None = None

    def options(self) -> dict[str, Any]:
        """Every option that this network has, with its value."""
        _, *known = signature(_NETWORKS[self.name]).parameters.values()
        return {p.name: p.default if getattr(self, p.name) is None else getattr(self, p.name) for p in known}

    @model_validator(mode="after")
    def _options_exist(self) -> Self:
        if foreign := sorted(self.model_dump(exclude={"name"}, exclude_none=True).keys() - self.options()):
            raise ValueError(f"{self.name} has no option {' or '.join(foreign)}: leave out or set to null")
        return self


def create_backbone(settings: BackboneSettings, input_shape: tuple[int, int, int] = (1, 112, 96)) -> Backbone:
    """`input_shape` is channels, height and width."""
    try:
        return _NETWORKS[settings.name](input_shape, **settings.options())
    except ValueError as error:
        raise InputError(f"backbone: {error}") from None

"""From a picture to a network's input: one description for training, models and ONNX."""

import logging
from pathlib import Path
from typing import Any, Literal, Self

import torch
from pydantic import PositiveFloat, model_validator
from torch import Tensor, nn

from vmffl.align import CropSettings
from vmffl.errors import InputError
from vmffl.settings import Settings, parse_yaml, read_yaml

logger = logging.getLogger(__name__)
MirrorMerge = Literal["max", "mean", "none"]
HALF_WHITE = 127.5


class Preprocessing(Settings):
    """A network gets (pixel − mean) / std, with pixels from 0 to 255, as (N, channels, height, width)."""

    crop: CropSettings = CropSettings()
    channel_order: Literal["rgb", "bgr"] = "rgb"
    # One number, or one a channel in the network's order. A grey crop takes their average.
    mean: float | tuple[float, float, float] = HALF_WHITE
    std: PositiveFloat | tuple[PositiveFloat, PositiveFloat, PositiveFloat] = HALF_WHITE
    mirror: MirrorMerge = "max"
    output: str | None = None  # which is the embedding, of an ONNX file with several

    @model_validator(mode="after")
    def _is_in_pixels(self) -> Self:
        if max(self.std if isinstance(self.std, tuple) else [self.std]) < 1:
            logger.warning(f"std is {self.std}, but pixels run from 0 to 255: multiply mean and std by 255")
        return self

    @property
    def input_shape(self) -> tuple[int, int, int]:
        height, width, channels = self.crop.shape
        return channels, height, width

    def with_crop(self, **changes: Any) -> Self:
        return self.model_copy(update={"crop": CropSettings.parse({**dict(self.crop), **changes}, "crop")})

    def as_stated(self) -> dict[str, Any]:
        """The flat form that `stated` reads."""
        is_bgr = self.channel_order == "bgr" and self.crop.color == "rgb"
        crop = self.crop.model_dump(include={"template", "size", "color"}, exclude_none=True)
        return (
            crop
            | ({"color": "bgr"} if is_bgr else {})
            | self.model_dump(include={"mean", "std", "mirror", "output"}, exclude_none=True)
        )


_ARCFACE = {"template": "arcface", "color": "rgb", "mirror": "mean"}


def stated(preprocessing: str | dict[str, Any] | Preprocessing) -> Preprocessing:
    """`arcface`, or what differs from that: as YAML text, a file or a dict, with no sections."""
    if isinstance(preprocessing, Preprocessing):
        return preprocessing
    if not isinstance(preprocessing, str):
        changes = preprocessing
    elif preprocessing.lower() == "arcface":
        changes = {}
    elif preprocessing.lstrip().startswith("{"):
        changes = parse_yaml(preprocessing, "preprocessing")
    elif Path(preprocessing).exists():
        changes = read_yaml(Path(preprocessing))
    else:
        raise InputError(
            f"preprocessing '{preprocessing}' is not arcface, a file, or text such as '{{color: bgr}}'"
        )
    values = _ARCFACE | changes
    values["color"] = str(values["color"]).lower()  # model cards write RGB and BGR
    if values["color"] == "bgr":
        values |= {"color": "rgb", "channel_order": "bgr"}
    crop = {key: values.pop(key) for key in CropSettings.model_fields if key in values}
    return Preprocessing.parse({"crop": CropSettings.parse(crop, "preprocessing"), **values}, "preprocessing")


def to_input(pixels: Tensor) -> Tensor:
    """(N, H, W, C) uint8 crops as (N, C, H, W) floats in [-1, 1]: what augmentation and encoders take."""
    return pixels.permute(0, 3, 1, 2).float().sub_(HALF_WHITE).div_(HALF_WHITE)


def to_pixels(images: Tensor) -> Tensor:
    return (images * HALF_WHITE + HALF_WHITE).round().byte().permute(0, 2, 3, 1).contiguous()


class Normalise(nn.Module):
    """From `to_input`'s RGB in [-1, 1] to what the network was trained on."""

    scale: Tensor
    shift: Tensor

    def __init__(self, settings: Preprocessing) -> None:
        super().__init__()
        self.reverses = settings.channel_order == "bgr"
        self.rescales = not settings.mean == settings.std == HALF_WHITE
        mean, std = (
            torch.tensor(values, dtype=torch.float32, device="cpu").view(1, -1, 1, 1)
            for values in (settings.mean, settings.std)
        )
        if settings.crop.color == "grey":
            mean, std = mean.mean(1, keepdim=True), std.mean(1, keepdim=True)
        self.register_buffer("scale", HALF_WHITE / std, persistent=False)
        self.register_buffer("shift", (HALF_WHITE - mean) / std, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        images = images.flip(1) if self.reverses else images
        return (
            images * self.scale.to(images.device) + self.shift.to(images.device) if self.rescales else images
        )

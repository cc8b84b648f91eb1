"""From an image to a network's input: one description for training, models and ONNX."""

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
HALF_WHITE = 127.5  # Half of the largest pixel value. As mean and std, it maps pixels to [-1, 1].


class Preprocessing(Settings):
    """How an image becomes a network's input.

    The network gets (pixel − mean) / std, with pixels from 0 to 255, as (N, channels, height, width).
    """

    crop: CropSettings = CropSettings()
    channel_order: Literal["rgb", "bgr"] = "rgb"
    # One number, or one for each channel in the network's order. A grey crop takes their average.
    mean: float | tuple[float, float, float] = HALF_WHITE
    std: PositiveFloat | tuple[PositiveFloat, PositiveFloat, PositiveFloat] = HALF_WHITE
    mirror: MirrorMerge = "max"  # How the features of an image and of its horizontal flip are merged.
    output: str | None = None  # The output that is the embedding, in an ONNX file with several.

    @model_validator(mode="after")
    def _warn_if_not_in_pixels(self) -> Self:
        largest_std = max(self.std) if isinstance(self.std, tuple) else self.std
        if largest_std < 1:
            logger.warning(f"std is {self.std}, but pixels run from 0 to 255: multiply mean and std by 255")
        return self

    @property
    def input_shape(self) -> tuple[int, int, int]:
        """The channels, height and width of one input."""
        height, width, channels = self.crop.shape
        return channels, height, width

    def with_crop(self, **changes: object) -> Self:
        """Return a copy in which these keys of `crop` are changed."""
        crop = CropSettings.parse({**dict(self.crop), **changes}, "crop")
        return self.model_copy(update={"crop": crop})

    def as_stated(self) -> dict[str, Any]:
        """Return the flat form that `stated` reads."""
        values = self.crop.model_dump(include={"template", "size", "color"}, exclude_none=True)
        if self.channel_order == "bgr" and self.crop.color == "rgb":
            values["color"] = "bgr"
        return values | self.model_dump(include={"mean", "std", "mirror", "output"}, exclude_none=True)


_ARCFACE = {"template": "arcface", "color": "rgb", "mean": HALF_WHITE, "std": HALF_WHITE, "mirror": "mean"}


def stated(
    preprocessing: str | dict[str, Any] | Preprocessing, defaults: dict[str, Any] | None = None
) -> Preprocessing:
    """Parse the preprocessing that a user states for another project's model.

    It is the word `arcface`, or the keys that differ from ArcFace's, as YAML text, a YAML file or a dict.
    The form is flat: the keys of `crop` stand beside the others, and `color` may also be `bgr`.
    `defaults`, in the same form, replaces ArcFace's values for the keys that are not stated.
    """
    if isinstance(preprocessing, Preprocessing):
        return preprocessing
    changes = _read_changes(preprocessing) if isinstance(preprocessing, str) else preprocessing
    values = _ARCFACE | (defaults or {}) | changes
    values["color"] = str(values["color"]).lower()  # Published model cards write RGB and BGR.
    if values["color"] == "bgr":
        values["color"] = "rgb"
        values.setdefault("channel_order", "bgr")
    crop_values = {key: values.pop(key) for key in CropSettings.model_fields if key in values}
    crop = CropSettings.parse(crop_values, "preprocessing")
    return Preprocessing.parse({"crop": crop, **values}, "preprocessing")


def _read_changes(text: str) -> dict[str, Any]:
    """Return the keys that the text states."""
    if text.lower() == "arcface":
        return _ARCFACE
    if text.lstrip().startswith("{"):
        return parse_yaml(text, "preprocessing")
    if Path(text).exists():
        return read_yaml(Path(text))
    raise InputError(f"preprocessing '{text}' is not arcface, a file, or text such as '{{color: bgr}}'")


def to_input(pixels: Tensor) -> Tensor:
    """Convert (N, H, W, C) uint8 crops to (N, C, H, W) floats in [-1, 1], for augmentation and encoders."""
    return pixels.permute(0, 3, 1, 2).float().sub_(HALF_WHITE).div_(HALF_WHITE)


def to_pixels(images: Tensor) -> Tensor:
    """Convert (N, C, H, W) floats in [-1, 1] back to (N, H, W, C) uint8 crops."""
    pixels = (images * HALF_WHITE + HALF_WHITE).round().byte()
    return pixels.permute(0, 2, 3, 1).contiguous()


class Normalise(nn.Module):
    """The conversion from `to_input`'s RGB in [-1, 1] to the input that a network was trained on."""

    scale: Tensor
    shift: Tensor

    def __init__(self, settings: Preprocessing) -> None:
        super().__init__()
        self.reverses = settings.channel_order == "bgr"
        self.rescales = settings.mean != HALF_WHITE or settings.std != HALF_WHITE
        mean = _per_channel(settings.mean)
        std = _per_channel(settings.std)
        if settings.crop.color == "grey":
            mean = mean.mean(1, keepdim=True)
            std = std.mean(1, keepdim=True)
        self.register_buffer("scale", HALF_WHITE / std, persistent=False)
        self.register_buffer("shift", (HALF_WHITE - mean) / std, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """Convert (N, C, H, W) images."""
        if self.reverses:
            images = images.flip(1)
        if self.rescales:
            images = images * self.scale.to(images.device) + self.shift.to(images.device)
        return images


def _per_channel(values: float | tuple[float, ...]) -> Tensor:
    """Return one number, or one for each channel, as a tensor that broadcasts over (N, C, H, W)."""
    return torch.tensor(values, dtype=torch.float32, device="cpu").view(1, -1, 1, 1)

"""From an image to a network's input: one description for training, models and ONNX."""

import logging
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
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

    The face is cropped first. The network then receives (pixel − mean) / std, where pixel values run from 0
    to 255, as a tensor of shape (N, channels, height, width).

    Attributes:
        crop: How a face is detected, aligned and cropped. In a config, IResNets, MobileFaceNet and timm
            backbones change the defaults to `template: arcface` and `color: rgb`.
        channel_order: The order in which the network receives the colour channels: `rgb` (red first) or `bgr`
            (blue first). It has no effect on grey crops.
        mean: The value that is subtracted from each pixel, on the scale from 0 to 255. Give one number, or a
            list of three in the network's channel order; a grey crop uses their average. In a config, a timm
            backbone defaults to its own mean.
        std: The standard deviation that each pixel is divided by after the mean is subtracted, on the scale
            from 0 to 255. Give one number, or a list of three in the network's channel order; a grey crop
            uses their average. In a config, a timm backbone defaults to its own standard deviation.
        mirror: How the unit-length features of a crop and of its horizontal flip are merged into one
            embedding. `max` takes their element-wise maximum, and `mean` takes their average. `none` does not
            embed the flipped crop, which halves the network's work.
        output: The name of the output that holds the embedding, in another project's ONNX file with several
            outputs. It is needed unless their names and shapes single one out. In a model that was
            imported from ONNX it is only a record.

    Example:
        >>> from vmffl.model import Preprocessing
        >>> preprocessing = Preprocessing(crop={"template": "arcface", "color": "rgb"}, mean=0, std=255)
        >>> preprocessing.input_shape
        (3, 112, 112)
        >>> preprocessing.with_crop(template="112x96", color="grey").input_shape
        (1, 112, 96)
    """

    crop: CropSettings = CropSettings()
    channel_order: Literal["rgb", "bgr"] = "rgb"
    mean: float | tuple[float, float, float] = HALF_WHITE
    std: PositiveFloat | tuple[PositiveFloat, PositiveFloat, PositiveFloat] = HALF_WHITE
    mirror: MirrorMerge = "max"
    output: str | None = None

    @model_validator(mode="after")
    def _warn_if_not_in_pixels(self) -> Self:
        largest_std = max(self.std) if isinstance(self.std, tuple) else self.std
        if largest_std < 1:
            logger.warning(
                f"std is {self.std}, but pixel values run from 0 to 255. If mean and std are meant for "
                "values from 0 to 1, multiply both by 255"
            )
        return self

    @property
    def input_shape(self) -> tuple[int, int, int]:
        """The shape of one input to the network: (channels, height, width)."""
        height, width, channels = self.crop.shape
        return channels, height, width

    def with_crop(self, **changes: object) -> Self:
        """Return a copy with different crop settings.

        Args:
            **changes: New values for keys of `crop`, such as `detector="yunet"`.

        Returns:
            The changed copy.

        Raises:
            InputError: A key is unknown, or a value is invalid.
        """
        crop = CropSettings.parse({**dict(self.crop), **changes}, "crop")
        return self.model_copy(update={"crop": crop})

    def as_stated(self) -> dict[str, Any]:
        """Return the preprocessing in the flat form that `FaceModel.from_module` and `--preprocessing` take.

        Returns:
            A dictionary with `template`, `color`, `mean`, `std` and `mirror`, and with `size` and `output` if
            they are set. `color` is "bgr" for colour crops in BGR order. The detector and the choice of face
            are not included.
        """
        values = self.crop.model_dump(include={"template", "size", "color"}, exclude_none=True)
        if self.channel_order == "bgr" and self.crop.color == "rgb":
            values["color"] = "bgr"
        return values | self.model_dump(include={"mean", "std", "mirror", "output"}, exclude_none=True)


_ARCFACE = {"template": "arcface", "color": "rgb", "mean": HALF_WHITE, "std": HALF_WHITE, "mirror": "mean"}


def stated(
    preprocessing: str | dict[str, Any] | Preprocessing, defaults: dict[str, Any] | None = None
) -> Preprocessing:
    """Parse the preprocessing that a user gives for another project's model.

    It is the word `arcface`, or the keys that differ from ArcFace's, as YAML text, a YAML file or a dict.
    The form is flat: the keys of `crop` are on the same level as the others, and `color` may also be `bgr`.
    `defaults`, in the same form, replaces ArcFace's values for the keys that are not given.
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
    """Return the keys and values that the text sets."""
    if text.lower() == "arcface":
        return _ARCFACE
    if text.lstrip().startswith("{"):
        return parse_yaml(text, "preprocessing")
    if Path(text).exists():
        return read_yaml(Path(text))
    raise InputError(
        f"preprocessing '{text}': expected arcface, the path of a YAML file, or YAML text such as '{{color: "
        "bgr}'"
    )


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
        mean = _per_channel(settings.mean, settings)
        std = _per_channel(settings.std, settings)
        self.register_buffer("scale", HALF_WHITE / std, persistent=False)
        self.register_buffer("shift", (HALF_WHITE - mean) / std, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """Convert (N, C, H, W) images."""
        if self.reverses:
            images = images.flip(1)
        if self.rescales:
            images = images * self.scale.to(images.device) + self.shift.to(images.device)
        return images


def normalised(pixels: np.ndarray, settings: Preprocessing) -> np.ndarray:
    """Convert (N, H, W, C) uint8 crops to a network's (N, C, H, W) input, as `to_input` and `Normalise` do.

    This is for onnxruntime, whose cores torch's threads would keep busy for a while after each operation.
    """
    images = pixels.transpose(0, 3, 1, 2)
    if settings.channel_order == "bgr":
        images = images[:, ::-1]
    mean = _per_channel(settings.mean, settings).numpy()
    std = _per_channel(settings.std, settings).numpy()
    return (np.ascontiguousarray(images, np.float32) - mean) / std


def _per_channel(values: float | tuple[float, ...], settings: Preprocessing) -> Tensor:
    """Return one number, or one for each channel, as a tensor that broadcasts over (N, C, H, W)."""
    tensor = torch.tensor(values, dtype=torch.float32, device="cpu").view(1, -1, 1, 1)
    return tensor.mean(1, keepdim=True) if settings.crop.color == "grey" else tensor

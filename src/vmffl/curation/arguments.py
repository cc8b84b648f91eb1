"""The arguments that `cluster` and `audit` share, and the defaults that a model gives them."""

import os
from numbers import Real
from typing import TYPE_CHECKING

import torch

from vmffl.devices.hardware import choose_device
from vmffl.embeddings import Embeddings
from vmffl.errors import InputError, setting

if TYPE_CHECKING:
    from vmffl.model import FaceModel


def choose_threshold(threshold: float | None, model: "FaceModel | None") -> float:
    """Return the given threshold after checking it, or else the model's threshold for clusters."""
    if isinstance(model, str | os.PathLike):
        raise InputError(f"model must be a FaceModel, not a name or a path. Use FaceModel.load('{model}')")
    if threshold is None and model is not None:
        threshold = model.card.group_threshold()
    if threshold is None:
        raise InputError(
            f"there is no threshold. Give {setting('threshold')}, a cosine somewhat higher than the 1:1 "
            "threshold, or use a model that has one from `vmffl eval ... --store-threshold`"
        )
    if not is_between(threshold, -1, 1):
        raise InputError(f"threshold must be a cosine from -1 to 1, not {threshold!r}")
    return float(threshold)


def is_between(value: object, low: float, high: float) -> bool:
    """Return whether the value is a number from `low` to `high`. NaN is not."""
    return isinstance(value, Real) and not isinstance(value, bool) and low <= float(value) <= high


def device_for(device: str | torch.device | None, model: "FaceModel | None") -> torch.device:
    """Return the given device, or else the model's, or else the best one."""
    if device is None and model is not None:
        return model.device
    return choose_device("auto" if device is None else device)


def check_model(faces: Embeddings, model: "FaceModel | None", origin: object) -> None:
    """Refuse faces that another model made. The message starts with `origin`."""
    if model is not None and not model.has_made(faces):
        raise InputError(
            f"{origin}: these embeddings are not this model's. Use the model that made them, or embed the "
            "images again"
        )


def refuse_path(value: object, argument: str) -> None:
    """Refuse a path that was given in place of embeddings."""
    if isinstance(value, str | os.PathLike):
        raise InputError(
            f"{argument} is a path, '{value}'. Read an .npz file with Embeddings.load(path), or embed "
            "images with model.embed(path)"
        )

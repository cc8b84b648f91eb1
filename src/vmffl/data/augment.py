"""Augmentation of whole batches on the training device.

It is a pure function of the images and one row of uniform draws for each, so a face is changed the same
way whichever process or part of a batch it lands in.
"""

import math
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from vmffl.data.degrade import KINDS, cover, degrade
from vmffl.settings import Settings

Share = Annotated[float, Field(ge=0, le=1)]
_DRAWS = {"mirror": 1, "geometry": 4, "lighting": 4, "erase": 6, "degrade": 6}


class AugmentSettings(Settings):
    mirror: bool = True
    shift: Share = 0
    rotate: Annotated[float, Field(ge=0, le=180)] = 0
    zoom: Share = 0
    lighting: Share = 0
    erase: Share = 0
    degrade: Share = 0


def random_draws(seed: int, step: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, 1, step]).random((count, sum(_DRAWS.values())), np.float32)


def augment(images: Tensor, draws: Tensor, settings: AugmentSettings) -> Tensor:
    """`images` is (N, C, H, W) in [-1, 1]; `draws` is from `random_draws`, on the same device."""
    mirror, geometry, lighting, erase, damage = draws.split(list(_DRAWS.values()), dim=1)
    mirrored = (mirror[:, 0] < 0.5 * settings.mirror).to(images.dtype)
    if settings.shift or settings.rotate or settings.zoom:
        images = _move(images, 2 * geometry - 1, 1 - 2 * mirrored, settings)
    elif settings.mirror:
        images = images.lerp(images.flip(-1), mirrored.view(-1, 1, 1, 1))
    if settings.lighting:
        images = _relight(images, (2 * lighting - 1) * settings.lighting)
    if settings.erase:
        images = cover(images, (0.15 + 0.35 * erase[:, 1:3]) * (erase[:, :1] < settings.erase), erase[:, 3:])
    if settings.degrade:
        severity = damage[:, 1] * (damage[:, 0] < settings.degrade)
        images = degrade(images, (damage[:, 2] * len(KINDS)).floor(), severity, damage[:, 3:])
    return images


def _centres(length: int, device: torch.device) -> Tensor:
    """Pixel centres, where the image's edges are −1 and 1."""
    return torch.linspace(1 / length - 1, 1 - 1 / length, length, device=device)


def _move(images: Tensor, amounts: Tensor, facing: Tensor, settings: AugmentSettings) -> Tensor:
    height, width = images.shape[-2:]
    angle, scale = amounts[:, 0] * math.radians(settings.rotate), (amounts[:, 1] * settings.zoom).exp()
    cos, sin = scale * angle.cos(), scale * angle.sin()
    by_column = torch.stack([cos * facing, sin * facing * width / height], dim=1)
    by_row = torch.stack([-sin * height / width, cos], dim=1)
    first_row = (
        _centres(width, images.device)[:, None] * by_column[:, None]
        + 2 * settings.shift * amounts[:, None, 2:]
    )
    # Built with x and y interleaved along a row: a last dimension of 2 would not be vectorised.
    steps = by_row.repeat(1, width)[:, None]
    grid = torch.addcmul(first_row.flatten(1)[:, None], _centres(height, images.device)[:, None], steps)
    return F.grid_sample(images, grid.view(-1, height, width, 2), padding_mode="border", align_corners=False)


def _relight(images: Tensor, amounts: Tensor) -> Tensor:
    """Contrast, brightness, and light that falls from one side."""
    contrast, brightness, down, across = amounts.T.reshape(4, -1, 1, 1, 1)
    rows, columns = (_centres(length, images.device) for length in images.shape[-2:])
    light = (brightness + down / 2 * rows[:, None]) + across * columns
    return torch.addcmul(light, images, contrast.exp()).clamp_(-1, 1)

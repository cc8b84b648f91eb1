"""Augmentation of whole batches on the training device.

It is a pure function of the images and one row of uniform random numbers for each, so an image is changed in
the same way whichever process or micro-batch it is in.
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

# How many of an image's random numbers each step takes, in order.
_DRAW_COUNTS = {"flip": 1, "geometry": 4, "lighting": 4, "erase": 6, "degrade": 6}
_RANDOM_STREAM = 1  # This keeps the numbers independent of the sampler's, which has the same seed.
# Each side of an erased rectangle is from 15% to 50% of the image's.
_SMALLEST_ERASED_SIDE = 0.15
_ERASED_SIDE_RANGE = 0.35


class AugmentSettings(Settings):
    """Random changes to the training images (data augmentation).

    The changes are chosen separately for each image at each step. A value of 0 switches a change off.

    Attributes:
        mirror: If `true`, each image is flipped horizontally with a probability of 0.5.
        shift: The largest horizontal and vertical shift, as a fraction of the crop's width and height, from
            0 to 1.
        rotate: The largest rotation in either direction, in degrees, from 0 to 180.
        zoom: The largest change of scale, from 0 to 1. The scale factor lies between exp(−zoom) and
            exp(zoom), so 0.1 makes a face up to about 10% larger or smaller.
        lighting: The strength of the changes in contrast, in brightness and in light from one side, from 0
            to 1.
        erase: The probability that a grey rectangle is painted over an image (random erasing). Each side of
            the rectangle is from 15% to 50% of the crop's side.
        degrade: The probability that an image is blurred, reduced in resolution or occluded. One of the
            three is chosen at random, with a random severity.
    """

    mirror: bool = True
    shift: Share = 0
    rotate: Annotated[float, Field(ge=0, le=180)] = 0
    zoom: Share = 0
    lighting: Share = 0
    erase: Share = 0
    degrade: Share = 0


def random_draws(seed: int, step: int, count: int) -> np.ndarray:
    """Return a row of uniform numbers in [0, 1) for each of a step's `count` images."""
    generator = np.random.default_rng([seed, _RANDOM_STREAM, step])
    return generator.random((count, sum(_DRAW_COUNTS.values())), np.float32)


def augment(images: Tensor, draws: Tensor, settings: AugmentSettings) -> Tensor:
    """Augment `images`, (N, C, H, W) in [-1, 1]. `draws` is from `random_draws`, on the same device."""
    flip, geometry, lighting, erasure, degradation = draws.split(list(_DRAW_COUNTS.values()), dim=1)
    flip_probability = 0.5 if settings.mirror else 0.0
    flipped = (flip[:, 0] < flip_probability).to(images.dtype)  # 1 or 0 for each image.
    if settings.shift or settings.rotate or settings.zoom:
        images = _warp(images, _signed(geometry), flipped, settings)
    elif settings.mirror:
        images = images.lerp(images.flip(-1), flipped.view(-1, 1, 1, 1))
    if settings.lighting:
        images = _relight(images, _signed(lighting) * settings.lighting)
    if settings.erase:
        images = _erase_some(images, erasure, settings.erase)
    if settings.degrade:
        images = _degrade_some(images, degradation, settings.degrade)
    return images


def _signed(draws: Tensor) -> Tensor:
    """Map [0, 1) to [-1, 1)."""
    return 2 * draws - 1


def _pixel_centres(length: int, device: torch.device) -> Tensor:
    """Return the positions of the pixels along an axis whose edges are −1 and 1."""
    return torch.linspace(1 / length - 1, 1 - 1 / length, length, device=device)


def _warp(images: Tensor, amounts: Tensor, flipped: Tensor, settings: AugmentSettings) -> Tensor:
    """Rotate, zoom, shift and flip in one resampling. `amounts` is (N, 4): angle, zoom, x and y."""
    height, width = images.shape[-2:]
    angle = amounts[:, 0] * math.radians(settings.rotate)
    scale = (amounts[:, 1] * settings.zoom).exp()
    shift = 2 * settings.shift * amounts[:, None, 2:]  # An image is 2 wide in these coordinates.
    x_sign = 1 - 2 * flipped
    cos = scale * angle.cos()
    sin = scale * angle.sin()

    # How the sampled (x, y) changes along a row of the output, and down a column.
    across = torch.stack([cos * x_sign, sin * x_sign * width / height], dim=1)
    down = torch.stack([-sin * height / width, cos], dim=1)
    middle_row = _pixel_centres(width, images.device)[:, None] * across[:, None] + shift
    # The grid is built with x and y interleaved along a row: a last dimension of 2 would not be vectorised.
    grid = torch.addcmul(
        middle_row.flatten(1)[:, None],
        _pixel_centres(height, images.device)[:, None],
        down.repeat(1, width)[:, None],
    )
    return F.grid_sample(images, grid.view(-1, height, width, 2), padding_mode="border", align_corners=False)


def _relight(images: Tensor, amounts: Tensor) -> Tensor:
    """Change the contrast and brightness, and add light that falls from one side."""
    log_contrast, brightness, down, across = amounts.T.reshape(4, -1, 1, 1, 1)
    height, width = images.shape[-2:]
    rows = _pixel_centres(height, images.device)
    columns = _pixel_centres(width, images.device)
    light = (brightness + down / 2 * rows[:, None]) + across * columns
    return torch.addcmul(light, images, log_contrast.exp()).clamp_(-1, 1)


def _erase_some(images: Tensor, draws: Tensor, probability: float) -> Tensor:
    is_chosen = draws[:, :1] < probability
    sides = _SMALLEST_ERASED_SIDE + _ERASED_SIDE_RANGE * draws[:, 1:3]
    return cover(images, torch.where(is_chosen, sides, 0), position=draws[:, 3:])


def _degrade_some(images: Tensor, draws: Tensor, probability: float) -> Tensor:
    is_chosen = draws[:, 0] < probability
    severity = torch.where(is_chosen, draws[:, 1], 0)
    kinds = (draws[:, 2] * len(KINDS)).floor()
    return degrade(images, kinds, severity, position=draws[:, 3:])

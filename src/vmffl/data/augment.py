"""Augmentation and degradation of whole batches, on the training device.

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

from vmffl.settings import Settings

KINDS = ("blur", "low_resolution", "occlusion")
# What a severity of 1 means for each kind.
_WIDEST_BLUR = 6.0  # The Gaussian's standard deviation, in pixels of the crop.
_COARSEST_PIXEL = 12.0  # The side of a low-resolution pixel, in pixels of the crop.
_LARGEST_OCCLUSION = 0.75  # As a fraction of each side.

_NARROWEST_BLUR = 0.01  # This avoids dividing by zero.
_LOWEST_LOG_WEIGHT = -30  # A floor for the tails, so that their weights do not underflow.

# How many of an image's random numbers each step takes, in order.
_DRAW_COUNTS = {"flip": 1, "geometry": 4, "lighting": 4, "erase": 6, "degrade": 6}
_RANDOM_STREAM = 1  # This keeps the numbers independent of the sampler's, which has the same seed.
# Each side of an erased rectangle is from 15% to 50% of the image's.
_SMALLEST_ERASED_SIDE = 0.15
_ERASED_SIDE_RANGE = 0.35

Share = Annotated[float, Field(ge=0, le=1)]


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
        images = _warp(images, 2 * geometry - 1, flipped, settings)
    elif settings.mirror:
        images = images.lerp(images.flip(-1), flipped.view(-1, 1, 1, 1))
    if settings.lighting:
        images = _relight(images, (2 * lighting - 1) * settings.lighting)
    if settings.erase:
        sides = _SMALLEST_ERASED_SIDE + _ERASED_SIDE_RANGE * erasure[:, 1:3]
        sides = torch.where(erasure[:, :1] < settings.erase, sides, 0)
        images = _cover(images, sides, position=erasure[:, 3:])
    if settings.degrade:
        severity = torch.where(degradation[:, 0] < settings.degrade, degradation[:, 1], 0)
        kinds = (degradation[:, 2] * len(KINDS)).floor()
        images = degrade(images, kinds, severity, position=degradation[:, 3:])
    return images


def _pixel_centres(length: int, device: torch.device) -> Tensor:
    """Return the positions of the pixels along an axis whose edges are −1 and 1."""
    return torch.linspace(1 / length - 1, 1 - 1 / length, length, device=device)


def _warp(images: Tensor, amounts: Tensor, flipped: Tensor, settings: AugmentSettings) -> Tensor:
    """Rotate, zoom, shift and flip in one resampling. `amounts` (N, 4) in [-1, 1): angle, zoom, x and y."""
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


def degrade(images: Tensor, kinds: Tensor, severity: Tensor, position: Tensor) -> Tensor:
    """Apply one kind of degradation to each image.

    Args:
        images: (N, C, H, W) in [-1, 1].
        kinds: (N,) positions in `KINDS`.
        severity: (N,) from 0 to 1.
        position: (N, 3) in [0, 1): the place and shade of an occlusion, as for `_cover`.
    """

    def severity_of(kind: str) -> Tensor:
        return torch.where(kinds == KINDS.index(kind), severity, 0)

    blur = severity_of("blur")
    coarseness = severity_of("low_resolution")
    occlusion = severity_of("occlusion")
    height, width = images.shape[-2:]
    down = _smoothing(height, blur, coarseness)[:, None]
    across = _smoothing(width, blur, coarseness)[:, None]
    side = _LARGEST_OCCLUSION * occlusion.sqrt()  # The area is proportional to the severity.
    return _cover(down @ images @ across.mT, side[:, None].expand(-1, 2), position)


def _cover(images: Tensor, sides: Tensor, position: Tensor) -> Tensor:
    """Paint a grey rectangle on each image.

    Args:
        images: (N, C, H, W) in [-1, 1].
        sides: (N, 2): the rectangle's height and width, as fractions of the image's.
        position: (N, 3) in [0, 1): the rectangle's vertical position, horizontal position and brightness.
    """
    height, width = images.shape[-2:]
    rows = _span(height, sides[:, 0], position[:, 0]).to(images.dtype)
    columns = _span(width, sides[:, 1], position[:, 1]).to(images.dtype)
    mask = rows[:, None, :, None] * columns[:, None, None, :]
    shade = 2 * position[:, 2] - 1
    return images.lerp(shade.view(-1, 1, 1, 1), mask)


def _span(length: int, side: Tensor, position: Tensor) -> Tensor:
    """Return (N, length) flags for the pixels along one axis that each rectangle covers."""
    centres = (torch.arange(length, device=side.device) + 0.5) / length
    start = position[:, None] * (1 - side[:, None])
    return (centres >= start) & (centres < start + side[:, None])


def _smoothing(length: int, blur: Tensor, coarseness: Tensor) -> Tensor:
    """Return (N, length, length) matrices that blur, or shrink and enlarge, along one axis."""
    pixels = torch.arange(length, device=blur.device, dtype=blur.dtype)
    standard_deviation = (_WIDEST_BLUR * blur).clamp_min(_NARROWEST_BLUR).view(-1, 1, 1)
    log_weights = -0.5 * ((pixels[:, None] - pixels) / standard_deviation).square()
    gaussian = log_weights.clamp_min(_LOWEST_LOG_WEIGHT).softmax(-1)
    return torch.where((blur > 0).view(-1, 1, 1), gaussian, _resampling(pixels, coarseness))


def _resampling(pixels: Tensor, coarseness: Tensor) -> Tensor:
    """Shrink by averaging over each coarse pixel's area, then enlarge by linear interpolation."""
    coarse_side = (1 + (_COARSEST_PIXEL - 1) * coarseness).view(-1, 1, 1)
    coarse_centres = (pixels[:, None] + 0.5) * coarse_side - 0.5
    distance = (coarse_centres - pixels).abs()  # A row for each coarse pixel, a column for each fine one.
    shrink = ((coarse_side + 1) / 2 - distance).clamp(0, 1)
    # Every matrix has a row for each pixel, so some of its coarse pixels lie beyond the image.
    is_in_image = shrink.sum(-1, keepdim=True) > 0
    interpolation = (1 - distance / coarse_side).clamp_min(0)
    enlarge = torch.where(is_in_image, interpolation, 0).mT
    return _normalized_rows(enlarge) @ _normalized_rows(shrink)


def _normalized_rows(weights: Tensor) -> Tensor:
    """Scale each row to sum to 1. A row of zeros stays so."""
    return weights / weights.sum(-1, keepdim=True).clamp_min(1e-12)

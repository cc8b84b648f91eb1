"""Blur, low resolution and occlusion. Each image has its own severity, from 0 (none) to 1."""

import torch
from torch import Tensor

KINDS = ("blur", "low_resolution", "occlusion")
# What a severity of 1 means for each kind.
_WIDEST_BLUR = 6.0  # The Gaussian's standard deviation, in pixels of the crop.
_COARSEST_PIXEL = 12.0  # The side of a low-resolution pixel, in pixels of the crop.
_LARGEST_OCCLUSION = 0.75  # As a fraction of each side.

_NARROWEST_BLUR = 0.01  # This avoids dividing by zero.
_LOWEST_LOG_WEIGHT = -30  # A floor for the tails, so that their weights do not underflow.


def degrade(images: Tensor, kinds: Tensor, severity: Tensor, position: Tensor) -> Tensor:
    """Apply one kind of degradation to each image.

    Args:
        images: (N, C, H, W) in [-1, 1].
        kinds: (N,) positions in `KINDS`.
        severity: (N,) from 0 to 1.
        position: (N, 3) in [0, 1): the place and shade of an occlusion, as for `cover`.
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
    return cover(down @ images @ across.mT, side[:, None].expand(-1, 2), position)


def cover(images: Tensor, sides: Tensor, position: Tensor) -> Tensor:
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
    is_blurred = (blur > 0).view(-1, 1, 1)
    return torch.where(is_blurred, _gaussian(pixels, blur), _resampling(pixels, coarseness))


def _gaussian(pixels: Tensor, blur: Tensor) -> Tensor:
    standard_deviation = (_WIDEST_BLUR * blur).clamp_min(_NARROWEST_BLUR).view(-1, 1, 1)
    distance = pixels[:, None] - pixels
    log_weights = -0.5 * (distance / standard_deviation).square()
    return log_weights.clamp_min(_LOWEST_LOG_WEIGHT).softmax(-1)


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

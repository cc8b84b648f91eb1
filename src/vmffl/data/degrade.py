"""Blur, low resolution and occlusion, each image with its own severity from 0 (none) to 1."""

import torch
from torch import Tensor

KINDS = ("blur", "low_resolution", "occlusion")
_WIDEST_BLUR = 6.0  # Gaussian deviation, in pixels of the crop
_COARSEST_PIXEL = 12.0
_LARGEST_OCCLUSION = 0.75  # of each side


def degrade(images: Tensor, kinds: Tensor, severity: Tensor, position: Tensor) -> Tensor:
    """`images` (N, C, H, W) in [-1, 1]; `kinds` (N,) index KINDS; `position` (N, 3) is uniform in [0, 1)."""
    blur, coarseness, occlusion = (severity * (kinds == kind) for kind in range(len(KINDS)))
    down, across = (_smoothing(length, blur, coarseness)[:, None] for length in images.shape[-2:])
    sides = (_LARGEST_OCCLUSION * occlusion.sqrt())[:, None].expand(-1, 2)
    return cover(down @ images @ across.mT, sides, position)


def cover(images: Tensor, sides: Tensor, position: Tensor) -> Tensor:
    """Paint a rectangle: `sides` (N, 2) are shares of the image, `position` (N, 3) its place and shade."""
    inside = []
    for axis, length in enumerate(images.shape[-2:]):
        place = (torch.arange(length, device=images.device) + 0.5) / length
        start = position[:, axis, None] * (1 - sides[:, axis, None])
        inside.append(((place >= start) & (place < start + sides[:, axis, None])).to(images.dtype))
    mask = inside[0][:, None, :, None] * inside[1][:, None, None, :]
    return images.lerp((2 * position[:, 2] - 1).view(-1, 1, 1, 1), mask)


def _smoothing(length: int, blur: Tensor, coarseness: Tensor) -> Tensor:
    """(N, length, length) matrices that blur, or shrink and enlarge, along one axis."""
    pixels = torch.arange(length, device=blur.device, dtype=blur.dtype)
    deviation = (_WIDEST_BLUR * blur).clamp_min(0.01).view(-1, 1, 1)
    gaussian = (-0.5 * ((pixels[:, None] - pixels) / deviation).square()).clamp_min(-30).softmax(-1)
    step = (1 + (_COARSEST_PIXEL - 1) * coarseness).view(-1, 1, 1)
    distance = ((pixels[:, None] + 0.5) * step - 0.5 - pixels).abs()  # coarse pixel by fine pixel
    shrink = ((step + 1) / 2 - distance).clamp(0, 1)
    enlarge = ((1 - distance / step).clamp_min(0) * (shrink.sum(-1, keepdim=True) > 0)).mT
    resampling = _rows_to_one(enlarge) @ _rows_to_one(shrink)
    return torch.where((blur > 0).view(-1, 1, 1), gaussian, resampling)


def _rows_to_one(weights: Tensor) -> Tensor:
    return weights / weights.sum(-1, keepdim=True).clamp_min(1e-12)

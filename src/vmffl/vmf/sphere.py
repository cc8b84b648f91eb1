"""Splitting vectors into directions on the unit sphere and lengths."""

import torch
from torch import Tensor

_ZERO = 1e-30  # A vector whose elements are all smaller than this counts as zero.


def split_direction(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Split vectors into their directions and their lengths (L2 norms).

    The computation does not overflow when it squares large elements. A zero vector stays zero, and its
    gradient passes through unscaled, whereas `torch.nn.functional.normalize` would multiply it by 1e12.

    Args:
        vectors: The vectors, (..., d).

    Returns:
        The unit vectors, (..., d), and the lengths, (...). They are float64 for a float64 input, and
        otherwise float32.
    """
    vectors = vectors.to(torch.promote_types(vectors.dtype, torch.float32))
    largest = vectors.detach().abs().amax(dim=-1, keepdim=True)
    is_zero = largest < _ZERO
    scaled = vectors / largest.masked_fill(is_zero, 1)
    scaled_length = torch.linalg.vector_norm(scaled.masked_fill(is_zero, 1), dim=-1, keepdim=True)
    directions = scaled / scaled_length.masked_fill(is_zero, 1)
    lengths = (scaled_length * largest).squeeze(-1)
    return directions, lengths

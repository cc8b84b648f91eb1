import torch
from torch import Tensor


def split_direction(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Unit vectors (..., d) and lengths (...), in at least float32.

    No length overflows when squared. A zero vector stays zero and passes its gradient on unscaled, where
    `F.normalize` would multiply it by 1e12.
    """
    vectors = vectors.to(torch.promote_types(vectors.dtype, torch.float32))
    largest = vectors.detach().abs().amax(dim=-1, keepdim=True)
    is_zero = largest < 1e-30
    scaled = vectors / largest.masked_fill(is_zero, 1)
    length = torch.linalg.vector_norm(scaled.masked_fill(is_zero, 1), dim=-1, keepdim=True)
    return scaled / length.masked_fill(is_zero, 1), (length * largest).squeeze(-1)

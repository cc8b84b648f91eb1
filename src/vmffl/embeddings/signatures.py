"""Telling models apart by their signatures, which are their embeddings of a fixed image of noise."""

import numpy as np

_TOLERANCE = 2e-3  # The numbers of one model's signature differ by no more than this between devices.

# SFace is published in float32 and in int8, and the two files are one model. In a simulation of the rounding,
# their embeddings of faces have a cosine of 0.9996, but their signatures of only 0.998 to 0.999.
_SFACE_COSINE = 0.995
# fmt: off
_SFACE = np.array([  # The int8 file's signature, in hundredths.
    -13, -3, -10, 11, 0, 3, 9, -4, 0, -3, -8, 15, 1, -1, 13, -2, -12, -12, -5, 7, 3, -16, -9, -10, 3, 2, 4,
    -1, 0, 2, -2, -6, 12, 12, 5, -5, -14, -1, 1, -10, 5, -7, 12, 7, 0, -8, 3, 2, 12, -21, 2, -1, 11, -3, 10,
    13, -5, -3, -8, -15, 5, 12, -7, -15, 3, -2, -11, 14, 6, 4, -7, 7, -17, 0, -17, 0, -2, -3, -1, 6, -5, -1,
    0, -1, -9, 2, -4, -8, 12, 4, 11, -10, 2, 9, 0, 10, 3, 6, -8, 9, 12, -7, -5, 7, -16, -6, -8, 4, -4, 13,
    5, 23, 20, -11, 2, -6, -13, -3, -24, 16, -1, 9, -9, 6, 2, 5, 8, 9,
])
# fmt: on


def same_signature(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two signatures come from the same model, even on different devices."""
    if first.shape != second.shape:
        return False
    return np.allclose(first, second, atol=_TOLERANCE) or (_is_sface(first) and _is_sface(second))


def _is_sface(signature: np.ndarray) -> bool:
    if signature.shape != _SFACE.shape:
        return False
    lengths = np.linalg.norm(signature) * np.linalg.norm(_SFACE)
    return bool(signature @ _SFACE > _SFACE_COSINE * lengths)

"""Noticing that a model's weights have changed since its likelihood ratio was fitted."""

from dataclasses import dataclass

import numpy as np

from vmffl.align import CropSettings
from vmffl.embeddings.scores import LikelihoodRatio
from vmffl.model.runners import Encoded, Runner, noise_pixels

_TOLERANCE = 1e-4  # Results differ by less than this between devices.


@dataclass(frozen=True)
class RatioGuard:
    """A likelihood ratio, and what the network gave for a fixed image when the ratio was known to hold.

    One forward pass is much faster than comparing all the weights.
    """

    ratio: LikelihoodRatio
    response: Encoded

    @classmethod
    def of(cls, ratio: LikelihoodRatio, runner: Runner, crop: CropSettings) -> "RatioGuard":
        """Record the network as it is now."""
        return cls(ratio, runner(noise_pixels(1, crop)))

    def still_holds(self, runner: Runner, crop: CropSettings) -> bool:
        """Return whether the network still gives the same embedding, norm and κ."""
        now = runner(noise_pixels(1, crop))
        return all(
            before.shape == after.shape and np.allclose(before, after, _TOLERANCE, _TOLERANCE)
            for before, after in zip(self.response, now, strict=True)
            if before is not None and after is not None
        )

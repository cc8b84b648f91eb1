"""The three kinds of comparison that a benchmark can ask for. Each refers to templates by number."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vmffl.errors import InputError
from vmffl.metrics.accuracy import as_flags


@dataclass(frozen=True)
class Pairs:
    """Listed pairs of templates. `same` says which are genuine, that is, of one identity."""

    left: np.ndarray
    right: np.ndarray
    same: np.ndarray

    def __post_init__(self) -> None:
        # A benchmark of the user's own may give lists, and 1 and 0 for True and False. The record is frozen.
        object.__setattr__(self, "left", np.asarray(self.left))
        object.__setattr__(self, "right", np.asarray(self.right))
        object.__setattr__(self, "same", as_flags(self.same))
        shapes = (self.left.shape, self.right.shape, self.same.shape)
        if len(set(shapes)) > 1 or self.same.ndim != 1:
            raise InputError(
                f"`left`, `right` and `same` must each have one entry for each pair, not {shapes}"
            )

    def __len__(self) -> int:
        return len(self.same)

    def where(self, kept: np.ndarray) -> "Pairs":
        """Return the pairs that a mask or an array of indices selects."""
        return Pairs(self.left[kept], self.right[kept], self.same[kept])

    @staticmethod
    def join(parts: Sequence["Pairs"]) -> "Pairs":
        """Return the pairs of all the parts, in order."""
        return Pairs(
            np.concatenate([part.left for part in parts]),
            np.concatenate([part.right for part in parts]),
            np.concatenate([part.same for part in parts]),
        )


@dataclass(frozen=True)
class AllPairs:
    """Every unordered pair of these templates, once."""

    templates: np.ndarray


@dataclass(frozen=True)
class Search:
    """A 1:N search for each probe template among the gallery templates."""

    gallery: np.ndarray
    probes: np.ndarray

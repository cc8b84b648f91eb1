"""The three kinds of comparison that a benchmark can contain. Each refers to templates by index."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vmffl.errors import InputError
from vmffl.metrics.accuracy import as_flags


@dataclass(frozen=True)
class Pairs:
    """An explicit list of pairs of templates, for 1:1 verification.

    Unless the `Benchmark` defines templates, each face is one template, so the indices refer to its `faces`.
    Lists are converted to arrays.

    Attributes:
        left: The index of each pair's first template, of shape (N,).
        right: The index of each pair's second template, of shape (N,).
        same: Whether each pair is genuine (both templates have the same identity), of shape (N,). The values
            are True and False, or 1 and 0.

    Raises:
        InputError: The three arrays do not all have the shape (N,), or `same` contains another value.

    Example:
        >>> from vmffl.benchmarks import Pairs
        >>> pairs = Pairs(left=[0, 0, 2], right=[1, 2, 3], same=[1, 0, 1])
        >>> len(pairs)
        3
        >>> pairs.where(pairs.same).right.tolist()
        [1, 3]
    """

    left: np.ndarray
    right: np.ndarray
    same: np.ndarray

    def __post_init__(self) -> None:
        # A custom benchmark may pass lists, and 1 and 0 for True and False. The dataclass is frozen.
        object.__setattr__(self, "left", np.asarray(self.left))
        object.__setattr__(self, "right", np.asarray(self.right))
        object.__setattr__(self, "same", as_flags(self.same))
        shapes = (self.left.shape, self.right.shape, self.same.shape)
        if len(set(shapes)) > 1 or self.same.ndim != 1:
            raise InputError(
                "`left`, `right` and `same` must each have one entry for each pair, "
                f"but their shapes are {shapes}"
            )

    def __len__(self) -> int:
        return len(self.same)

    def where(self, kept: np.ndarray) -> "Pairs":
        """Select some of the pairs.

        Args:
            kept: A boolean mask of shape (N,), or the indices of the pairs to keep.

        Returns:
            The selected pairs.
        """
        return Pairs(self.left[kept], self.right[kept], self.same[kept])

    @staticmethod
    def join(parts: Sequence["Pairs"]) -> "Pairs":
        """Concatenate lists of pairs.

        Args:
            parts: One or more lists of pairs, such as the folds of a benchmark.

        Returns:
            The pairs of all the parts, in order.
        """
        return Pairs(
            np.concatenate([part.left for part in parts]),
            np.concatenate([part.right for part in parts]),
            np.concatenate([part.same for part in parts]),
        )


@dataclass(frozen=True)
class AllPairs:
    """Every unordered pair of a set of templates, for 1:1 verification without an explicit list.

    The benchmark must have `subjects`, which determine whether each pair is genuine.

    Attributes:
        templates: The indices of the templates, of shape (N,). They form N × (N - 1) / 2 pairs.
    """

    templates: np.ndarray


@dataclass(frozen=True)
class Search:
    """A 1:N search, in which each probe template is compared with every gallery template.

    The benchmark must have `subjects`. A probe is mated if its identity is in the gallery, and at least one
    probe must be mated.

    Attributes:
        gallery: The indices of the gallery templates, of shape (G,).
        probes: The indices of the probe templates, of shape (P,).
    """

    gallery: np.ndarray
    probes: np.ndarray

"""Choosing the images of each training batch."""

import numpy as np

_RANDOM_STREAM = 0  # This keeps the order independent of the augmentation, which has the same seed.


class BatchSampler:
    """Computes a step's batch from the seed and the step alone, so resuming and splitting need no state.

    An epoch is a shuffle of all the images, without the last incomplete batch.

    Args:
        labels: Each image's identity, as a number.
        batch_size: The number of images in a batch, or all the images if there are fewer.
        seed: The seed of the order.
        balance: Above 0, images are drawn with weight n^-balance instead, where n is the number of images
            of their identity. At 1, all identities are drawn equally often.
        per_person: Above 1, an identity's images come in runs of up to this many.
    """

    def __init__(
        self, labels: np.ndarray, batch_size: int, seed: int, balance: float = 0, per_person: int = 1
    ) -> None:
        self.batch_size = min(batch_size, len(labels))
        self.steps_per_epoch = len(labels) // self.batch_size
        self._labels = labels
        self._seed = seed
        self._run_length = per_person
        self._cumulative_weights: np.ndarray | None = None
        if balance:
            identity_sizes = np.bincount(labels)[labels]
            self._cumulative_weights = np.cumsum(identity_sizes ** -float(balance))
        self._epoch: int | None = None  # The epoch whose order is kept.
        self._order = np.empty(0)

    def batch(self, step: int) -> np.ndarray:
        """Return the indices of this step's images."""
        epoch, position = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._order = self._shuffle(epoch)
            self._epoch = epoch
        start = position * self.batch_size
        return self._order[start : start + self.batch_size]

    def _shuffle(self, epoch: int) -> np.ndarray:
        random = np.random.default_rng([self._seed, _RANDOM_STREAM, epoch])
        order = random.permutation(len(self._labels))
        if self._cumulative_weights is not None:
            # With evenly spaced draws, every image comes up as often as its weight says, to within one.
            spacing = self._cumulative_weights[-1] / len(order)
            order = np.searchsorted(self._cumulative_weights, (order + random.random()) * spacing)
        if self._run_length > 1:
            order = self._in_runs(order, random)
        return order

    def _in_runs(self, order: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Sort by identity, cut each identity into runs, and shuffle the runs."""
        order = order[np.argsort(self._labels[order], kind="stable")]
        labels = self._labels[order]
        positions = np.arange(len(order))
        position_in_run = (positions - np.searchsorted(labels, labels)) % self._run_length
        # Each image takes the random key of the first image of its run, so that the run stays together.
        sort_keys = random.random(len(order))[positions - position_in_run]
        return order[np.argsort(sort_keys, kind="stable")]

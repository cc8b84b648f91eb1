import numpy as np


class BatchSampler:
    """The faces of any step, from the seed and the step alone: resuming and splitting need no state.

    An epoch is a shuffle of all faces, less the last incomplete batch. With `balance` above 0, faces are
    instead drawn with weight n^-balance, where n is their person's count: at 1, all people equally often.
    """

    def __init__(self, labels: np.ndarray, batch_size: int, seed: int, balance: float = 0) -> None:
        self.batch_size = min(batch_size, len(labels))
        self.steps_per_epoch = len(labels) // self.batch_size
        self._count, self._seed = len(labels), seed
        self._cumulative = np.cumsum(np.bincount(labels)[labels] ** -float(balance)) if balance else None
        self._current = -1, np.empty(0)

    def batch(self, step: int) -> np.ndarray:
        epoch, position = divmod(step, self.steps_per_epoch)
        if self._current[0] != epoch:
            self._current = epoch, self._shuffle(epoch)
        return self._current[1][position * self.batch_size : (position + 1) * self.batch_size]

    def _shuffle(self, epoch: int) -> np.ndarray:
        random = np.random.default_rng([self._seed, 0, epoch])
        order = random.permutation(self._count)
        if self._cumulative is None:
            return order
        # Evenly spaced draws: every face comes up as often as its weight says, to within one.
        return np.searchsorted(
            self._cumulative, (order + random.random()) * self._cumulative[-1] / self._count
        )
